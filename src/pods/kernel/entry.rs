//! Turns the cluster DNS's replies into what the program needs to repeat them.

use std::ops::Range;
use std::time::Duration;

use zerocopy::{IntoBytes, TryFromBytes};

use super::layout::{
    Denial, EntryHeader, ID_SIZE, LARGE_DATA, MAX_COOKIE, MAX_OPTIONS, MAX_RECORDS, MAX_REPLY,
    MAX_SOA, MEDIUM_DATA, SMALL_DATA,
};
use super::time::Time;
use crate::wire::{
    Answer, Flags, HEADER_SIZE, Layout, NameRef, OptionCode, Query, Rcode, RecordType, Sections,
    read_u16,
};

const OPTION_HEADER: usize = 4;
const MIN_COOKIE: usize = 8;

/// The size class of an entry. Each class has a map of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntrySize {
    Small,
    Medium,
    Large,
}

impl EntrySize {
    /// Roughly what an entry takes of the kernel's memory.
    pub fn bytes(self) -> usize {
        512 * self.weight()
    }

    /// The memory that an entry takes, in multiples of a small entry.
    pub fn weight(self) -> usize {
        1 << self as usize
    }
}

/// How a reply may be repeated.
#[derive(Debug, Clone, Copy)]
pub struct Life {
    pub lasts: Duration,
    /// What all TTLs count down from. Without it they stay as they are.
    pub ttl: Option<u32>,
    pub rotates: bool,
}

#[derive(Clone)]
pub struct KernelEntry {
    pub header: EntryHeader,
    pub data: Vec<u8>,
}

impl KernelEntry {
    /// Fills in the parts of the header that describe the reply. `None` if the reply is too large, or holds something
    /// that is meant for one query only. The reply must have been validated, or be the server's own.
    pub fn new(query: &Query<'_>, reply: &[u8], starts: Time, life: Life) -> Option<Self> {
        let mut data = reply.to_vec();
        let cookie_offset = echo_cookie(query, &mut data)?;
        let layout = Layout::of(&data)?;
        if data.len() > MAX_REPLY
            || layout.ttl_offsets.len() > MAX_RECORDS
            || OptionCode::split(&data[layout.options])
                .any(|it| OptionCode::EXTENDED_ERROR.starts(it))
        {
            return None;
        }
        // The age is rounded up, so the last second would show a TTL of 0.
        let before_zero = life.ttl.map(|ttl| Duration::from_secs(ttl.saturating_sub(1).into()));
        let lasts = life.lasts.min(before_zero.unwrap_or(Duration::MAX));
        let mut header = EntryHeader {
            starts,
            lasts_ms: lasts.as_millis().try_into().unwrap_or(u32::MAX),
            size: data.len() as u16,
            cookie_offset: cookie_offset as u16,
            ..EntryHeader::default()
        };
        match &layout.address_runs[..] {
            [run] if life.rotates => {
                header.first_address = run.first.start as u16;
                header.address_size = run.first.len() as u8;
                header.address_stride = run.stride as u16;
                header.address_count = run.count as u8;
            }
            [_, _, ..] if life.rotates => return None,
            _ => {}
        }
        data.resize(data.len().next_multiple_of(4), 0);
        if let Some(ttl) = life.ttl {
            header.ttl_count = layout.ttl_offsets.len() as u8;
            for offset in layout.ttl_offsets {
                data[offset..offset + 4].copy_from_slice(&ttl.to_be_bytes());
                data.extend((offset as u16).as_bytes());
            }
        }
        Some(Self { header, data })
    }

    pub fn size(&self) -> EntrySize {
        match self.data.len() {
            ..=SMALL_DATA => EntrySize::Small,
            size if size <= MEDIUM_DATA => EntrySize::Medium,
            size => {
                debug_assert!(size <= LARGE_DATA);
                EntrySize::Large
            }
        }
    }

