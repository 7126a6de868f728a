//! Checks an upstream's reply and keeps its bytes. Record data stays opaque, apart from finding the
//! names in it that may be compressed.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::compress::compress;
use super::edns::OPT_SIZE;
use super::record::{
    NameLayout, POINTER, Span, compressible_names, name_tail, pointer_target, same_owner, walk_name,
};
use super::{
    Answer, Class, Counts, Edns, Flags, HEADER_SIZE, MIN_DATAGRAM, NameRef, Question, Rcode,
    RecordType, Sections, StoredAnswer, read_u16,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ReplyError {
    /// To be ignored: it may be forged (RFC 5452 section 9.1).
    #[error("a reply to another question")]
    Mismatch,
    /// FORMERR or NOTIMP without an OPT record, which is how a server without EDNS replies to a query with it.
    #[error("{0} without EDNS")]
    NoEdns(Rcode),
    #[error("{0} without the question")]
    Bare(Rcode),
    #[error("a malformed reply")]
    Malformed,
}

/// The caller has matched the ID and the source. `used_edns` is whether the query had an OPT record.
pub fn parse_reply(
    packet: &[u8],
    asked: &Question,
    used_edns: bool,
) -> Result<StoredAnswer, ReplyError> {
    let word = |index: usize| read_u16(packet, 2 * index).ok_or(ReplyError::Mismatch);
    let flags = Flags(word(1)?);
    let counts = Counts { answer: word(3)?, authority: word(4)?, additional: word(5)? };
    let rcode = Rcode(flags.0 & 0xf);
    if !flags.has(Flags::QR) || flags.has(Flags::OPCODE) {
        return Err(ReplyError::Mismatch);
    }
    let rejects_edns =
        used_edns && counts.additional == 0 && matches!(rcode, Rcode::FORMERR | Rcode::NOTIMP);
    let start = match (word(2)?, question_end(packet, asked)) {
        (0, _) | (1, Some(_)) if rejects_edns => return Err(ReplyError::NoEdns(rcode)),
        (0, _) if !rcode.is_conclusive() => return Err(ReplyError::Bare(rcode)),
        (1, Some(end)) => end,
        _ => return Err(ReplyError::Mismatch),
    };
    let flags = flags & (Flags::AA | Flags::TC | Flags::RA | Flags::AD);
    let head = Answer { flags, counts, ..Answer::empty(rcode) };
    match store(packet, start, asked.name.view(), head) {
        Some(answer) => Ok(answer),
        // Some servers truncate a long reply in the middle of a record. Only the TC flag matters then.
        None if flags.has(Flags::TC) => {
            Ok(StoredAnswer::new(Answer { counts: Counts::NONE, ..head }))
        }
        None => Err(ReplyError::Malformed),
    }
}

fn question_end(packet: &[u8], asked: &Question) -> Option<usize> {
    let name = asked.name.view().wire();
    let name_end = HEADER_SIZE + name.len();
    let matches = packet.get(HEADER_SIZE..name_end)?.eq_ignore_ascii_case(name)
        && read_u16(packet, name_end)? == asked.record_type.0
        && read_u16(packet, name_end + 2)? == Class::IN.0;
    matches.then_some(name_end + 4)
}

/// Checks every record, and takes the OPT record out.
fn store(
    packet: &[u8],
    start: usize,
    name: NameRef<'_>,
    mut answer: Answer<'_>,
) -> Option<StoredAnswer> {
    let first_additional = answer.counts.total() - usize::from(answer.counts.additional);
    let mut names = Names::new(packet)?;
    let mut opt: Option<Range<usize>> = None;
    let (mut end, mut last) = (start, None);
    for index in 0..answer.counts.total() {
        // Some servers echo the query's count of additional records. Nothing that is needed is missing.
        if index >= first_additional && end == packet.len() {
            answer.counts = answer.counts.first(index);
            break;
        }
        let span = Span::at(packet, end)?;
        end = span.end;
        if span.record_type != RecordType::OPT {
            names.check_record(span)?;
            names.needs_encoding |= has_odd_ttl(packet, span, last.replace(span));
        } else if index < first_additional || opt.replace(span.start..end).is_some() {
            return None;
        }
    }
    let mut message = Cow::Borrowed(&packet[..end]);
    let mut options = Vec::new();
    if let Some(opt) = opt {
        let (edns, rcode_high) = Edns::parse_any_version(&packet[opt.clone()])?;
        options.extend(edns.end_to_end_options().flatten());
        answer.rcode.0 |= u16::from(rcode_high) << 4;
        answer.counts.additional -= 1;
        message = without(&packet[..end], opt, &names.pointers)?;
    }
    // A reply that fits every client is left as it is.
    if names.pointers.is_empty() && message.len() + OPT_SIZE > MIN_DATAGRAM.into() {
        message = compress(&message, start)?.into();
    }
    let answer = Answer { records: &message[start..], options: &options, ..answer };
    if !names.needs_encoding {
        return Some(StoredAnswer::new(answer));
    }
    let mut sections = Sections::decode(name, answer)?;
    sections.tidy();
    let (counts, records) = sections.encode(name)?;
    Some(StoredAnswer::new(Answer { counts, records: &records, ..answer }))
}

/// Whether the TTL has its top bit set, or differs from the previous one in its RRset (RFC 2181 sections 5.2 and 8).
fn has_odd_ttl(packet: &[u8], span: Span, before: Option<Span>) -> bool {
    let differs = |before: Span| {
        before.record_type == span.record_type
            && span.record_type != RecordType::RRSIG
            && before.ttl(packet) != span.ttl(packet)
            && same_owner(packet, before, span)
    };
    packet[span.ttl_offset()] >= 0x80 || before.is_some_and(differs)
}

/// Removes `cut` from the message, and adjusts the compression pointers to the records that move up.
fn without<'a>(message: &'a [u8], cut: Range<usize>, pointers: &[usize]) -> Option<Cow<'a, [u8]>> {
    if cut.end == message.len() {
        return Some(message[..cut.start].into());
    }
    let mut moved = message.to_vec();
    for &at in pointers {
        let target = pointer_target(message, at)?;
        if target >= cut.end {
            let pointer = u16::from(POINTER) << 8 | (target - cut.len()) as u16;
            moved[at..at + 2].copy_from_slice(&pointer.to_be_bytes());
        }
    }
    moved.drain(cut);
    Some(moved.into())
}

