//! A model of `bpf/stub.h` and `bpf/cache.c`, on whole datagrams. It leaves out checksums and the order of addresses.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;

use super::messages::OWN_ZONE;
use crate::pods::kernel::entry::{KernelEntry, cookie_in, normalize};
use crate::pods::kernel::layout::{
    Denial, EntryKey, FIRST_OWN_PORT, Flow, ID_SIZE, MARK_FAMILY, ON_SERVICES, PodSerial, Report,
    ReportKind, Signature, ViewId,
};
use crate::pods::kernel::{Change, Packet, Time};
use crate::wire::{Flags, HEADER_SIZE, Name, Query, RecordType, Written};

pub const VIEW: ViewId = ViewId(1);
pub const DNS_PORT: u16 = 53;
const ASKED_ELSEWHERE: Duration = Duration::from_secs(3600);
const ANSWERED_LATELY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub signature: Option<Signature>,
    pub payload: Vec<u8>,
    pub shape: Shape,
    pub mark: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shape {
    Whole,
    /// Of a datagram with this many bytes more.
    FirstFragment(usize),
    /// "Port unreachable", which quotes the rest of the frame and goes the other way.
    IcmpError,
}

impl Frame {
    pub fn new(from: SocketAddr, to: SocketAddr, payload: Vec<u8>) -> Self {
        Self { from, to, signature: None, payload, shape: Shape::Whole, mark: 0 }
    }

    fn is_reply(&self) -> bool {
        self.payload[2] & 0x80 != 0
    }

    fn is_from_server(&self) -> bool {
        self.mark >> 24 == MARK_FAMILY
    }
}

/// `tc_index`.
#[derive(Clone, Copy, PartialEq)]
enum Tag {
    None,
    Signed(Signature),
    Claimed,
}

enum Verdict {
    Pass,
    Drop,
    TurnAround,
}

#[derive(Debug, PartialEq)]
pub enum Fate {
    Left(Frame),
    Arrived(Frame),
    Dropped,
}

/// A frame that a pod or a server sends, through the programs in their order on the interface.
pub fn leave(programs: &mut [Program], pod: PodSerial, mut frame: Frame, now: Time) -> Fate {
    let mut tag = Tag::None;
    for index in 0..programs.len() {
        match programs[index].leave(pod, &mut frame, &mut tag, now) {
            Verdict::Pass => {}
            Verdict::Drop => return Fate::Dropped,
            Verdict::TurnAround => return arrive_with(programs, pod, frame, tag, now),
        }
    }
    Fate::Left(frame)
}

pub fn arrive(programs: &mut [Program], pod: PodSerial, frame: Frame, now: Time) -> Fate {
    arrive_with(programs, pod, frame, Tag::None, now)
}

fn arrive_with(
    programs: &mut [Program],
    pod: PodSerial,
    frame: Frame,
    tag: Tag,
    now: Time,
) -> Fate {
    let is_dropped = programs.iter_mut().any(|it| it.drops_arrival(pod, &frame, tag, now));
    if is_dropped { Fate::Dropped } else { Fate::Arrived(frame) }
}

#[derive(Default, Clone)]
pub struct PodState {
    entries_since: Time,
    outage_since: Time,
    answered: Time,
    asked_elsewhere: Option<Time>,
    has_counted_elsewhere: bool,
    pub missed_replies: u32,
}

#[derive(Default, Clone)]
pub struct Program {
    pub mark: u32,
    /// If not, its server has ended, and only the stub runs.
    pub is_loaded: bool,
    pub servers: Vec<SocketAddr>,
    pub generation: u32,
    pub answered: Time,
    pub pods: HashMap<PodSerial, PodState>,
    pub ring: VecDeque<(Report, Frame)>,
    /// In reports.
    pub ring_size: usize,
    /// Whether a report has asked for the server to be woken.
    pub is_urgent: bool,
    alive_until: Time,
    watched_from: Time,
    services_since: Time,
    entries: HashMap<EntryKey, KernelEntry>,
    denials: HashMap<Name, Denial>,
    gates: HashMap<Flow, Time>,
}

impl Program {
    pub fn new(mark: u32, servers: Vec<SocketAddr>, ring_size: usize) -> Self {
        Self { mark, is_loaded: true, servers, generation: 1, ring_size, ..Self::default() }
    }

    fn pod(&mut self, pod: PodSerial) -> &mut PodState {
        self.pods.entry(pod).or_default()
    }

    /// Gives a frame that the server sends.
    pub fn apply(&mut self, change: Change) -> Option<(PodSerial, Frame)> {
        match change {
            Change::Heartbeat { until, watched_from } => {
                (self.alive_until, self.watched_from) = (until, watched_from);
            }
            Change::ServicesSince(time) => self.services_since = time,
            Change::EntriesSince(pod, time) => self.pod(pod).entries_since = time,
            Change::OutageSince(pod, time) => self.pod(pod).outage_since = time,
            Change::StoreEntry(key, entry) => _ = self.entries.insert(*key, entry),
            Change::RemoveEntry(key, _) => _ = self.entries.remove(&key),
            Change::StoreDenial(_, parent, denial) => _ = self.denials.insert(parent, *denial),
            Change::RemoveDenial(_, parent) => _ = self.denials.remove(&parent),
            Change::AddGate { flow, until, adds_ticket } => {
                self.gates.insert(flow, until);
                self.gates.extend(adds_ticket.then_some((flow.ticket(), until)));
            }
            Change::RemoveGate { flow, .. } => {
                self.gates.remove(&flow);
                self.gates.remove(&flow.ticket());
            }
            Change::Send(Packet { pod, from, to, signature, payload, .. }) => {
                let frame = Frame::new(from.address, to.address, payload);
                return Some((pod, Frame { signature, mark: self.mark, ..frame }));
            }
        }
        None
    }

