//! Compresses the names of a reply that came without compression (RFC 1035 section 4.1.4).
//!
//! CoreDNS sends such replies whenever they fit, and over TCP they always do. The client may have less room.

use foldhash::HashMap;

use super::record::{NameLayout, POINTER, Span, compressible_names, name_tail, spans};
use super::{HEADER_SIZE, read_u16};

const MAX_TARGET: usize = 0x3fff;
/// The labels of two or three names, so that the table seldom has to grow.
const USUAL_SUFFIXES: usize = 14;

/// Compresses a reply that has passed [`super::parse_reply`], unless its sender already has. Returns `None` if the
/// reply was truncated within a record.
pub fn with_compression(reply: &[u8]) -> Option<Vec<u8>> {
    let start = name_tail(reply, HEADER_SIZE)?.end + 4;
    let count: Option<usize> =
        [6, 8, 10].iter().map(|&at| read_u16(reply, at).map(usize::from)).sum();
    let records = Vec::from_iter(spans(reply, start));
    if Some(records.len()) != count || records.last().map_or(start, |it| it.end) != reply.len() {
        return None;
    }
    let plain_name_end = |at| name_tail(reply, at).filter(|tail| tail.len() == 1).map(|it| it.end);
    let is_plain = |span: &Span| {
        let names = NameLayout::of(span.record_type, &reply[span.data()]);
        let (before, count) = names.map_or((0, 0), |it| (it.before, it.count));
        let in_data = (0..count).try_fold(span.data().start + before, |at, _| plain_name_end(at));
        plain_name_end(span.start).and(in_data).is_some()
    };
    if records.iter().all(is_plain) { compress(reply, start) } else { Some(reply.into()) }
}

/// `message` must be valid, have no pointers, and end with its last record. Its first record begins at `start`.
pub(super) fn compress(message: &[u8], start: usize) -> Option<Vec<u8>> {
    let suffixes = HashMap::with_capacity_and_hasher(USUAL_SUFFIXES, Default::default());
    let mut compressor = Compressor { message, out: Vec::with_capacity(message.len()), suffixes };
    compressor.copy(0, HEADER_SIZE);
    let question_end = compressor.name(HEADER_SIZE)?;
    compressor.copy(question_end, start);
    for span in spans(message, start) {
        let data = span.data();
        let (before, names) = compressible_names(span.record_type);
        let owner_end = compressor.name(span.start)?;
        compressor.copy(owner_end, data.start + before);
        let data_start = compressor.out.len() - before;
        let rest = (0..names).try_fold(data.start + before, |at, _| compressor.name(at))?;
        compressor.copy(rest, data.end);
        let length = (compressor.out.len() - data_start) as u16;
        compressor.out[data_start - 2..data_start].copy_from_slice(&length.to_be_bytes());
    }
    Some(compressor.out)
}

struct Compressor<'a> {
    message: &'a [u8],
    out: Vec<u8>,
    /// Where in `out` each name that has been written begins.
    suffixes: HashMap<&'a [u8], u16>,
}

impl Compressor<'_> {
    fn copy(&mut self, from: usize, to: usize) {
        self.out.extend(&self.message[from..to]);
    }

    /// Writes the name at `at`, and gives the offset after it.
    fn name(&mut self, mut at: usize) -> Option<usize> {
        let end = name_tail(self.message, at)?.end;
        while at + 1 < end {
            let suffix = &self.message[at..end];
            if let Some(target) = self.suffixes.get(suffix) {
                self.out.extend((u16::from(POINTER) << 8 | target).to_be_bytes());
                return Some(end);
            }
            if self.out.len() <= MAX_TARGET {
                self.suffixes.insert(suffix, self.out.len() as u16);
            }
            let next = at + 1 + usize::from(suffix[0]);
            self.copy(at, next);
            at = next;
        }
        self.out.push(0);
        Some(end)
    }
}
