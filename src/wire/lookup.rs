//! What is being resolved, as opposed to the packet that asked for it.

use super::{Class, Edns, Flags, Name, NameRef, Query, RecordType};

/// The query as directives, the cache and upstreams see it. To edit one, make a copy with other fields.
#[derive(Debug, Clone, Copy)]
pub struct Lookup<'a> {
    pub name: NameRef<'a>,
    pub record_type: RecordType,
    pub class: Class,
    /// The client's header flags.
    pub flags: Flags,
    pub edns: Option<Edns<'a>>,
}

impl<'a> Lookup<'a> {
    #[inline]
    pub fn of(query: &'a Query<'_>) -> Self {
        let Query { record_type, class, flags, edns, .. } = *query;
        Self { name: query.name(), record_type, class: Class(class), flags, edns }
    }

    pub fn dnssec_ok(&self) -> bool {
        self.edns.is_some_and(|edns| edns.dnssec_ok)
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self.record_type, RecordType::AXFR | RecordType::IXFR)
    }

    /// Whether it asks for ordinary records, and not for a zone transfer or another class than IN.
    #[inline]
    pub fn is_ordinary(&self) -> bool {
        self.class == Class::IN && !self.is_transfer()
    }

    pub fn to_stored(self) -> StoredLookup {
        let Self { name, record_type, class, flags, edns } = self;
        let options = edns.map_or_else(Box::default, |edns| edns.options.into());
        let edns = edns.map(|edns| Edns { options: &[], ..edns });
        StoredLookup { name: name.to_name(), record_type, class, flags, edns, options }
    }
}

/// A [`Lookup`] that owns its bytes, so that it can wait for an upstream.
pub struct StoredLookup {
    name: Name,
    record_type: RecordType,
    class: Class,
    flags: Flags,
    edns: Option<Edns<'static>>,
    options: Box<[u8]>,
}

impl StoredLookup {
    pub fn view(&self) -> Lookup<'_> {
        let Self { record_type, class, flags, .. } = *self;
        let edns = self.edns.map(|edns| Edns { options: &self.options, ..edns });
        Lookup { name: self.name.view(), record_type, class, flags, edns }
    }
}