    fn gate(&self, flow: Flow, now: Time) -> Option<Flow> {
        let is_there = |key: &Flow| self.gates.get(key).is_some_and(|&until| now < until);
        [flow, flow.without_server()].into_iter().find(is_there)
    }

    fn leave(&mut self, pod: PodSerial, frame: &mut Frame, tag: &mut Tag, now: Time) -> Verdict {
        use Signature::{AskExpired, RacingReply, Retry, SoleReply};
        if frame.shape == Shape::IcmpError {
            let is_ours = matches!(frame.signature, Some(SoleReply | RacingReply));
            return if is_ours { Verdict::Drop } else { Verdict::Pass };
        }
        let is_retry = *tag == Tag::Signed(Retry)
            || frame.is_from_server() && matches!(frame.signature, Some(Retry | AskExpired));
        let flow = Flow::new(pod, frame.from, frame.to, &frame.payload);
        if let Some(gate) = self.gate(flow, now).filter(|_| !frame.is_reply() && !is_retry) {
            self.gates.insert(gate.ticket(), now);
        }
        let is_own = frame.mark == self.mark;
        if !self.is_loaded || !is_own && (frame.is_from_server() || is_retry || frame.is_reply()) {
            return Verdict::Pass;
        } else if is_own && frame.signature != Some(AskExpired) {
            (frame.mark, *tag) = (0, frame.signature.map_or(Tag::Claimed, Tag::Signed));
            return if frame.is_reply() { Verdict::TurnAround } else { Verdict::Pass };
        }
        let unanswered = if is_own { Verdict::Drop } else { Verdict::Pass };
        if !self.servers.contains(&frame.to) {
            // No driver resets the count here, so only the first is reported.
            let is_sampled =
                !is_own && !std::mem::replace(&mut self.pod(pod).has_counted_elsewhere, true);
            if is_sampled {
                let report = self.report_of(pod, ReportKind::AskedElsewhere, now);
                self.report(Report { view: ViewId(0), ..report }, frame, false);
            }
            self.pod(pod).asked_elsewhere = Some(now);
            return unanswered;
        }
        let report = Report {
            is_claimed: *tag == Tag::Claimed,
            is_asked_by_server: is_own,
            ..self.report_of(pod, ReportKind::Passed, now)
        };
        let query = Query::parse(&frame.payload).expect("the model's clients send no other");
        let mut reply =
            self.reply_from_entry(&query, frame.from, report).filter(|_| !report.is_claimed);
        if reply.is_none() && query.name().is_within(crate::testing::name(OWN_ZONE).view()) {
            let report = Report { kind: ReportKind::HandedOver, ..report };
            let is_taken = is_own || now < self.alive_until && self.report(report, frame, true);
            return if is_taken { Verdict::Drop } else { Verdict::Pass };
        } else if report.is_claimed {
            return Verdict::Pass;
        }
        reply = reply.or_else(|| self.reply_with_denial(&query, report));
        let Some((payload, report)) = reply else {
            if !is_own && now < self.alive_until && self.report(report, frame, false) {
                *tag = Tag::Claimed;
            }
            return unanswered;
        };
        *frame = Frame { signature: Some(SoleReply), ..Frame::new(frame.to, frame.from, payload) };
        if report.kind == ReportKind::Denied || report.is_stale || is_own {
            self.report(report, frame, false);
        }
        *tag = Tag::Signed(if is_own { RacingReply } else { SoleReply });
        Verdict::TurnAround
    }

    fn drops_arrival(&mut self, pod: PodSerial, frame: &Frame, tag: Tag, now: Time) -> bool {
        if frame.shape == Shape::IcmpError {
            return frame.signature == Some(Signature::Retry)
                && frame.from.port() >= FIRST_OWN_PORT;
        }
        let flow = Flow::new(pod, frame.to, frame.from, &frame.payload);
        let is_dropped = frame.is_reply()
            && self.gate(flow, now).is_some_and(|it| self.gates.remove(&it.ticket()).is_none());
        if tag == Tag::Signed(Signature::SoleReply) {
            return false;
        }
        if self.is_loaded && frame.is_reply() && self.servers.contains(&frame.from) {
            let is_from_network = tag != Tag::Signed(Signature::RacingReply);
            if is_from_network && Written::of(&frame.payload).unwrap().rcode.is_conclusive() {
                (self.answered, self.pod(pod).answered) = (now, now);
            }
            let report =
                Report { is_from_network, ..self.report_of(pod, ReportKind::Arrived, now) };
            if now >= self.alive_until || !self.report(report, frame, true) {
                self.pod(pod).missed_replies += 1;
            }
        }
        is_dropped
    }

