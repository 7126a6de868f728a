//! The records that we make up for a zone. They follow the locally served zones of RFC 6303 section 3:
//! the zone names itself as its server, and has no mailbox.

use hickory_proto::rr::rdata::{HINFO, NS, SOA};
use hickory_proto::rr::{self, RData};

use super::file::record::{encode, hickory_name};
use crate::wire::{Answer, Name, NameRef, Rcode, RecordType, append_record};

/// Short, so that a name which appears is soon seen through other caches.
const NEGATIVE_TTL: u32 = 5;

/// Encoded records for one zone, or for the names under a prefix pattern.
pub(super) struct Apex {
    /// Absent for a pattern. No zone is ours there, so each name stands in as its own.
    pub zone: Option<Name>,
    denial: Vec<u8>,
    soa: Vec<u8>,
    ns: Vec<u8>,
    any: Vec<u8>,
}

impl Apex {
    pub fn new(zone: Option<Name>, ttl: u32) -> Self {
        let negative_ttl = ttl.min(NEGATIVE_TTL);
        let own_name = hickory_name(zone.as_ref().map_or(NameRef::ROOT, Name::view));
        let mailbox = rr::Name::from_ascii("nobody.invalid.").expect("a constant name");
        let soa =
            RData::SOA(SOA::new(own_name.clone(), mailbox, 1, 3600, 1200, 604_800, negative_ttl));
        let mut denial = at_question(&soa, negative_ttl);
        if let Some(zone) = &zone {
            denial.splice(..2, zone.view().wire().iter().copied());
        }
        Self {
            zone,
            denial,
            soa: at_question(&soa, ttl),
            ns: at_question(&RData::NS(NS(own_name)), ttl),
            // RFC 8482 section 4.2.
            any: at_question(&RData::HINFO(HINFO::new("RFC8482".into(), String::new())), ttl),
        }
    }

    pub fn denial(&self, rcode: Rcode) -> Answer<'_> {
        Answer::denial(rcode, &self.denial)
    }

    pub fn any(&self) -> Answer<'_> {
        Answer::authoritative(1, &self.any)
    }

    /// What the zone's own name has, beside any addresses.
    pub fn answer(&self, record_type: RecordType) -> Option<Answer<'_>> {
        match record_type {
            RecordType::SOA => Some(Answer::authoritative(1, &self.soa)),
            RecordType::NS => Some(Answer::authoritative(1, &self.ns)),
            RecordType::ANY => Some(self.any()),
            _ => None,
        }
    }
}

/// A record of the question's name. Its data is uncompressed, since its place in a reply varies.
fn at_question(data: &RData, ttl: u32) -> Vec<u8> {
    let encoded = encode(data).expect("small records encode");
    let mut record = Vec::new();
    append_record(&mut record, RecordType(data.record_type().into()), ttl, &encoded);
    record
}
