//! Tracks each query that leaves a pod until it has a reply, which may come from a retry or an expired entry.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use rand::RngExt;
use rand::rngs::StdRng;

use super::access::{Access, AccessChecks};
use super::action::{Action, Answered};
use super::cluster::ClusterDns;
use super::event::{Arrived, SendOn, Tick};
use super::gates::{Gates, Purpose};
use super::origin::{Origin, Owner};
use super::outage::Outage;
use super::pending::{Pending, PendingQueries};
use super::retries::{MAX_RETRIES, Retries, random_port};
use crate::pods::kernel::entry::lacks_question;
use crate::pods::kernel::layout::{Flow, ID_SIZE, PodSerial, Signature};
use crate::pods::kernel::{Change, Time};
use crate::wire::{
    Form, Lookup, Name, Query, Question, Rcode, ReplyError, StoredAnswer, Written, parse_reply,
};

/// How many pods `Event::AskAsPods` probes from, since a network policy may block some.
const MAX_ASKERS: usize = 4;

pub struct CoreSettings {
    pub cluster_domain: Name,
    pub help: Help,
}

/// What the cache does for pods.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Help {
    /// It only counts what it could save.
    Nothing,
    Answers,
    AnswersAndRetries,
}

/// Figures for `status`, the metrics and the prober.
#[derive(Debug, Default, Clone, Copy)]
pub struct Counts {
    pub retries: u64,
    pub rescued: u64,
    pub last_rescue: Option<Time>,
    /// When a pod's query was last overdue, or got an error.
    pub last_failure: Option<Time>,
    pub is_outage: bool,
}

struct Pod {
    missed_replies: u32,
    /// The pod's latest query, which has the addresses needed to send a probe from the pod.
    last_query: Option<Origin>,
}

pub struct Queries {
    pub(super) settings: CoreSettings,
    pub(super) cluster: ClusterDns,
    pub(super) outage: Outage,
    pub(super) access: AccessChecks,
    /// Ports and IDs must not be guessable.
    random: StdRng,
    pods: IndexMap<PodSerial, Pod, RandomState>,
    pending: PendingQueries,
    gates: Gates,
    retries: Retries,
    last_failure: Option<Time>,
}

impl Queries {
    pub(super) fn new(settings: CoreSettings, random: StdRng) -> Self {
        let (cluster, outage, access, pods, pending, gates, retries, last_failure) =
            Default::default();
        Self {
            settings,
            cluster,
            outage,
            access,
            random,
            pods,
            pending,
            gates,
            retries,
            last_failure,
        }
    }

    pub fn help(&self) -> Help {
        self.settings.help
    }

    pub fn access(&self, owner: Owner, now: Time) -> Access {
        self.access.access(owner, now)
    }

    /// Whether the pod still waits for a query that was sent on with [`SendOn::Racing`].
    pub fn is_racing(&self, flow: &Flow, now: Time) -> bool {
        self.gates.guards(flow, now, now)
    }

    /// Whether any pod has sent a query, without which `Event::AskAsPods` has no address to probe from.
    pub fn has_seen_query(&self) -> bool {
        self.pods.values().any(|pod| pod.last_query.is_some())
    }

    /// Whether something may soon be overdue, so that ticks should come often.
    pub fn is_waiting(&self) -> bool {
        !self.pending.is_empty() || self.access.is_checking()
    }

    pub fn counts(&self) -> Counts {
        let Retries { sent, rescued, last_rescue, .. } = self.retries;
        let (last_failure, is_outage) = (self.last_failure, self.outage.is_on());
        Counts { retries: sent, rescued, last_rescue, last_failure, is_outage }
    }

    pub(super) fn add_pod(&mut self, pod: PodSerial, missed_replies: u32) {
        self.pods.insert(pod, Pod { missed_replies, last_query: None });
    }

    pub(super) fn remove_pod(&mut self, pod: PodSerial, out: &mut Vec<Action>) {
        self.pods.swap_remove(&pod);
        self.pending.remove_where(|it| it.origin.pod == pod);
        self.retries.remove_pod(pod);
        self.outage.remove_pod(pod);
        self.access.remove_pod(pod, out);
    }

    pub(super) fn change_cluster(&mut self, cluster: ClusterDns, now: Time, out: &mut Vec<Action>) {
        if cluster.addresses != self.cluster.addresses {
            self.outage.start_over(now, out);
            self.outage.doubt_probe(now);
        }
        self.retries.forget_paths();
        self.cluster = cluster;
    }