    fn report_of(&mut self, pod: PodSerial, kind: ReportKind, time: Time) -> Report {
        Report {
            time,
            pod,
            interface: 0,
            generation: self.generation,
            missed_replies: self.pod(pod).missed_replies,
            slot: 0,
            kind,
            view: VIEW,
            is_claimed: false,
            is_from_network: false,
            is_stale: false,
            is_asked_by_server: false,
        }
    }

    /// A pod may fill its share of the ring with each kind of report.
    fn report(&mut self, report: Report, frame: &Frame, is_urgent: bool) -> bool {
        let held =
            self.ring.iter().filter(|(it, _)| (it.pod, it.kind) == (report.pod, report.kind));
        let has_room = 4 * held.count() < self.ring_size.saturating_sub(self.ring.len());
        if has_room {
            self.ring.push_back((report, frame.clone()));
            self.is_urgent |= is_urgent;
        }
        has_room
    }

    fn is_watching(&self, now: Time) -> bool {
        (self.watched_from..self.alive_until).contains(&now)
    }

    fn gives_expired(&self, pod: &PodState, now: Time) -> bool {
        let has_other_server = pod.asked_elsewhere.is_some_and(|it| now < it + ASKED_ELSEWHERE);
        pod.outage_since > self.answered && !has_other_server && now < self.alive_until
    }

    fn reply_from_entry(
        &self,
        query: &Query<'_>,
        client: SocketAddr,
        report: Report,
    ) -> Option<(Vec<u8>, Report)> {
        let (now, pod) = (report.time, &self.pods[&report.pod]);
        let entry =
            self.entries.get(&EntryKey::new(report.pod, client.ip(), VIEW, &normalize(query))?)?;
        let header = entry.header;
        if header.starts < pod.entries_since || ![0, self.generation].contains(&header.generation) {
            return None;
        }
        let is_stale = now.since(header.starts).as_millis() >= header.lasts_ms.into()
            || header.dependencies != 0 && !self.is_watching(now)
            || header.dependencies & ON_SERVICES != 0 && header.starts < self.services_since;
        if is_stale && !(header.may_be_stale && self.gives_expired(pod, now)) {
            return None;
        }
        let (mut reply, question) = (entry.reply().to_vec(), query.question_bytes());
        reply[..ID_SIZE].copy_from_slice(&query.packet[..ID_SIZE]);
        reply[HEADER_SIZE..][..question.len()].copy_from_slice(question);
        if let offset @ 1.. = usize::from(header.cookie_offset) {
            let cookie = &query.packet[cookie_in(query)?];
            reply[offset..][..cookie.len()].copy_from_slice(cookie);
        }
        let offsets = entry.data[reply.len().next_multiple_of(4)..].as_chunks().0;
        for &offset in offsets {
            let ttl = reply[u16::from_ne_bytes(offset).into()..].first_chunk_mut()?;
            let left =
                if is_stale { 0 } else { u32::from_be_bytes(*ttl) - seconds(header.starts, now) };
            *ttl = left.to_be_bytes();
        }
        Some((reply, Report { kind: ReportKind::Replayed, slot: header.slot, is_stale, ..report }))
    }

    fn reply_with_denial(&self, query: &Query<'_>, report: Report) -> Option<(Vec<u8>, Report)> {
        let (now, pod) = (report.time, &self.pods[&report.pod]);
        let is_plain =
            matches!(query.record_type, RecordType::A | RecordType::AAAA) && !query.dnssec_ok();
        let mut parents = query.name().ancestry().skip(1).filter(|_| !self.denials.is_empty());
        let denial = parents.find_map(|it| self.denials.get(&it.to_name()))?;
        if pod.answered <= pod.entries_since || !is_plain || denial.generation != self.generation {
            return None;
        }
        let is_stale = seconds(denial.starts, now) >= denial.ttl
            || denial.starts < self.services_since
            || !self.is_watching(now)
            || now >= pod.answered + ANSWERED_LATELY;
        if is_stale && !self.gives_expired(pod, now) {
            return None;
        }
        let mut soa = denial.soa[..denial.soa_size.into()].to_vec();
        let ttl = if is_stale { 0 } else { denial.ttl - seconds(denial.starts, now) };
        soa[denial.ttl_offset as usize..][..4].copy_from_slice(&ttl.to_be_bytes());
        let (head, opt) = query.packet.split_at(HEADER_SIZE + query.question_bytes().len());
        let mut reply = [head, &soa, opt].concat();
        let flags = u16::from_be_bytes(denial.flags) | (query.flags & (Flags::RD | Flags::CD)).0;
        reply[2..4].copy_from_slice(&flags.to_be_bytes());
        reply[9] = 1;
        Some((reply, Report { kind: ReportKind::Denied, is_stale, ..report }))
    }
}

/// Rounded up.
fn seconds(from: Time, to: Time) -> u32 {
    to.since(from).as_nanos().div_ceil(1_000_000_000) as u32
}
