//! Which names a source answers for, and how.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::corefile::{Zones, zone_names};
use crate::wire::{Name, NameRef, RecordType};

/// A zone argument of `hosts` or `endpoints`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ZonePattern {
    /// An owned zone: its unknown names get NXDOMAIN.
    Zone(Name),
    /// `api.internal.*` owns nothing, and answers only the names that a source holds.
    Prefix(Name),
}

impl ZonePattern {
    pub fn matches(&self, name: NameRef<'_>) -> bool {
        match self {
            Self::Zone(zone) => name.is_within(zone.view()),
            Self::Prefix(prefix) => name.strip_prefix(prefix.view()).is_some(),
        }
    }

    pub fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let Some(prefix) = text.strip_suffix(".*").or_else(|| text.strip_suffix(".*.")) else {
            return Ok(zone_names(text)?.into_iter().map(Self::Zone).collect());
        };
        match Name::from_str(prefix) {
            Ok(name) if name.view().is_wildcard() || name.view().is_root() => {
                Err(format!("`{text}` is not a prefix pattern such as api.internal.*"))
            }
            Ok(name) => Ok(vec![Self::Prefix(name)]),
            Err(error) => Err(format!("`{text}` is not a prefix pattern: {error}")),
        }
    }
}

impl fmt::Display for ZonePattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Zone(zone) => write!(out, "{zone}"),
            Self::Prefix(prefix) => write!(out, "{prefix}.*"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scope {
    pub zones: Zones,
    /// See [`ZonePattern::Prefix`].
    pub prefixes: Vec<Name>,
    /// The zones in which unknown names go on to the next directive, although the zone is owned.
    pub fallthrough: Zones,
    /// A known name goes on when it is asked for a type other than A, AAAA and PTR.
    pub fallthrough_unsupported: bool,
    pub reverse: bool,
    pub ttl: u32,
}

impl Scope {
    pub fn covers(&self, name: NameRef<'_>) -> bool {
        self.zones.contains(name)
            || self.prefixes.iter().any(|prefix| name.strip_prefix(prefix.view()).is_some())
    }

    /// Whether a query goes on although the name has addresses.
    pub fn passes_on(&self, name: NameRef<'_>, record_type: RecordType) -> bool {
        let falls_through = || self.fallthrough.contains(name);
        match record_type {
            RecordType::A | RecordType::AAAA => false,
            RecordType::PTR => falls_through(),
            _ => self.fallthrough_unsupported && (self.fallthrough.is_empty() || falls_through()),
        }
    }

    /// Whether `fallthrough` covers all its zones, so that no unknown name gets NXDOMAIN.
    pub fn always_falls_through(&self) -> bool {
        !self.fallthrough.is_empty()
            && self.zones.iter().all(|zone| self.fallthrough.contains(zone.view()))
    }

    pub fn patterns(&self) -> impl Iterator<Item = ZonePattern> {
        let prefixes = self.prefixes.iter().cloned().map(ZonePattern::Prefix);
        self.zones.iter().cloned().map(ZonePattern::Zone).chain(prefixes)
    }

    /// The patterns of all names that may be answered, with the reverse zones, since PTR records are served there too.
    pub fn all_patterns(&self) -> impl Iterator<Item = ZonePattern> {
        let reverse =
            [NameRef::IN_ADDR_ARPA, NameRef::IP6_ARPA].into_iter().filter(|_| self.reverse);
        self.patterns().chain(reverse.map(|zone| ZonePattern::Zone(zone.to_name())))
    }
}

/// What a client gets in place of a loopback address.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Loopback {
    #[default]
    Keep,
    Replace {
        /// The replacement, or `None` to drop the address.
        with: Option<IpAddr>,
        /// Also for clients that are on loopback themselves.
        always: bool,
    },
}