    /// Whether `count`, from a report of this pod's, is the program's latest count of replies that went unreported.
    /// When it grows, any of the pod's queries may have had its reply, so all are forgotten.
    pub(super) fn has_seen_all_replies(&mut self, serial: PodSerial, count: u32) -> bool {
        let Some(pod) = self.pods.get_mut(&serial) else { return false };
        if count.wrapping_sub(pod.missed_replies).cast_signed() > 0 {
            pod.missed_replies = count;
            self.pending.remove_where(|it| it.origin.pod == serial);
        }
        count == pod.missed_replies
    }

    fn note_query(&mut self, origin: Origin) {
        self.pods.entry(origin.pod).and_modify(|pod| pod.last_query = Some(origin));
    }

    pub(super) fn expect_reply(
        &mut self,
        origin: Origin,
        query: &Query<'_>,
        may_keep_reply: bool,
        sent: Time,
    ) {
        self.note_query(origin);
        if self.has_seen_all_replies(origin.pod, origin.missed_replies)
            && Lookup::of(query).is_ordinary()
        {
            let is_retried = self.help() == Help::AnswersAndRetries
                && origin.view.is_intercepted
                && !origin.is_claimed;
            let pending = Pending {
                origin,
                query: query.packet.into(),
                is_in_cluster: query.name().is_within(self.settings.cluster_domain.view()),
                may_keep_reply,
                is_resent: false,
                retries_left: if is_retried { MAX_RETRIES } else { 0 },
                known_path_retry: None,
                may_get_expired: self.help() != Help::Nothing && !origin.is_claimed,
                last_sent: sent,
            };
            self.pending.add(origin.flow(query.packet), pending);
        }
    }

    pub(super) fn send_on(
        &mut self,
        origin: Origin,
        packet: &[u8],
        reason: SendOn,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        if reason == SendOn::Racing {
            self.gates.guard_query(origin.flow(packet), origin.time, now, out);
        }
        // No reply can have come before now.
        let missed_replies = self.pods.get(&origin.pod).map_or(0, |pod| pod.missed_replies);
        if let Some(query) = Query::parse(packet) {
            self.expect_reply(
                Origin { missed_replies, ..origin },
                &query,
                reason == SendOn::NotOurs,
                now,
            );
        }
        out.push(Action::Kernel(Change::Send(origin.query(None, packet.into()))));
    }

    pub(super) fn send_own_reply(
        &mut self,
        origin: Origin,
        reply: Vec<u8>,
        was_sent_on: bool,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        self.note_query(origin);
        if was_sent_on {
            let flow = origin.flow(&reply);
            if !self.is_racing(&flow, now) {
                return;
            }
            self.gates.keep_after_reply(&flow, false);
            self.pending.remove(&flow);
        }
        // A racing reply is also reported to the server that has claimed the query.
        let races = was_sent_on || origin.is_claimed;
        let signature = if races { Signature::RacingReply } else { Signature::SoleReply };
        out.push(Action::Kernel(Change::Send(origin.reply(signature, reply))));
    }

    pub(super) fn note_arrival(&mut self, reply: &Arrived<'_>, now: Time, out: &mut Vec<Action>) {
        if !self.pods.contains_key(&reply.flow.pod) {
            return;
        }
        let is_current = self.has_seen_all_replies(reply.flow.pod, reply.missed_replies);
        let is_bare = |flow: &&Flow| flow.without_question() == reply.flow.without_question();
        let flow = match lacks_question(reply.payload) {
            true => *self.pending.iter().map(|it| it.0).find(is_bare).unwrap_or(&reply.flow),
            false => reply.flow,
        };
        if self.pending.get_mut(&flow).is_some() {
            self.note_reply_to_pod(flow, reply, is_current, now, out);
            return;
        }
        match self.gates.purpose(&flow).filter(|_| reply.is_from_network) {
            Some(&mut Purpose::Ours { sent, original }) => {
                self.gates.note_answered(&flow, now);
                let original = original.filter(|_| is_current);
                self.note_contact(&sent, reply, now, out);
                if rcode(reply).is_conclusive() {
                    self.retries.note_answer(&sent, now);
                }
                match original {
                    Some(original) => self.rescue(original, &sent, reply, now, out),
                    None if rcode(reply) == Rcode::REFUSED => {
                        self.access.settle(sent.owner(), false, now, out)
                    }
                    None => {}
                }
            }
            Some(Purpose::Query { is_rescued, .. }) if *is_rescued => {
                *is_rescued = false;
                self.retries.note_needless(flow.pod, now);
            }
            _ => {}
        }
    }

