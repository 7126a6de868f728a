//! An answer's records, taken apart so that they can be edited and encoded for another question.
//!
//! Record data stays opaque but for its names. hickory-proto would leave stale pointers in the types that
//! it does not know, and refuse data that it finds odd.

use std::net::IpAddr;
use std::ops::Range;

use super::compress::compress;
use super::query::plain_name_length;
use super::record::{NameLayout, QUESTION_NAME, name_tail, spans, walk_name};
use super::{Answer, Class, Counts, HEADER_SIZE, Name, NameRef, RecordType};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ResourceRecord {
    pub owner: Name,
    pub record_type: RecordType,
    pub class: Class,
    pub ttl: u32,
    /// Without compression.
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

    /// The first name in the data, such as an alias's target.
    pub fn target(&self) -> Option<Name> {
        Some(Name::from_wire(&self.data[self.name_range(0)?]))
    }

    /// Replaces one of the names in the data, counted from zero, if the record has that many.
    pub fn set_name(&mut self, index: usize, name: NameRef<'_>) {
        if let Some(range) = self.name_range(index) {
            self.data.splice(range, name.wire().iter().copied());
        }
    }

    fn name_range(&self, index: usize) -> Option<Range<usize>> {
        let NameLayout { before, count, .. } = match self.record_type {
            // These never have pointers (RFC 9460 section 2.2), so a reply's check passes them by.
            RecordType::SVCB | RecordType::HTTPS => NameLayout { before: 2, count: 1, after: None },
            other => NameLayout::of(other, &self.data)?,
        };
        let mut range = before..before;
        for _ in 0..=Some(index).filter(|index| *index < count)? {
            range = range.end..name_tail(&self.data, range.end)?.end;
        }
        (range.end <= self.data.len()).then_some(range)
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

/// A header and a question for the records' pointers to lead into. Only the name matters.
fn question_part(name: NameRef<'_>) -> Vec<u8> {
    [&[0; HEADER_SIZE], name.wire(), &[0; 4]].concat()
}

impl Sections {
    /// `name` is that of the question which `answer` was encoded to follow.
    pub fn decode(name: NameRef<'_>, answer: Answer<'_>) -> Option<Self> {
        let mut message = question_part(name);
        let start = message.len();
        message.extend(answer.records);
        let mut records = spans(&message, start).map(|span| {
            let mut owner = Vec::new();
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