/// Whether a compression pointer may point at a byte of a message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    /// No pointer may lead here. It is a TTL or the inside of a label, say, which the writer may change.
    Forbidden,
    /// The start of a label or a pointer, in a name that has been checked.
    Name,
    /// Record data that is not parsed. It may hold an uncompressed name, such as an NSEC's.
    Opaque,
}

/// The names seen so far in a message.
struct Names<'a> {
    packet: &'a [u8],
    /// One for each byte.
    targets: SmallVec<[Target; 512]>,
    pointers: SmallVec<[usize; 16]>,
    /// Whether the reply breaks a rule that strict clients enforce, and must be encoded again to fix that.
    needs_encoding: bool,
}

impl<'a> Names<'a> {
    fn new(packet: &'a [u8]) -> Option<Self> {
        let targets = smallvec![Target::Forbidden; packet.len()];
        let mut names = Self { packet, targets, pointers: SmallVec::new(), needs_encoding: false };
        names.check_name(HEADER_SIZE, packet.len())?;
        Some(names)
    }

    fn check_record(&mut self, span: Span) -> Option<()> {
        let data = span.data();
        self.check_name(span.start, data.start)?;
        let layout = NameLayout::of(span.record_type, &self.packet[data.clone()]);
        let NameLayout { before, count, after } = match (span.record_type, layout) {
            (RecordType::A, _) if span.class(self.packet) == Class::IN => {
                return (data.len() == 4).then_some(());
            }
            (RecordType::AAAA, _) => return (data.len() == 16).then_some(()),
            (_, Some(layout)) => layout,
            (_, None) => {
                self.targets[data].fill(Target::Opaque);
                return Some(());
            }
        };
        let (mut at, pointers) = (data.start + before, self.pointers.len());
        for _ in 0..count {
            at = self.check_name(at, data.end)?;
        }
        // Some names must not be compressed, such as an SRV record's target (RFC 2782).
        self.needs_encoding |=
            self.pointers.len() > pointers && compressible_names(span.record_type).1 == 0;
        after.is_none_or(|after| at + after == data.end).then_some(())
    }

    /// Gives the offset after the name.
    fn check_name(&mut self, start: usize, limit: usize) -> Option<usize> {
        let tail = name_tail(self.packet, start).filter(|tail| tail.end <= limit)?;
        walk_name(self.packet, start, |label| {
            if label >= start {
                self.targets[label] = Target::Name;
            }
        })?;
        if let Some(target) = pointer_target(self.packet, tail.start) {
            (self.targets[target] == Target::Name || self.is_opaque_name(target)).then_some(())?;
            self.targets[tail.start] = Target::Name;
            self.pointers.push(tail.start);
        }
        Some(tail.end)
    }

    /// Whether opaque data has a whole name at `start`. It must have no pointer, since nothing would adjust one there.
    fn is_opaque_name(&self, start: usize) -> bool {
        let tail = name_tail(self.packet, start).filter(|tail| tail.len() == 1);
        tail.is_some_and(|tail| {
            self.targets[start..tail.end].iter().all(|at| *at == Target::Opaque)
        })
    }
}
