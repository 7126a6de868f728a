//! Encodes the records of one zone for a question in it, without allocating.
//!
//! Names are compressed only against the question, whose end is the zone's name. That takes no table of names,
//! and saves most of what could be saved.

use super::record::{POINTER, compressible_names, name_tail};
use super::{Answer, Class, Counts, HEADER_SIZE, NameRef, Rcode, RecordType};

/// What a message has room for, after its header and the longest question.
const MAX_RECORDS_SIZE: usize = 65_200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Answer,
    Authority,
    Additional,
}

pub struct ZoneWriter<'a> {
    question: &'a [u8],
    origin: &'a [u8],
    out: &'a mut Vec<u8>,
    counts: Counts,
    /// The counts and the size of what cannot be left out.
    needed: (Counts, usize),
}

impl<'a> ZoneWriter<'a> {
    #[inline]
    pub fn new(question: NameRef<'a>, origin: NameRef<'a>, out: &'a mut Vec<u8>) -> Self {
        out.clear();
        let (question, origin) = (question.wire(), origin.wire());
        Self { question, origin, out, counts: Counts::NONE, needed: (Counts::NONE, 0) }
    }

    /// Sections must come in their order. `data` is checked, and has no compression.
    #[inline]
    pub fn add(
        &mut self,
        section: Section,
        owner: NameRef<'_>,
        record_type: RecordType,
        ttl: u32,
        data: &[u8],
    ) {
        if self.out.len() > MAX_RECORDS_SIZE {
            return;
        }
        self.name(owner.wire());
        self.out.extend(record_type.0.to_be_bytes());
        self.out.extend(Class::IN.0.to_be_bytes());
        self.out.extend(ttl.to_be_bytes());
        self.out.extend([0; 2]);
        let start = self.out.len();
        let (mut at, names) = compressible_names(record_type);
        self.out.extend_from_slice(&data[..at]);
        for _ in 0..names {
            let end = name_tail(data, at).map_or(data.len(), |tail| tail.end);
            self.name(&data[at..end]);
            at = end;
        }
        self.out.extend_from_slice(&data[at..]);
        let length = (self.out.len() - start) as u16;
        self.out[start - 2..start].copy_from_slice(&length.to_be_bytes());
        match section {
            Section::Answer => self.counts.answer += 1,
            Section::Authority => self.counts.authority += 1,
            Section::Additional => self.counts.additional += 1,
        }
        if section == Section::Answer || section == Section::Authority && self.counts.answer == 0 {
            self.needed = (self.counts, self.out.len());
        }
    }

    #[inline]
    fn name(&mut self, mut wire: &[u8]) {
        // A pointer is longer than the root's name.
        while let [length @ 1..=u8::MAX, ..] = *wire {
            if wire == self.question || wire == self.origin {
                let target = HEADER_SIZE + self.question.len() - wire.len();
                return self.out.extend((u16::from(POINTER) << 8 | target as u16).to_be_bytes());
            }
            let label;
            (label, wire) = wire.split_at(1 + usize::from(length));
            self.out.extend_from_slice(label);
        }
        self.out.push(0);
    }

    /// `None` if no message could hold the answer.
    #[inline]
    pub fn finish(self) -> Option<Answer<'a>> {
        let whole = (self.counts, self.out.len());
        let (counts, size) =
            [whole, self.needed].into_iter().find(|it| it.1 <= MAX_RECORDS_SIZE)?;
        Some(Answer { counts, records: &self.out[..size], ..Answer::empty(Rcode::NOERROR) })
    }
}
