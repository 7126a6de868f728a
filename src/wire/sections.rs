//! An answer's records, taken apart so that they can be edited and encoded for another question.
//!
//! Record data stays opaque but for its names. hickory-proto would leave stale pointers in the types that
//! it does not know, and refuse data that it finds odd.

use std::net::IpAddr;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::compress::compress;
use super::query::plain_name_length;
use super::record::{NameLayout, QUESTION_NAME, name_tail, spans, walk_name};
use super::{
    Answer, Class, Counts, HEADER_SIZE, MAX_NAME, MIN_DATAGRAM, Name, NameRef, RecordType,
};

/// Up to this many, to compare each pair of records is quicker than to hash them.
const FEW_RECORDS: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ResourceRecord {
    pub owner: Name,
    pub record_type: RecordType,
    pub class: Class,
    pub ttl: u32,
    /// The RDATA, with its names uncompressed.
    pub data: Vec<u8>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Sections {
    pub answer: Vec<ResourceRecord>,
    pub authority: Vec<ResourceRecord>,
    pub additional: Vec<ResourceRecord>,
}

impl ResourceRecord {
    pub fn new(owner: NameRef<'_>, record_type: RecordType, ttl: u32, data: Vec<u8>) -> Self {
        Self { owner: owner.to_name(), record_type, class: Class::IN, ttl, data }
    }

    pub fn for_address(owner: NameRef<'_>, ttl: u32, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(ip) => Self::new(owner, RecordType::A, ttl, ip.octets().into()),
            IpAddr::V6(ip) => Self::new(owner, RecordType::AAAA, ttl, ip.octets().into()),
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.record_type {
            _ if self.class != Class::IN => None,
            RecordType::A => <[u8; 4]>::try_from(&*self.data).ok().map(IpAddr::from),
            RecordType::AAAA => <[u8; 16]>::try_from(&*self.data).ok().map(IpAddr::from),
            _ => None,
        }
    }

    pub fn target(&self) -> Option<Name> {
        first_name(self.record_type, &self.data)
    }

    pub fn set_target(&mut self, name: NameRef<'_>) {
        set_name(self.record_type, &mut self.data, 0, name.wire());
    }

    /// Whether the data has all the names of its type, well formed and without pointers.
    pub fn has_valid_names(&self) -> bool {
        let Some(NameLayout { before, count, after }) =
            NameLayout::of(self.record_type, &self.data)
        else {
            return true;
        };
        let skip_name = |at, _| Some(at + plain_name_length(self.data.get(at..)?)?);
        let end = (0..count).try_fold(before, skip_name);
        end.is_some_and(|end| after.is_none_or(|after| end + after == self.data.len()))
    }

    /// Appends the record without compression, so that it may follow any question.
    pub fn append(&self, out: &mut Vec<u8>) {
        self.append_as(self.owner.view().wire(), out);
    }

    /// Appends the record with whatever name the question has as its owner.
    pub fn append_at_question(&self, out: &mut Vec<u8>) {
        self.append_as(&QUESTION_NAME, out);
    }

    fn append_as(&self, owner: &[u8], out: &mut Vec<u8>) {
        out.extend(owner);
        out.extend(self.record_type.0.to_be_bytes());
        out.extend(self.class.0.to_be_bytes());
        out.extend(self.ttl.to_be_bytes());
        out.extend((self.data.len() as u16).to_be_bytes());
        out.extend(&self.data);
    }
}

/// The first name in data without compression, such as an alias's target.
pub fn first_name(record_type: RecordType, data: &[u8]) -> Option<Name> {
    Some(Name::from_wire(&data[name_range(record_type, data, 0)?]))
}

/// Replaces one of the names in the data, counted from zero, if it has that many.
pub fn set_name(record_type: RecordType, data: &mut Vec<u8>, index: usize, wire: &[u8]) {
    if let Some(range) = name_range(record_type, data, index) {
        data.splice(range, wire.iter().copied());
    }
}

/// The data with its names in lower case, since records that differ only in that case are duplicates.
pub fn comparable_data(record_type: RecordType, data: &[u8]) -> Vec<u8> {
    let mut lower = data.to_vec();
    (0..)
        .map_while(|index| name_range(record_type, data, index))
        .for_each(|it| lower[it].make_ascii_lowercase());
    lower
}

fn name_range(record_type: RecordType, data: &[u8], index: usize) -> Option<Range<usize>> {
    let NameLayout { before, count, .. } = match record_type {
        // These never have pointers (RFC 9460 section 2.2), so `NameLayout` does not list them.
        RecordType::SVCB | RecordType::HTTPS => NameLayout { before: 2, count: 1, after: None },
        other => NameLayout::of(other, data)?,
    };
    let mut range = before..before;
    for _ in 0..=Some(index).filter(|index| *index < count)? {
        range = range.end..name_tail(data, range.end)?.end;
    }
    (range.end <= data.len()).then_some(range)
}

/// A header and a question for the records' pointers to lead into. Only the name matters.
fn question_part(name: NameRef<'_>) -> Vec<u8> {
    // Most replies then fit without a second allocation.
    let mut message = Vec::with_capacity(MIN_DATAGRAM.into());
    [&[0; HEADER_SIZE], name.wire(), &[0; 4]].iter().for_each(|it| message.extend_from_slice(it));
    message
}

impl Sections {
    /// `name` is that of the question which `answer` was encoded to follow.
    pub fn decode(name: NameRef<'_>, answer: Answer<'_>) -> Option<Self> {
        let mut message = question_part(name);
        let start = message.len();
        message.extend(answer.records);
        let mut owner = Vec::with_capacity(MAX_NAME);
        let mut records = spans(&message, start).map(|span| {
            owner.clear();
            expand_name(&message, span.start, &mut owner)?;
            Some(ResourceRecord {
                owner: Name::from_wire(&owner),
                record_type: span.record_type,
                class: span.class(&message),
                ttl: span.ttl(&message),
                data: expand_data(&message, span.record_type, span.data())?,
            })
        });
        let mut section = |count: u16| records.by_ref().take(count.into()).collect::<Option<_>>();
        Some(Self {
            answer: section(answer.counts.answer)?,
            authority: section(answer.counts.authority)?,
            additional: section(answer.counts.additional)?,
        })
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut ResourceRecord> {
        self.answer.iter_mut().chain(&mut self.authority).chain(&mut self.additional)
    }

    /// Gives each RRset one TTL, and removes duplicate records (RFC 2181 section 5).
    pub fn tidy(&mut self) {
        for records in [&mut self.answer, &mut self.authority, &mut self.additional] {
            if is_plainly_tidy(records) {
                continue;
            }
            let set = |it: &ResourceRecord| (it.owner.clone(), it.record_type, it.class);
            let (mut ttls, mut seen) = (HashMap::default(), HashSet::default());
            records.retain(|it| {
                ttls.entry(set(it)).and_modify(|ttl| *ttl = it.ttl.min(*ttl)).or_insert(it.ttl);
                seen.insert((set(it), comparable_data(it.record_type, &it.data)))
            });
            // A signature has the TTL of the set that it covers (RFC 4034 section 3).
            for record in records.iter_mut().filter(|it| it.record_type != RecordType::RRSIG) {
                record.ttl = ttls[&set(record)];
            }
        }
    }

    /// Removes the answers of types other than `asked`, except CNAME and DNAME. Strict clients refuse a reply with
    /// them.
    pub fn keep_answers_to(&mut self, asked: RecordType) {
        let before = self.answer.len();
        self.answer.retain(|it| it.record_type.answers(asked));
        if self.answer.len() < before && self.answer.iter().all(|it| it.record_type != asked) {
            // NS records without an answer would make it a referral.
            self.authority.retain(|it| it.record_type == RecordType::SOA);
            self.additional.clear();
        }
    }

    /// The end of the answer's CNAME chain, or `name` if it has no CNAME.
    pub fn last_name(&self, name: NameRef<'_>) -> Name {
        let aliases = self.answer.iter().filter(|it| it.record_type == RecordType::CNAME);
        aliases.filter_map(ResourceRecord::target).next_back().unwrap_or_else(|| name.to_name())
    }

    /// The records, compressed to follow a question for `name`. `None` if no message could hold them.
    pub fn encode(&self, name: NameRef<'_>) -> Option<(Counts, Vec<u8>)> {
        let mut message = question_part(name);
        let start = message.len();
        for record in self.answer.iter().chain(&self.authority).chain(&self.additional) {
            u16::try_from(record.data.len()).ok()?;
            record.append(&mut message);
        }
        let mut message = compress(&message, start).filter(|it| it.len() <= u16::MAX.into())?;
        message.drain(..start);
        let [answer, authority, additional] =
            [&self.answer, &self.authority, &self.additional].map(|it| it.len() as u16);
        Some((Counts { answer, authority, additional }, message))
    }
}

/// A check without allocation, for the few records that most replies have. It may say no for tidy records.
fn is_plainly_tidy(records: &[ResourceRecord]) -> bool {
    let agree = |one: &ResourceRecord, other: &ResourceRecord| {
        one.record_type != other.record_type
            || one.owner != other.owner
            || one.ttl == other.ttl && !one.data.eq_ignore_ascii_case(&other.data)
    };
    let agrees_with_earlier = |(index, one)| records[..index].iter().all(|other| agree(one, other));
    records.len() <= FEW_RECORDS && records.iter().enumerate().all(agrees_with_earlier)
}

/// Appends the name at `at` without its pointers, and gives the offset after it.
fn expand_name(message: &[u8], at: usize, out: &mut Vec<u8>) -> Option<usize> {
    walk_name(message, at, |label| {
        out.extend(&message[label..=label + usize::from(message[label])])
    })?;
    Some(name_tail(message, at)?.end)
}

fn expand_data(message: &[u8], record_type: RecordType, data: Range<usize>) -> Option<Vec<u8>> {
    let Some(layout) = NameLayout::of(record_type, &message[data.clone()]) else {
        return Some(message[data].to_vec());
    };
    let mut at = data.start + layout.before;
    let mut expanded = message.get(data.start..at)?.to_vec();
    for _ in 0..layout.count {
        at = expand_name(message, at, &mut expanded)?;
    }
    expanded.extend(message.get(at..data.end)?);
    Some(expanded)
}