    /// Decodes an entry from a map's value.
    pub fn read(value: &[u8]) -> Option<Self> {
        let (header, data) = EntryHeader::try_read_from_prefix(value).ok()?;
        Some(Self { header, data: data.into() })
    }

    pub fn reply(&self) -> &[u8] {
        &self.data[..self.header.size.into()]
    }
}

/// The query as the program looks it up: with no ID, no cookie, and the name in lower case.
pub fn normalize(query: &Query<'_>) -> Box<[u8]> {
    let (mut key, name): (Box<[u8]>, _) = (query.packet.into(), query.name().wire());
    key[..ID_SIZE].fill(0);
    key[HEADER_SIZE..][..name.len()].copy_from_slice(name);
    key[cookie_in(query).unwrap_or_default()].fill(0);
    key
}

/// Where the program finds the data of the query's cookie.
pub fn cookie_in(query: &Query<'_>) -> Option<Range<usize>> {
    let options = query.edns?.options;
    let mut end = query.packet.len() - options.len();
    OptionCode::split(options).take(MAX_OPTIONS).find_map(|option| {
        end += option.len();
        let size = option.len() - OPTION_HEADER;
        let is_cookie =
            OptionCode::COOKIE.starts(option) && (MIN_COOKIE..=MAX_COOKIE).contains(&size);
        is_cookie.then_some(end - size..end)
    })
}

/// A server's cookie fits only one client and one moment. So a reply that has a cookie gets the query's in its place,
/// as it would from CoreDNS's own cache. Gives the offset of that cookie, or zero.
fn echo_cookie(query: &Query<'_>, reply: &mut Vec<u8>) -> Option<usize> {
    let range = Layout::of(reply)?.options;
    let (cookies, others): (Vec<_>, Vec<_>) =
        OptionCode::split(&reply[range.clone()]).partition(|it| OptionCode::COOKIE.starts(it));
    if cookies.is_empty() {
        return Some(0);
    }
    // Records after the OPT record would move, and pointers to them would break.
    let cookie = &query.packet[cookie_in(query).filter(|_| range.end == reply.len())?];
    let mut options = others.concat();
    OptionCode::COOKIE.append(cookie, &mut options);
    reply.truncate(range.start - 2);
    reply.extend((options.len() as u16).to_be_bytes());
    reply.extend(options);
    Some(reply.len() - cookie.len())
}

impl Denial {
    /// `None` unless `answer` proves that `parent` does not exist. After a CNAME, NXDOMAIN is about the target.
    pub fn new(parent: NameRef<'_>, answer: Answer<'_>, starts: Time, ttl: u32) -> Option<Self> {
        let sections = Sections::decode(parent, answer)?;
        let soa = sections.authority.iter().find(|it| it.record_type == RecordType::SOA)?;
        if answer.rcode != Rcode::NXDOMAIN || !sections.answer.is_empty() {
            return None;
        }
        let mut record = soa.owner.view().wire().to_vec();
        record.extend([RecordType::SOA.0, soa.class.0].map(u16::to_be_bytes).as_flattened());
        let ttl_offset = record.len() as u32;
        record.extend(ttl.to_be_bytes());
        record.extend((soa.data.len() as u16).to_be_bytes());
        record.extend(&soa.data);
        let flags = Flags::QR | answer.flags & (Flags::AA | Flags::RA);
        let mut denial = Self {
            starts,
            ttl,
            generation: 0,
            flags: (flags.0 | Rcode::NXDOMAIN.0).to_be_bytes(),
            soa_size: record.len() as u16,
            ttl_offset,
            soa: [0; MAX_SOA],
        };
        denial.soa.get_mut(..record.len())?.copy_from_slice(&record);
        Some(denial)
    }
}

/// Whether a reply repeats no question, as some servers' errors do not.
pub fn lacks_question(reply: &[u8]) -> bool {
    read_u16(reply, 4) == Some(0)
}