    fn note_reply_to_pod(
        &mut self,
        flow: Flow,
        reply: &Arrived<'_>,
        is_current: bool,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        let Some(pending) = self.pending.get_mut(&flow) else { return };
        let answer = check(&pending.query, reply);
        if answer == Err(ReplyError::Mismatch) {
            return;
        }
        let mut pending = self.pending.remove(&flow).expect("it was found above");
        pending.may_keep_reply &= is_current;
        let origin = pending.origin;
        if reply.is_from_network {
            if let Some(Purpose::Query { is_answered_by_us: false, .. }) = self.gates.purpose(&flow)
            {
                self.gates.remove(&flow, out);
            }
            if pending.shows_slowness(reply.time) {
                self.retries.pause(&pending, now);
            }
            self.note_contact(&origin, reply, now, out);
            self.report_answer(pending, None, reply, answer.ok(), out);
        }
    }

    /// Gives a retry's answer to the pod, as the reply to its `original` query.
    fn rescue(
        &mut self,
        original: Flow,
        sent: &Origin,
        reply: &Arrived<'_>,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        let Some(pending) = self.pending.get_mut(&original) else { return };
        // An error is not relayed, since the pod's own query may do better. Nor is a fragmented reply, of which the
        // server sees only the start.
        pending.retries_left = 0;
        let Ok(answer) = check(&pending.query, reply) else { return };
        if !answer.view().rcode.is_conclusive() || !self.is_racing(&original, now) {
            return;
        }
        self.gates.keep_after_reply(&original, true);
        let pending = self.pending.remove(&original).expect("it was found above");
        self.retries.note_rescue(&pending, sent, now);
        let message = [&pending.query[..ID_SIZE], &reply.payload[ID_SIZE..]].concat();
        out.push(Action::Kernel(Change::Send(
            pending.origin.reply(Signature::RacingReply, message),
        )));
        self.report_answer(pending, Some(sent), reply, Some(answer), out);
    }

