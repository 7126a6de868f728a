//! Encoded resource records: making them, and finding their parts without decoding their data.

use std::net::IpAddr;
use std::ops::Range;

use super::name::{MAX_LABEL, MAX_NAME};
use super::{Class, HEADER_SIZE, RecordType, read_u16, read_u32};

pub(super) const POINTER: u8 = 0xc0;
/// Type, class, TTL and data length.
const FIXED_SIZE: usize = 10;

/// An owner that stands for whatever name the question has.
pub(super) const QUESTION_NAME: [u8; 2] = [POINTER, HEADER_SIZE as u8];

/// Appends a record whose owner is whatever name the question has.
pub fn append_record(out: &mut Vec<u8>, record_type: RecordType, ttl: u32, data: &[u8]) {
    out.extend(QUESTION_NAME);
    out.extend(record_type.0.to_be_bytes());
    out.extend(Class::IN.0.to_be_bytes());
    out.extend(ttl.to_be_bytes());
    out.extend((data.len() as u16).to_be_bytes());
    out.extend(data);
}

pub fn append_address(out: &mut Vec<u8>, ttl: u32, address: IpAddr) {
    match address {
        IpAddr::V4(address) => append_record(out, RecordType::A, ttl, &address.octets()),
        IpAddr::V6(address) => append_record(out, RecordType::AAAA, ttl, &address.octets()),
    }
}

/// Where a type's data has names that a sender may have compressed.
pub(super) struct NameLayout {
    /// The bytes before the first name.
    pub before: usize,
    pub count: usize,
    /// The bytes after the last name, if their number is fixed.
    pub after: Option<usize>,
}

impl NameLayout {
    /// Covers the types of RFC 3597 section 4, and those that some senders compress anyway.
    pub fn of(record_type: RecordType, data: &[u8]) -> Option<Self> {
        // Past two numbers and three strings (RFC 3403 section 4.1).
        let skip_string = |at: usize, _| at + 1 + data.get(at).copied().map_or(0, usize::from);
        let (before, count, after) = match record_type.0 {
            2..=5 | 7..=9 | 12 | 39 => (0, 1, Some(0)), // NS to CNAME, MB to MR, PTR, DNAME
            6 => (0, 2, Some(20)),                      // SOA
            14 | 17 => (0, 2, Some(0)),                 // MINFO, RP
            15 | 18 | 21 | 36 => (2, 1, Some(0)),       // MX, AFSDB, RT, KX
            26 => (2, 2, Some(0)),                      // PX
            33 => (6, 1, Some(0)),                      // SRV
            35 => ((0..3).fold(4, skip_string), 1, Some(0)), // NAPTR
            24 => (18, 1, None),                        // SIG
            30 => (0, 1, None),                         // NXT
            _ => return None,
        };
        Some(Self { before, count, after })
    }
}

/// The number of bytes before the compressible names in a type's data, and the number of names (RFC 3597 section 4).
#[inline]
pub(super) fn compressible_names(record_type: RecordType) -> (usize, usize) {
    match record_type {
        RecordType::NS | RecordType::CNAME | RecordType::PTR => (0, 1),
        RecordType::SOA => (0, 2),
        RecordType::MX => (2, 1),
        _ => (0, 0),
    }
}

/// Where one record lies in a buffer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Span {
    pub start: usize,
    fixed: usize,
    pub end: usize,
    pub record_type: RecordType,
}

impl Span {
    #[inline]
    pub fn at(bytes: &[u8], start: usize) -> Option<Self> {
        let fixed = name_tail(bytes, start)?.end;
        let end = fixed + FIXED_SIZE + usize::from(read_u16(bytes, fixed + 8)?);
        let record_type = RecordType(read_u16(bytes, fixed)?);
        (end <= bytes.len()).then_some(Self { start, fixed, end, record_type })
    }

    pub fn data(self) -> Range<usize> {
        self.fixed + FIXED_SIZE..self.end
    }

    pub fn class(self, bytes: &[u8]) -> Class {
        Class(read_u16(bytes, self.fixed + 2).unwrap_or_default())
    }

    pub fn ttl_offset(self) -> usize {
        self.fixed + 4
    }

    /// A TTL with its top bit set counts as zero (RFC 2181 section 8).
    pub fn ttl(self, bytes: &[u8]) -> u32 {
        read_u32(bytes, self.ttl_offset()).filter(|ttl| ttl.leading_zeros() > 0).unwrap_or(0)
    }

    pub fn set_ttl(self, bytes: &mut [u8], ttl: u32) {
        bytes[self.ttl_offset()..][..4].copy_from_slice(&ttl.to_be_bytes());
    }
}

/// The whole records from `start` on.
pub(super) fn spans(bytes: &[u8], start: usize) -> impl Iterator<Item = Span> {
    std::iter::successors(Span::at(bytes, start), move |span| Span::at(bytes, span.end))
}

/// The zero byte or the two-byte pointer that ends the name at `at`.
#[inline]
pub(super) fn name_tail(bytes: &[u8], mut at: usize) -> Option<Range<usize>> {
    loop {
        match *bytes.get(at)? {
            POINTER.. => return Some(at..at + 2),
            0 => return Some(at..at + 1),
            length => at += usize::from(length) + 1,
        }
    }
}

pub(super) fn pointer_target(bytes: &[u8], at: usize) -> Option<usize> {
    read_u16(bytes, at).filter(|word| word >> 14 == 0b11).map(|word| usize::from(word & 0x3fff))
}

/// Shows `visit` the offset of each label of the name at `at`, through pointers, the root's included.
/// Gives `None` if the name is malformed.
pub(super) fn walk_name(message: &[u8], mut at: usize, mut visit: impl FnMut(usize)) -> Option<()> {
    let mut earliest = at;
    let mut length = 0;
    // Pointers only go backwards, and a name has too few labels to need more steps than this.
    for _ in 0..2 * MAX_NAME {
        if let Some(target) = pointer_target(message, at) {
            (HEADER_SIZE..earliest).contains(&target).then_some(())?;
            (at, earliest) = (target, target);
            continue;
        }
        let label = usize::from(*message.get(at)?);
        length += label + 1;
        (label <= MAX_LABEL && length <= MAX_NAME && at + label < message.len()).then_some(())?;
        visit(at);
        if label == 0 {
            return Some(());
        }
        at += label + 1;
    }
    None
}

/// Whether two records of a message have one owner, as far as their compression shows it.
pub(super) fn same_owner(message: &[u8], first: Span, second: Span) -> bool {
    message[first.start..first.fixed] == message[second.start..second.fixed]
        || pointer_target(message, second.start) == Some(first.start)
}
