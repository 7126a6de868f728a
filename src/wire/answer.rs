//! The one answer type that zones, the cache and upstreams all give.

use std::sync::Arc;

use super::record::spans;
use super::{Flags, Rcode, RecordType, read_u32};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Counts {
    pub answer: u16,
    pub authority: u16,
    pub additional: u16,
}

impl Counts {
    pub const NONE: Self = Self { answer: 0, authority: 0, additional: 0 };

    pub(super) fn total(self) -> usize {
        usize::from(self.answer) + usize::from(self.authority) + usize::from(self.additional)
    }

    /// The counts of the first `records` records.
    pub(super) fn first(self, records: usize) -> Self {
        let mut left = records;
        let [answer, authority, additional] =
            [self.answer, self.authority, self.additional].map(|count| {
                let kept = left.min(count.into());
                left -= kept;
                kept as u16
            });
        Self { answer, authority, additional }
    }
}

/// A reply without the parts that depend on the client.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Answer<'a> {
    pub rcode: Rcode,
    /// Any of AA, TC, RA and AD.
    pub flags: Flags,
    pub counts: Counts,
    /// The records, without OPT. They are encoded to follow a header and the question, which pointers may point into.
    pub records: &'a [u8],
    /// Encoded EDNS options, for clients that speak EDNS.
    pub options: &'a [u8],
}

impl<'a> Answer<'a> {
    pub const fn empty(rcode: Rcode) -> Self {
        Self { rcode, flags: Flags::NONE, counts: Counts::NONE, records: &[], options: &[] }
    }

    pub const fn authoritative(count: u16, records: &'a [u8]) -> Self {
        let counts = Counts { answer: count, ..Counts::NONE };
        Self { flags: Flags::AA, counts, records, ..Self::empty(Rcode::NOERROR) }
    }

    pub const fn denial(rcode: Rcode, soa: &'a [u8]) -> Self {
        let counts = Counts { authority: 1, ..Counts::NONE };
        Self { rcode, flags: Flags::AA, counts, records: soa, options: &[] }
    }

    /// Whether the answer section has a record of the type asked for, and not just a CNAME chain.
    pub fn has_type(self, asked: RecordType) -> bool {
        self.types().any(|found| found == asked || asked == RecordType::ANY)
    }

    /// The types in the answer section, in their order.
    pub fn types(self) -> impl Iterator<Item = RecordType> + 'a {
        spans(self.records, 0).take(self.counts.answer.into()).map(|span| span.record_type)
    }

    /// Whether it is truncated, with an empty answer section.
    pub fn is_cut(self) -> bool {
        self.flags.has(Flags::TC) && self.counts.answer == 0
    }

    /// Whether it is an error or an empty truncated reply, and so says nothing about the name.
    pub fn is_failure(self) -> bool {
        self.is_cut() || !self.rcode.is_conclusive()
    }

    pub fn least_ttl(self) -> Option<u32> {
        spans(self.records, 0).map(|span| span.ttl(self.records)).min()
    }

    /// The TTL for negative caching, if the authority section has an SOA record (RFC 2308 section 5).
    pub fn negative_ttl(self) -> Option<u32> {
        let authorities = spans(self.records, 0).skip(self.counts.answer.into());
        let soa = authorities
            .take(self.counts.authority.into())
            .find(|span| span.record_type == RecordType::SOA)?;
        Some(read_u32(self.records, soa.end - 4)?.min(self.least_ttl()?))
    }
}

/// An [`Answer`] that owns its bytes. Clones share them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoredAnswer {
    rcode: Rcode,
    flags: Flags,
    counts: Counts,
    options_start: u16,
    bytes: Arc<[u8]>,
}

impl StoredAnswer {
    pub fn new(answer: Answer<'_>) -> Self {
        let Answer { rcode, flags, counts, records, options } = answer;
        Self {
            rcode,
            flags,
            counts,
            options_start: records.len() as u16,
            bytes: if options.is_empty() {
                records.into()
            } else {
                [records, options].concat().into()
            },
        }
    }

    pub fn view(&self) -> Answer<'_> {
        let (records, options) = self.bytes.split_at(self.options_start.into());
        Answer { rcode: self.rcode, flags: self.flags, counts: self.counts, records, options }
    }

    pub fn heap_size(&self) -> usize {
        self.bytes.len()
    }
}
