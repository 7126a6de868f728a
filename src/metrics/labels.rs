//! The labels that several directives' metrics share.

use crate::wire::RecordType;

pub type Label<'a> = (&'static str, &'a str);

/// One zone of one block at one address.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteLabels {
    pub server: String,
    pub zone: String,
}

impl RouteLabels {
    pub fn all(&self) -> [Label<'_>; 3] {
        [("server", &self.server), ("zone", &self.zone), ("view", "")]
    }
}

/// A record type as a label. Those that CoreDNS does not name are `other`, so that labels stay few.
#[derive(Clone, Copy)]
pub struct TypeLabel(pub usize);

impl TypeLabel {
    const NAMED: [u16; 19] =
        [1, 28, 2, 5, 6, 12, 15, 16, 33, 43, 46, 47, 48, 50, 64, 65, 251, 252, 255];
    pub const COUNT: usize = Self::NAMED.len() + 1;

    #[inline]
    pub fn of(record_type: RecordType) -> Self {
        let named = Self::NAMED.iter().position(|known| *known == record_type.0);
        Self(named.unwrap_or(Self::NAMED.len()))
    }

    pub fn text(self) -> String {
        Self::NAMED.get(self.0).map_or_else(|| "other".into(), |it| RecordType(*it).to_string())
    }
}