    /// The cluster's DNS has replied to the query that left as `sent`.
    fn note_contact(
        &mut self,
        sent: &Origin,
        reply: &Arrived<'_>,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        if !sent.view.is_intercepted {
            return;
        }
        let is_conclusive = rcode(reply).is_conclusive();
        self.outage.note_reply(sent, is_conclusive, reply.time, out);
        if !is_conclusive {
            self.last_failure = Some(now);
        }
        // A refusal may be meant for one name alone.
        if rcode(reply) != Rcode::REFUSED {
            self.access.settle(sent.owner(), true, now, out);
        }
    }

    fn report_answer(
        &self,
        Pending { origin, query, may_keep_reply, .. }: Pending,
        retry: Option<&Origin>,
        reply: &Arrived<'_>,
        answer: Option<StoredAnswer>,
        out: &mut Vec<Action>,
    ) {
        let Some(written) = Written::of(reply.payload) else { return };
        out.push(Action::Answered(Box::new(Answered {
            origin,
            query,
            server: retry.unwrap_or(&origin).server.address,
            is_rescued: retry.is_some(),
            time: reply.time,
            written: Written { size: reply.size, ..written },
            message: (may_keep_reply && answer.is_some()).then(|| reply.payload.into()),
            answer,
        })));
    }

    pub(super) fn tick(&mut self, tick: Tick, now: Time, out: &mut Vec<Action>) {
        self.outage.start_over(tick.answered, out);
        self.run_access_checks(now, out);
        self.help_overdue_queries(tick.seen_until, now, out);
        self.outage.tick(&self.cluster, now, out);
        self.gates.remove_ended(now, out);
    }

    /// A query whose reply is still in the ring only looks overdue, so `seen_until` decides, and not the clock.
    fn help_overdue_queries(&mut self, seen_until: Time, now: Time, out: &mut Vec<Action>) {
        for Pending { origin, query, .. } in
            self.pending.remove_where(|it| it.is_abandoned(seen_until))
        {
            out.push(Action::Unanswered { origin, query });
        }
        let overdue = self
            .pending
            .iter()
            .filter(|(_, it)| it.origin.view.is_intercepted && it.is_overdue(seen_until));
        let mut needy = Vec::new();
        for (&flow, pending) in overdue {
            self.last_failure = Some(now);
            self.outage.note_overdue(&pending.origin);
            if self.outage.is_on() || pending.needs_retry(seen_until) {
                needy.push(flow);
            }
        }
        for flow in needy {
            self.ask_for_expired(flow, seen_until, now, out);
            self.retry(flow, seen_until, now, out);
        }
    }

    /// Asks the program for an expired answer to a query that left before its pod was allowed such answers.
    fn ask_for_expired(&mut self, flow: Flow, seen_until: Time, now: Time, out: &mut Vec<Action>) {
        let is_due = |it: &&mut Pending| it.may_get_expired && self.outage.gives_expired(flow.pod);
        let Some(pending) = self.pending.get_mut(&flow).filter(is_due) else { return };
        // A reply that came before the gate was there is in the ring by the next tick.
        if !self.gates.guards(&flow, seen_until, now) {
            pending.may_get_expired = self.gates.guard_query(flow, pending.origin.time, now, out);
            return;
        }
        pending.may_get_expired = false;
        self.gates.keep_after_reply(&flow, false);
        let query = pending.origin.query(Some(Signature::AskExpired), pending.query.to_vec());
        out.push(Action::Kernel(Change::Send(query)));
    }

    fn retry(&mut self, flow: Flow, seen_until: Time, now: Time, out: &mut Vec<Action>) {
        let Some(pending) = self.pending.get_mut(&flow).filter(|it| it.needs_retry(seen_until))
        else {
            return;
        };
        if self.retries.allows(pending, now)
            && self.gates.guard_query(flow, pending.origin.time, now, out)
        {
            let path = self.retries.path(pending, &self.cluster, &mut self.random, now);
            let sent = pending.origin.redirected(path.port, path.server, now);
            if self.gates.send_ours(sent, &pending.query, Some(flow), self.random.random(), out) {
                self.retries.note_sent(pending, path, now);
            }
        }
        pending.last_sent = now;
    }

    /// The program has answered this query from an expired entry. A few are sent all the same, to see the outage end.
    pub(super) fn note_expired_answer(
        &mut self,
        origin: Origin,
        query: &[u8],
        now: Time,
        out: &mut Vec<Action>,
    ) {
        if self.help() == Help::AnswersAndRetries && self.outage.takes_sample(now) {
            self.ask_as(origin, query, now, out);
        }
    }

    pub(super) fn check_access(&mut self, origin: Origin, now: Time, out: &mut Vec<Action>) {
        if self.pods.contains_key(&origin.pod) {
            self.note_query(origin);
            self.access.check_if_due(origin, now);
            self.run_access_checks(now, out);
        }
    }

    fn run_access_checks(&mut self, now: Time, out: &mut Vec<Action>) {
        for origin in self.access.tick(self.outage.last_served(), now, out) {
            self.probe_as(origin, now, out);
        }
    }

    pub(super) fn ask_as_latest_pods(&mut self, now: Time, out: &mut Vec<Action>) {
        let mut askers = Vec::from_iter(self.pods.values().filter_map(|pod| pod.last_query));
        askers.sort_by_key(|it| (self.access(it.owner(), now) == Access::Allowed, it.time));
        for mut origin in askers.into_iter().rev().take(MAX_ASKERS) {
            // The pod may have asked the server's address, whose fallback is the Service's address.
            let asked = origin.server.address;
            let service =
                self.cluster.address_like(asked).filter(|_| !self.cluster.is_replica(asked));
            origin.server.address = service.unwrap_or(asked);
            origin.view.is_intercepted = true;
            self.probe_as(origin, now, out);
        }
    }

    fn probe_as(&mut self, origin: Origin, now: Time, out: &mut Vec<Action>) {
        let question = Question::soa_probe(self.settings.cluster_domain.clone());
        self.ask_as(origin, &question.encode(0, Form::BARE), now, out);
    }

    /// Sends a query in a pod's name, only to see whether it is answered.
    fn ask_as(&mut self, origin: Origin, query: &[u8], now: Time, out: &mut Vec<Action>) {
        let sent = origin.redirected(random_port(&mut self.random), origin.server.address, now);
        self.gates.send_ours(sent, query, None, self.random.random(), out);
    }
}

fn rcode(reply: &Arrived<'_>) -> Rcode {
    Written::of(reply.payload).map_or(Rcode::FORMERR, |it| it.rcode)
}

/// Only a whole reply can be an answer.
fn check(query: &[u8], reply: &Arrived<'_>) -> Result<StoredAnswer, ReplyError> {
    let query = Query::parse(query).expect("it parsed before");
    let answer =
        parse_reply(reply.payload, &Question::of(&Lookup::of(&query)), query.edns.is_some())?;
    if reply.payload.len() == reply.size { Ok(answer) } else { Err(ReplyError::Malformed) }
}
