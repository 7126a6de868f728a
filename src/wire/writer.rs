//! The one place that turns an answer into a reply.

use super::edns::OPT_SIZE;
use super::layout::AddressRun;
use super::record::{Span, spans};
use super::{
    Answer, DEFAULT_DATAGRAM, Edns, Flags, HEADER_SIZE, MAX_DATAGRAM, MIN_DATAGRAM, OptionCode,
    Protocol, Query, Rcode, RecordType, header, read_u16,
};

/// A client-subnet option with a whole IPv6 address.
const MAX_SUBNET_SIZE: usize = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ttl {
    Keep,
    AtMost(u32),
    Exactly(u32),
    Between(u32, u32),
}

impl Ttl {
    fn bounds(self) -> (u32, u32) {
        match self {
            Self::Keep => (0, u32::MAX),
            Self::AtMost(most) => (0, most),
            Self::Exactly(ttl) => (ttl, ttl),
            Self::Between(least, most) => (least, most),
        }
    }

    pub fn apply(self, ttl: u32) -> u32 {
        let (least, most) = self.bounds();
        ttl.clamp(least, most)
    }

    /// The rule that has the effect of this one followed by `later`.
    pub fn followed_by(self, later: Self) -> Self {
        let (least, most) = self.bounds();
        Self::Between(later.apply(least), later.apply(most))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Style {
    pub protocol: Protocol,
    /// Caps the client's EDNS size, and is the size that the reply advertises.
    pub bufsize: Option<u16>,
    /// Whether the answers that fit are sent without TC, if any do. They are then a random subset.
    pub allows_partial: bool,
    pub ttl: Ttl,
    /// A random number that chooses the order of addresses.
    pub shuffle: Option<u64>,
}

/// What a reply said, for metrics and logs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Written {
    pub rcode: Rcode,
    pub flags: Flags,
    pub answers: u16,
    pub size: usize,
}

impl Written {
    /// Reads a message's header, which has only the lower four bits of the rcode.
    pub fn of(message: &[u8]) -> Option<Self> {
        let (flags, answers) = (read_u16(message, 2)?, read_u16(message, 6)?);
        Some(Self {
            rcode: Rcode(flags & 0xf),
            flags: Flags(flags & !0xf),
            answers,
            size: message.len(),
        })
    }
}

/// Appends the reply to `out`, which allocates only if `out` has no room for it.
pub fn write_reply(
    query: &Query<'_>,
    mut answer: Answer<'_>,
    mut style: Style,
    out: &mut Vec<u8>,
) -> Written {
    if answer.rcode.0 > 0xf && query.edns.is_none() {
        // The code's upper bits have nowhere to go.
        answer = Answer { flags: answer.flags & Flags::RA, ..Answer::empty(Rcode::SERVFAIL) };
    }
    let mut flags = Flags::QR | answer.flags | query.flags & (Flags::RD | Flags::CD);
    if !query.flags.has(Flags::AD) && !query.dnssec_ok() {
        // RFC 6840 section 5.8.
        flags = flags.without(Flags::AD);
    }

    let question = query.question_bytes();
    let records_start = HEADER_SIZE + question.len();
    let opt_size = query.edns.map_or(0, |_| OPT_SIZE);
    let room = size_limit(query, style) - records_start - opt_size;
    if query.edns.is_none() {
        answer.options = &[];
    }
    let whole = answer;
    if answer.records.len() + answer.options.len() > room {
        answer = shorten(answer, room);
        if !style.allows_partial || answer.counts.answer == 0 {
            flags = flags | answer.flags & Flags::TC;
        } else if answer.counts.answer < whole.counts.answer {
            style.shuffle.get_or_insert_with(|| fastrand::u64(..));
        }
    }

    let start = out.len();
    let mut counts = answer.counts;
    counts.additional += u16::from(query.edns.is_some());
    out.extend_from_slice(&header(query.id, flags.0 | answer.rcode.0 & 0xf, counts));
    out.extend_from_slice(question);
    if let Some(random) = style.shuffle {
        // Shuffle before truncating, so that every address has a chance to be sent.
        out.extend_from_slice(whole.records);
        shuffle_addresses(&mut out[start..], records_start, whole.counts.answer.into(), random);
        out.truncate(start + records_start + answer.records.len());
    } else {
        out.extend_from_slice(answer.records);
    }
    set_ttls(&mut out[start..], records_start, style.ttl);
    if let Some(edns) = query.edns {
        let udp_size = style.bufsize.unwrap_or(DEFAULT_DATAGRAM);
        Edns { udp_size, dnssec_ok: edns.dnssec_ok, options: answer.options }
            .append(answer.rcode, out);
    }
    Written { rcode: answer.rcode, flags, answers: counts.answer, size: out.len() - start }
}

/// Leaves out what a client can do without. Only if that is not enough, it cuts records and sets TC
/// (RFC 2181 section 9).
#[cold]
fn shorten(mut answer: Answer<'_>, room: usize) -> Answer<'_> {
    // Keep the ECS option, or the answer would seem to hold for every subnet (RFC 7871 section 7.3).
    let is_subnet =
        |it: &&[u8]| OptionCode::CLIENT_SUBNET.starts(it) && it.len() <= MAX_SUBNET_SIZE;
    answer.options = OptionCode::split(answer.options).find(is_subnet).unwrap_or_default();
    let room = room - answer.options.len();
    let records = || spans(answer.records, 0);
    let fitting = records().take_while(|span| span.end <= room).count();
    let [answers, authorities] = [answer.counts.answer, answer.counts.authority].map(usize::from);
    let has_only_servers =
        records().skip(answers).take(authorities).all(|span| span.record_type == RecordType::NS);
    // A referral needs its glue (RFC 9471), and a negative or signed answer needs its authority section.
    let is_referral = answers == 0 && authorities > 0 && has_only_servers;
    // Whole sections are dropped, so that no RRset is left incomplete.
    let kept = match fitting {
        _ if fitting == answer.counts.total() => fitting,
        _ if fitting >= answers + authorities && !is_referral => answers + authorities,
        _ if fitting >= answers && has_only_servers && !is_referral => answers,
        _ => {
            answer.flags = answer.flags | Flags::TC;
            fitting
        }
    };
    let end = records().take(kept).last().map_or(0, |span| span.end);
    Answer { records: &answer.records[..end], counts: answer.counts.first(kept), ..answer }
}

fn size_limit(query: &Query<'_>, style: Style) -> usize {
    let limit = match (style.protocol, query.edns) {
        (Protocol::Tcp, _) => u16::MAX,
        (Protocol::Udp, None) => MIN_DATAGRAM,
        (Protocol::Udp, Some(edns)) => {
            edns.udp_size.min(style.bufsize.unwrap_or(MAX_DATAGRAM as u16))
        }
    };
    limit.into()
}

fn set_ttls(message: &mut [u8], mut at: usize, ttl: Ttl) {
    if ttl == Ttl::Keep {
        return;
    }
    let (least, most) = ttl.bounds();
    while let Some(span) = Span::at(message, at) {
        span.set_ttl(message, span.ttl(message).clamp(least, most));
        at = span.end;
    }
}

/// Shuffles the data within each run of addresses of one name. Nothing moves that a pointer may point to.
fn shuffle_addresses(message: &mut [u8], mut at: usize, mut left: usize, mut random: u64) {
    while let Some(run) = AddressRun::at(message, at, left) {
        (at, left) = (run.end(), left - run.count);
        let AddressRun { first: data, stride, count } = run;
        for last in (1..count).rev() {
            // A linear congruential step (Knuth's constants); its high bits are the good ones.
            random = random
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            let other = (random >> 33) as usize % (last + 1);
            data.clone().for_each(|byte| message.swap(byte + last * stride, byte + other * stride));
        }
    }
}
