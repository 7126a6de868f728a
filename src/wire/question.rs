//! The question that is sent to an upstream.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::LazyLock;

use foldhash::quality::RandomState;

use super::{Class, Counts, Edns, Flags, Lookup, Name, Rcode, RecordType, header};

/// Seeded at random, so that clients cannot choose names that collide.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// Everything in a query that can change its answer. An upstream is sent this and nothing else, which
/// is what makes it a complete key for the cache and for sharing a query in flight.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Question {
    hash: u64,
    pub name: Name,
    pub record_type: RecordType,
    flags: Flags,
    dnssec_ok: bool,
    options: Box<[u8]>,
}

/// The parts of a query that change how an answer comes, but not what it says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Form {
    /// The advertised UDP size, or `None` for a query without an OPT record.
    pub edns_size: Option<u16>,
    pub asks_ad: bool,
}

impl Form {
    pub const BARE: Self = Self { edns_size: None, asks_ad: false };
}

impl Question {
    /// A query that the server itself makes, such as a health check.
    pub fn probe(name: Name, record_type: RecordType, recursive: bool) -> Self {
        let flags = if recursive { Flags::RD } else { Flags::NONE };
        Self { hash: 0, name, record_type, flags, dnssec_ok: false, options: Box::default() }
    }

    /// Asks whether a server is alive and knows `zone`.
    pub fn soa_probe(zone: Name) -> Self {
        Self::probe(zone, RecordType::SOA, true)
    }

    pub fn of(lookup: &Lookup<'_>) -> Self {
        Self {
            hash: Self::hash_of(lookup),
            name: lookup.name.to_name(),
            record_type: lookup.record_type,
            flags: passed_flags(lookup),
            dnssec_ok: lookup.dnssec_ok(),
            options: passed_options(lookup).flatten().copied().collect(),
        }
    }

    /// The hash that [`Self::of`] would have, without allocating.
    pub fn hash_of(lookup: &Lookup<'_>) -> u64 {
        let mut hasher = HASHER.build_hasher();
        hasher.write(lookup.name.wire());
        (lookup.record_type, passed_flags(lookup), lookup.dnssec_ok()).hash(&mut hasher);
        passed_options(lookup).for_each(|option| hasher.write(option));
        hasher.finish()
    }

    pub fn hash_value(&self) -> u64 {
        self.hash
    }

    /// Whether [`Self::of`] would equal this, without allocating.
    pub fn is_asked_by(&self, lookup: &Lookup<'_>) -> bool {
        self.name.view() == lookup.name
            && self.record_type == lookup.record_type
            && self.flags == passed_flags(lookup)
            && self.dnssec_ok == lookup.dnssec_ok()
            && passed_options(lookup)
                .try_fold(&*self.options, |rest, option| rest.strip_prefix(option))
                .is_some_and(<[u8]>::is_empty)
    }

    pub fn heap_size(&self) -> usize {
        self.name.view().wire().len() + self.options.len()
    }

    /// Whether a query without an OPT record would ask something else.
    pub fn needs_edns(&self) -> bool {
        self.dnssec_ok || !self.options.is_empty()
    }

    pub fn encode(&self, id: u16, form: Form) -> Vec<u8> {
        let Form { edns_size, asks_ad } = form;
        let mut out = Vec::with_capacity(32 + self.heap_size());
        let counts = Counts { additional: edns_size.is_some().into(), ..Counts::NONE };
        // The writer hides AD from clients that did not ask for it.
        let flags = if asks_ad { self.flags | Flags::AD } else { self.flags };
        out.extend(header(id, flags.0, counts));
        out.extend(self.name.view().wire());
        out.extend(self.record_type.0.to_be_bytes());
        out.extend(Class::IN.0.to_be_bytes());
        if let Some(udp_size) = edns_size {
            Edns { udp_size, dnssec_ok: self.dnssec_ok, options: &self.options }
                .append(Rcode::NOERROR, &mut out);
        }
        out
    }
}

impl Hash for Question {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

fn passed_flags(lookup: &Lookup<'_>) -> Flags {
    lookup.flags & (Flags::RD | Flags::CD)
}

fn passed_options<'a>(lookup: &Lookup<'a>) -> impl Iterator<Item = &'a [u8]> {
    lookup.edns.into_iter().flat_map(Edns::end_to_end_options)
}
