//! What a table of addresses holds under one name: its A, AAAA and PTR records, encoded.

use std::net::IpAddr;

use crate::wire::{Answer, NameRef, RecordType, append_address, append_record};

const A_SIZE: usize = 16;
const AAAA_SIZE: usize = 28;
/// More records of one type than any reply could hold.
const MAX_RECORDS: usize = 5000;

/// The records of one name, stored as three counts (2 bytes each) and then the records in that order.
#[derive(Clone, Copy)]
pub(super) struct AddressRecords<'a> {
    a: u16,
    aaaa: u16,
    ptr: u16,
    records: &'a [u8],
}

impl<'a> AddressRecords<'a> {
    pub fn write(out: &mut Vec<u8>, ttl: u32, addresses: &[IpAddr], targets: &[NameRef<'_>]) {
        let family = |v4| addresses.iter().filter(move |ip| ip.is_ipv4() == v4).take(MAX_RECORDS);
        let targets = &targets[..targets.len().min(MAX_RECORDS)];
        for count in [family(true).count(), family(false).count(), targets.len()] {
            out.extend((count as u16).to_le_bytes());
        }
        family(true).chain(family(false)).for_each(|address| append_address(out, ttl, *address));
        targets.iter().for_each(|target| append_record(out, RecordType::PTR, ttl, target.wire()));
    }

    #[inline(always)]
    pub fn read(value: &'a [u8]) -> Option<Self> {
        let (head, records) = value.split_first_chunk::<6>()?;
        let [a, aaaa, ptr] = [0, 2, 4].map(|at| u16::from_le_bytes([head[at], head[at + 1]]));
        Some(Self { a, aaaa, ptr, records })
    }

    pub fn has_addresses(self) -> bool {
        self.a > 0 || self.aaaa > 0
    }

    pub fn answer(self, record_type: RecordType) -> Option<Answer<'a>> {
        let (a, rest) = self.records.split_at(usize::from(self.a) * A_SIZE);
        let (aaaa, ptr) = rest.split_at(usize::from(self.aaaa) * AAAA_SIZE);
        let (count, records) = match record_type {
            RecordType::A => (self.a, a),
            RecordType::AAAA => (self.aaaa, aaaa),
            RecordType::PTR => (self.ptr, ptr),
            _ => return None,
        };
        (count > 0).then(|| Answer::authoritative(count, records))
    }
}
