//! The offsets in a written reply of the parts that change each time it is served, such as TTLs and address order.

use std::ops::Range;

use super::query::plain_name_length;
use super::record::{Span, same_owner, spans};
use super::{Class, HEADER_SIZE, RecordType, read_u16};

/// Consecutive address records of one name, whose data can be shuffled in place. Any other record is a run of one.
pub struct AddressRun {
    /// The RDATA of the first record.
    pub first: Range<usize>,
    pub stride: usize,
    pub count: usize,
}

impl AddressRun {
    /// The run of at most `limit` records that starts at `at`.
    #[inline]
    pub(super) fn at(message: &[u8], at: usize, limit: usize) -> Option<Self> {
        let first = Span::at(message, at).filter(|_| limit > 0)?;
        let mut run = Self { first: first.data(), stride: 0, count: 1 };
        let is_address = |span: Span| {
            matches!(span.record_type, RecordType::A | RecordType::AAAA)
                && span.class(message) == Class::IN
        };
        while run.count < limit
            && let Some(next) = Span::at(message, run.end())
            && next.record_type == first.record_type
            && is_address(first)
            && is_address(next)
            && same_owner(message, first, next)
            && (run.count == 1 || next.end - next.start == run.stride)
        {
            (run.count, run.stride) = (run.count + 1, next.end - next.start);
        }
        Some(run)
    }

    pub(super) fn end(&self) -> usize {
        self.first.end + (self.count - 1) * self.stride
    }
}

pub struct Layout {
    pub ttl_offsets: Vec<usize>,
    /// The OPT record's data.
    pub options: Range<usize>,
    /// The runs in the answer section that have more than one address.
    pub address_runs: Vec<AddressRun>,
}

impl Layout {
    /// Where the first record after the question is.
    pub fn first_record(message: &[u8]) -> Option<Range<usize>> {
        Span::at(message, records_start(message)?).map(|span| span.start..span.end)
    }

    /// `message` must be from [`super::write_reply`], or have passed [`super::parse_reply`].
    pub fn of(message: &[u8]) -> Option<Self> {
        let start = records_start(message)?;
        let is_opt = |span: &Span| span.record_type == RecordType::OPT;
        let (mut at, mut left) = (start, read_u16(message, 6).map_or(0, usize::from));
        let runs = std::iter::from_fn(|| {
            AddressRun::at(message, at, left)
                .inspect(|run| (at, left) = (run.end(), left - run.count))
        });
        Some(Self {
            ttl_offsets: spans(message, start)
                .filter(|it| !is_opt(it))
                .map(Span::ttl_offset)
                .collect(),
            options: spans(message, start).find(is_opt).map_or(0..0, Span::data),
            address_runs: runs.filter(|run| run.count > 1).collect(),
        })
    }
}

fn records_start(message: &[u8]) -> Option<usize> {
    Some(HEADER_SIZE + plain_name_length(message.get(HEADER_SIZE..)?)? + 4)
}
