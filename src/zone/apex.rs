//! The records that are synthesized for a zone. They follow the locally served zones of RFC 6303 section 3: the zone
//! names itself as its server, and has no mailbox.

use crate::wire::{Answer, NameRef, Rcode, RecordType, append_record};

/// Short, so that a name which appears is soon seen through other caches.
const NEGATIVE_TTL: u32 = 5;
const NO_MAILBOX: &[u8] = b"\x06nobody\x07invalid\0";
/// The two strings of RFC 8482 section 4.2.
const HINFO_FOR_ANY: &[u8] = b"\x07RFC8482\0";

/// Encoded records for one zone.
pub(super) struct Apex {
    denial: Vec<u8>,
    soa: Vec<u8>,
    ns: Vec<u8>,
    any: Vec<u8>,
}

impl Apex {
    /// Without a `zone`, each queried name is treated as the apex of its own zone.
    pub fn new(zone: Option<NameRef<'_>>, ttl: u32) -> Self {
        let negative_ttl = ttl.min(NEGATIVE_TTL);
        let server = zone.unwrap_or(NameRef::ROOT).wire();
        let serial_and_times = [1, 3600, 1200, 604_800, negative_ttl].map(u32::to_be_bytes);
        let soa = [server, NO_MAILBOX, serial_and_times.as_flattened()].concat();
        let mut denial = at_question(RecordType::SOA, negative_ttl, &soa);
        if let Some(zone) = zone {
            denial.splice(..2, zone.wire().iter().copied());
        }
        Self {
            denial,
            soa: at_question(RecordType::SOA, ttl, &soa),
            ns: at_question(RecordType::NS, ttl, server),
            any: at_question(RecordType::HINFO, ttl, HINFO_FOR_ANY),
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

fn at_question(record_type: RecordType, ttl: u32, data: &[u8]) -> Vec<u8> {
    let mut record = Vec::new();
    append_record(&mut record, record_type, ttl, data);
    record
}
