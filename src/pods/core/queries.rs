//! The way of a query that leaves a pod: from the pod to its reply, by a retry or an expired entry if need be.

use rand::RngExt;

use super::event::{Action, Answered, Arrived, SendOn};
use super::gates::Purpose;
use super::origin::Origin;
use super::pending::Pending;
use super::retries::{MAX_RETRIES, Path, random_port};
use super::{Core, Phase};
use crate::pods::kernel::entry::lacks_question;
use crate::pods::kernel::layout::{Flow, ID_SIZE, PodSerial, Signature};
use crate::pods::kernel::{Change, Time};
use crate::wire::{
    Form, Lookup, Query, Question, Rcode, RecordType, ReplyError, StoredAnswer, Written,
    parse_reply,
};

impl Core {
    /// Whether `count`, from a report of this pod's, is the program's latest count of replies that we did not see. When
    /// it grows, any of the pod's queries may have had its reply, so all are forgotten.
    pub(super) fn has_seen_all_replies(&mut self, serial: PodSerial, count: u32) -> bool {
        let Some(pod) = self.pods.get_mut(&serial) else { return false };
        if count.wrapping_sub(pod.missed_replies).cast_signed() > 0 {
            pod.missed_replies = count;
            self.pending.remove_where(|it| it.origin.pod == serial);
        }
        count == pod.missed_replies
    }

    pub(super) fn note_query(&mut self, origin: Origin) {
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
            let is_retried =
                self.settings.retries && origin.view.is_intercepted && !origin.is_claimed;
            let pending = Pending {
                origin,
                query: query.packet.into(),
                is_in_cluster: query.name().is_within(self.settings.cluster_domain.view()),
                may_keep_reply,
                retries_left: if is_retried { MAX_RETRIES } else { 0 },
                may_get_expired: !origin.is_claimed,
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
                self.note_reply_to_us(&sent, original.filter(|_| is_current), reply, now, out);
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
    ) -> Option<()> {
        let answer = check(&self.pending.get_mut(&flow)?.query, reply);
        if answer == Err(ReplyError::Mismatch) {
            return None;
        }
        let mut pending = self.pending.remove(&flow)?;
        pending.may_keep_reply &= is_current;
        let origin = pending.origin;
        if reply.is_from_network {
            if let Some(Purpose::Query { is_answered_by_us: false, .. }) = self.gates.purpose(&flow)
            {
                self.gates.remove(&flow, out);
            }
            self.note_contact(&origin, reply, now, out);
            self.report_answer(pending, &origin, reply, answer.ok(), out);
        }
        Some(())
    }

    fn note_reply_to_us(
        &mut self,
        sent: &Origin,
        original: Option<Flow>,
        reply: &Arrived<'_>,
        now: Time,
        out: &mut Vec<Action>,
    ) -> Option<()> {
        self.note_contact(sent, reply, now, out);
        if rcode(reply) == Rcode::REFUSED && original.is_none() {
            self.access.settle(sent.owner(), false, now, out);
        }
        if rcode(reply).is_conclusive() {
            self.retries.note_answer(sent, now);
        }
        let original = original?;
        let pending = self.pending.get_mut(&original)?;
        // An error is not given, since the pod's own query may do better. Fragments never reach us whole.
        pending.retries_left = 0;
        let answer =
            check(&pending.query, reply).ok().filter(|it| it.view().rcode.is_conclusive())?;
        if !self.is_racing(&original, now) {
            return None;
        }
        self.gates.keep_after_reply(&original, true);
        let pending = self.pending.remove(&original)?;
        self.retries.note_rescue(sent.pod, now);
        let message = [&pending.query[..ID_SIZE], &reply.payload[ID_SIZE..]].concat();
        out.push(Action::Kernel(Change::Send(
            pending.origin.reply(Signature::RacingReply, message),
        )));
        self.report_answer(pending, sent, reply, Some(answer), out);
        Some(())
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
        sent: &Origin,
        reply: &Arrived<'_>,
        answer: Option<StoredAnswer>,
        out: &mut Vec<Action>,
    ) {
        let Some(written) = Written::of(reply.payload) else { return };
        out.push(Action::Answered(Box::new(Answered {
            origin,
            query,
            server: sent.server.address,
            time: reply.time,
            written: Written { size: reply.size, ..written },
            message: (may_keep_reply && answer.is_some()).then(|| reply.payload.into()),
            answer,
        })));
    }

    /// A query whose reply is still in the ring only looks overdue, so `seen_until` decides, and not the clock.
    pub(super) fn help_overdue_queries(
        &mut self,
        seen_until: Time,
        now: Time,
        out: &mut Vec<Action>,
    ) {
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

    /// For a query that left before its pod was given expired answers.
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
            let Path { port, server } =
                self.retries.path(pending, &self.cluster, &mut self.random, now);
            let sent = pending.origin.redirected(port, server, now);
            if self.gates.send_ours(sent, &pending.query, Some(flow), self.random.random(), out) {
                self.retries.note_sent(flow.pod, now);
                pending.retries_left -= 1;
            }
        }
        pending.last_sent = now;
    }

    /// Sends a query in a pod's name, only to see whether it is answered.
    pub(super) fn ask_as(
        &mut self,
        origin: Origin,
        query: &[u8],
        now: Time,
        out: &mut Vec<Action>,
    ) {
        // Once the heartbeat has ended, the reply would not be reported.
        if self.phase != Phase::Stopping {
            let sent = origin.redirected(random_port(&mut self.random), origin.server.address, now);
            self.gates.send_ours(sent, query, None, self.random.random(), out);
        }
    }

    pub(super) fn probe_as(&mut self, origin: Origin, now: Time, out: &mut Vec<Action>) {
        let question = Question::probe(self.settings.cluster_domain.clone(), RecordType::SOA, true);
        self.ask_as(origin, &question.encode(0, Form::BARE), now, out);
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
