//! Failover: whom one query asks, whose reply counts, and when it gives up.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::health::Sent;
use super::pending::{AttemptResult, Request};
use super::{
    Delivery, Failure, Fault, Forwarder, GIVE_UP_AFTER, HEAVY_LOAD, HEDGE_AFTER, HealthState,
    Response, Selection, Upstream,
};
use crate::metrics::GLOBAL;
use crate::timers;
use crate::wire::{Flags, Form, Protocol, Question, StoredAnswer};

/// The silences after which an upstream is asked again, in case a packet was lost. The first ends within
/// CoreDNS's two seconds, and the last after its last try.
const RESEND_AFTER: [Duration; 3] =
    [Duration::from_millis(1200), Duration::from_millis(1500), Duration::from_millis(1500)];
/// After a refused or closed connection. The pause grows with the query's age, up to [`HEDGE_AFTER`].
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const MAX_UNUSABLE_REPLIES: u8 = 3;
/// Thousands of queries may each hold a reply that does not count yet. A larger one is asked for again.
const MAX_HELD_SIZE: usize = 2048;
/// The time that is left for that.
const LAST_TRY: Duration = Duration::from_secs(1);

/// One upstream's part in a query.
struct Candidate<'a> {
    upstream: &'a Arc<Upstream>,
    first_tried: Option<Instant>,
    next_try: Option<Instant>,
    silences: usize,
    unusable_replies: u8,
    /// An attempt has ended without a reply that could count.
    has_failed: bool,
    /// It may have to wait for an earlier upstream.
    reply: Option<(StoredAnswer, Sent)>,
}

struct Attempt<F> {
    candidate: usize,
    sent: Sent,
    outcome: Pin<Box<F>>,
    /// Held by one that began beside another.
    spare: Option<OwnedSemaphorePermit>,
}

struct Failover<'a, F> {
    forwarder: &'a Forwarder,
    request: Request<'a>,
    start: Instant,
    deadline: Instant,
    /// In the order in which they are asked.
    candidates: Vec<Candidate<'a>>,
    running: Vec<Attempt<F>>,
    attempts_left: usize,
    /// If every upstream had long been gone at the start.
    fail_fast_at: Option<Instant>,
    /// The result if nothing better comes. A reply that was passed over is still better than none.
    fallback: Result<Response, Failure>,
}

impl Forwarder {
    pub(super) fn time_for_query(&self) -> Duration {
        GIVE_UP_AFTER.max(self.plan.settings.read_timeout)
    }

    /// `waited` is the time that the query has spent on another's flight.
    pub(super) async fn ask(
        &self,
        question: &Arc<Question>,
        delivery: Delivery,
        waited: Duration,
    ) -> Result<Response, Failure> {
        let upstreams = self.set.ready().await;
        let mut now = Instant::now();
        let mut failover =
            Failover::new(self, &upstreams, Request { question, delivery }, now, waited)?;
        timers::keep_ticking();
        let result = loop {
            failover.start_due_attempts(now, Upstream::attempt);
            let ended = timeout_at(failover.next_event(now), failover.first_to_end()).await;
            now = Instant::now();
            match ended {
                Ok((attempt, outcome)) => failover.record(&attempt, outcome, now),
                Err(_) => failover.note_slow_attempts(now),
            }
            if let Some(result) = failover.result(now) {
                break result;
            }
        };
        for Attempt { outcome, spare, .. } in failover.running {
            drop(spare);
            self.run_unawaited(outcome);
        }
        result
    }

    /// Room for an attempt beside one that is running. Without it a query makes one at a time, as in
    /// CoreDNS. Three quarters are kept for quiet clients.
    fn spare_attempt(&self, delivery: Delivery) -> Option<OwnedSemaphorePermit> {
        let is_scarce = self.spare_attempts.available_permits() <= self.plan.side_limit() / 4 * 3;
        if is_scarce && delivery.client_load >= HEAVY_LOAD {
            return None;
        }
        self.spare_attempts.clone().try_acquire_owned().ok()
    }

    /// Runs an attempt that no client waits for, since a late reply still shows that the upstream lives.
    fn run_unawaited(&self, attempt: impl Future<Output = AttemptResult> + Send + 'static) {
        if let Ok(permit) = self.spare_attempts.clone().try_acquire_owned() {
            tokio::spawn(async move { drop((attempt.await, permit)) });
        }
    }

    /// Lets a client's query check each upstream that is down, for one that ignores the health check.
    fn send_trials(&self, all: &[&Arc<Upstream>], Request { question, delivery }: Request<'_>) {
        let now = Instant::now();
        for upstream in all.iter().filter(|upstream| upstream.claim_trial(now)) {
            let sent = upstream.health.sent(now);
            self.run_unawaited(Arc::clone(upstream).attempt(question.clone(), delivery, sent));
        }
    }
}

impl<'a, F: Future<Output = AttemptResult>> Failover<'a, F> {
    fn new(
        forwarder: &'a Forwarder,
        upstreams: &'a [Arc<Upstream>],
        request: Request<'a>,
        start: Instant,
        waited: Duration,
    ) -> Result<Self, Failure> {
        let settings = &forwarder.plan.settings;
        let order = forwarder.set.order(upstreams, request);
        if order.is_empty() {
            return Err(if upstreams.is_empty() { Failure::NoUpstream } else { Failure::Loop });
        }
        let are_all_down = order.iter().all(|upstream| upstream.state() >= HealthState::Down);
        let mut fail_fast_at = None;
        if are_all_down {
            GLOBAL.all_upstreams_down.inc();
            if settings.fail_fast {
                forwarder.send_trials(&order, request);
                return Err(Failure::AllDown);
            }
            let longest = |so_far: Instant, upstream: &&Arc<Upstream>| {
                Some(so_far.max(start + upstream.short_wait(request)?))
            };
            fail_fast_at = order.iter().try_fold(start, longest);
        } else if order.len() > 1 {
            forwarder.send_trials(&order[1..], request);
        }
        let candidates = order.into_iter().enumerate().map(|(index, upstream)| Candidate {
            upstream,
            first_tried: None,
            next_try: (index == 0 || are_all_down).then_some(start),
            silences: 0,
            unusable_replies: 0,
            has_failed: false,
            reply: None,
        });
        Ok(Self {
            forwarder,
            request,
            start,
            deadline: start + forwarder.time_for_query().saturating_sub(waited),
            candidates: candidates.collect(),
            running: Vec::new(),
            attempts_left: settings.max_attempts.unwrap_or(usize::MAX),
            fail_fast_at,
            fallback: Err(Failure::NoUpstream),
        })
    }

    fn start_due_attempts(
        &mut self,
        now: Instant,
        attempt: impl Fn(Arc<Upstream>, Arc<Question>, Delivery, Sent) -> F,
    ) {
        while let Some(index) = self.first_due(now) {
            let spare = match self.running.is_empty() {
                true => None,
                false if !self.may_ask_beside(index) => break,
                false => match self.forwarder.spare_attempt(self.request.delivery) {
                    None => break,
                    spare => spare,
                },
            };
            self.attempts_left -= 1;
            let candidate = &mut self.candidates[index];
            let delivery = candidate.delivery(self.request);
            let sent = candidate.upstream.health.sent(now);
            let outcome =
                attempt(candidate.upstream.clone(), self.request.question.clone(), delivery, sent);
            self.running.push(Attempt {
                candidate: index,
                sent,
                outcome: Box::pin(outcome),
                spare,
            });
            candidate.next_try = RESEND_AFTER.get(candidate.silences).map(|silence| now + *silence);
            candidate.silences += 1;
            if candidate.first_tried.is_none() {
                candidate.first_tried = Some(now);
                self.ask_next_by(now + HEDGE_AFTER);
            }
        }
        if self.attempts_left == 0 {
            self.candidates.iter_mut().for_each(|candidate| candidate.next_try = None);
        }
    }

    /// Each attempt over a stream costs a connection, and perhaps a handshake. A busy client gets a second
    /// one only to pass from upstreams that have gone silent to one that has not.
    fn may_ask_beside(&self, index: usize) -> bool {
        let candidate = &self.candidates[index];
        let is_healthy = |it: &Candidate<'_>| it.upstream.state() == HealthState::Healthy;
        self.request.delivery.client_load < HEAVY_LOAD
            || !candidate.upstream.uses_stream(candidate.delivery(self.request))
            || is_healthy(candidate)
                && !self.running.iter().any(|it| is_healthy(&self.candidates[it.candidate]))
    }

    /// Of the upstreams whose turn has come, the one that has been tried least.
    fn first_due(&self, now: Instant) -> Option<usize> {
        let is_due = |index: &usize| self.candidates[*index].next_try.is_some_and(|at| at <= now);
        let due = (0..self.candidates.len()).filter(is_due);
        due.min_by_key(|index| self.candidates[*index].silences).filter(|_| self.attempts_left > 0)
    }

    /// Schedules the first upstream that has not been asked, unless a reply is in hand already.
    fn ask_next_by(&mut self, time: Instant) {
        if self.attempts_left > 0
            && self.candidates.iter().all(|candidate| candidate.reply.is_none())
            && let Some(next) = self.candidates.iter_mut().find(|it| it.first_tried.is_none())
        {
            next.next_try = Some(next.next_try.map_or(time, |due| due.min(time)));
        }
    }

    /// Never far off, since an upstream's health can change at any time.
    fn next_event(&self, now: Instant) -> Instant {
        let tries = self.candidates.iter().filter_map(|candidate| candidate.next_try);
        // One that is overdue waits for a running attempt to end.
        let tries = tries.filter(|at| *at > now);
        let ends = [self.fail_fast_at.filter(|at| *at > now), Some(self.deadline)];
        tries.chain(ends.into_iter().flatten()).fold(now + HEDGE_AFTER, Instant::min)
    }

    /// Nearly always there is one, for which `FuturesUnordered` would cost two large allocations.
    fn first_to_end(&mut self) -> impl Future<Output = (Attempt<F>, AttemptResult)> {
        let running = &mut self.running;
        poll_fn(move |context| {
            for index in 0..running.len() {
                if let Poll::Ready(outcome) = running[index].outcome.as_mut().poll(context) {
                    return Poll::Ready((running.swap_remove(index), outcome));
                }
            }
            Poll::Pending
        })
    }

    fn note_slow_attempts(&self, now: Instant) {
        for attempt in self.running.iter().filter(|it| now - it.sent.at >= HEDGE_AFTER) {
            self.candidates[attempt.candidate].upstream.mark_suspect(attempt.sent);
            // A query that loops joins its own flight, and so is slow.
            self.forwarder.check_for_loops();
        }
    }

    fn record(&mut self, attempt: &Attempt<F>, outcome: AttemptResult, now: Instant) {
        let candidate = &mut self.candidates[attempt.candidate];
        let upstream = candidate.upstream;
        let retry_at = now + ((now - self.start) / 4).clamp(SHORTEST_PAUSE, HEDGE_AFTER);
        match outcome {
            Ok(answer) => {
                let view = answer.view();
                candidate.next_try = None;
                if !view.flags.has(Flags::TC) {
                    if !self.forwarder.plan.settings.failover.contains(&view.rcode) {
                        return self.hold(attempt, answer, now);
                    }
                // If TCP was silent, the resend has been tried already.
                } else if now - attempt.sent.at < RESEND_AFTER[0] {
                    candidate.retry_unusable_reply(retry_at);
                }
                if !self.fallback.as_ref().is_ok_and(|it| !it.answer.view().is_failure()) {
                    self.fallback = Ok(Response { answer, from: Some(upstream.clone()) });
                }
            }
            Err(fault) => {
                match fault {
                    // Our additions were to blame, so the resend without them is its first fair try.
                    Fault::Timeout
                        if candidate.first_tried == Some(attempt.sent.at)
                            && !upstream.additions.are_wanted(now)
                            && self.running.iter().any(|it| it.candidate == attempt.candidate) =>
                    {
                        return;
                    }
                    Fault::Timeout => {}
                    Fault::Reply(_) => candidate.retry_unusable_reply(retry_at),
                    // It may be restarting. That was no silence, so it uses up no resend.
                    Fault::Io(_) | Fault::Closed | Fault::Busy => {
                        candidate.silences = candidate.silences.saturating_sub(1);
                        candidate.next_try =
                            (!upstream.is_down_for(self.request)).then_some(retry_at);
                    }
                }
                if self.fallback.is_err() {
                    self.fallback = Err(Failure::Upstream(upstream.clone(), fault));
                }
            }
        }
        candidate.has_failed = true;
        if self.attempts_left == 0 {
            candidate.next_try = None;
        }
        self.ask_next_by(now);
    }

    /// Keeps a usable reply until it counts. No further upstream is asked.
    fn hold(&mut self, attempt: &Attempt<F>, answer: StoredAnswer, now: Instant) {
        let unasked = self.candidates.iter_mut().filter(|it| it.first_tried.is_none());
        unasked.for_each(|candidate| candidate.next_try = None);
        let (index, size) = (attempt.candidate, answer.heap_size());
        if self.candidates[index].reply.is_none() || !answer.view().is_failure() {
            self.candidates[index].reply = Some((answer, attempt.sent));
        }
        if size > MAX_HELD_SIZE && self.attempts_left > 0 && !self.reply_counts(index) {
            let first_fails = self.start + self.forwarder.plan.settings.read_timeout;
            let again = first_fails.min(self.deadline - LAST_TRY);
            if now < again {
                let candidate = &mut self.candidates[index];
                (candidate.reply, candidate.next_try) = (None, Some(again));
            }
        }
    }

    /// `None` while it is worth waiting.
    fn result(&mut self, now: Instant) -> Option<Result<Response, Failure>> {
        let counts = |index: &usize| self.reply_counts(*index);
        let chosen = match (0..self.candidates.len()).find(counts) {
            None if self.is_worth_waiting(now) => return None,
            None => self.candidates.iter().position(|candidate| candidate.reply.is_some()),
            chosen => chosen,
        };
        let reply = chosen.and_then(|index| {
            let Candidate { reply, upstream, .. } = &mut self.candidates[index];
            Some(Response { answer: reply.take()?.0, from: Some(upstream.clone()) })
        });
        let is_early = now < self.deadline && self.fail_fast_at.is_some_and(|at| now >= at);
        Some(match (reply, &self.fallback) {
            (Some(reply), _) => Ok(reply),
            (None, Err(Failure::NoUpstream | Failure::Upstream(_, Fault::Timeout))) if is_early => {
                Err(Failure::Silent(self.candidates[0].upstream.clone()))
            }
            (None, Err(Failure::NoUpstream)) => {
                Err(Failure::Upstream(self.candidates[0].upstream.clone(), Fault::Timeout))
            }
            (None, fallback) => fallback.clone(),
        })
    }

    fn reply_counts(&self, index: usize) -> bool {
        let Some((answer, sent)) = &self.candidates[index].reply else { return false };
        let is_down = |candidate: &Candidate<'_>| candidate.upstream.is_down_for(self.request);
        // Asking early or again must not cost the answer that patience would have got.
        let may_still_answer =
            |it: &Attempt<F>| it.sent.at < sent.at && !is_down(&self.candidates[it.candidate]);
        if answer.view().is_failure() && self.running.iter().any(may_still_answer) {
            return false;
        }
        self.forwarder.plan.settings.selection != Selection::Sequential
            || self.candidates[..index].iter().all(|it| it.has_failed || is_down(it))
    }

    fn is_worth_waiting(&self, now: Instant) -> bool {
        let all = |test: &dyn Fn(&Candidate<'_>) -> bool| self.candidates.iter().all(test);
        let is_down = |it: &Candidate<'_>| it.upstream.is_down_for(self.request);
        let is_over = now >= self.deadline
            || self.running.is_empty() && all(&|it| it.next_try.is_none())
            || self.fallback.is_ok()
                && all(&|it| it.has_failed && it.next_try.is_none() || is_down(it))
            || self.fail_fast_at.is_some_and(|at| now >= at) && all(&is_down)
            || all(&|it| it.upstream.state() == HealthState::Looping);
        !is_over
    }
}

impl Candidate<'_> {
    /// Later tries differ, since the trouble may be due to the transport or to the client's own EDNS.
    fn delivery(&self, Request { question, delivery }: Request<'_>) -> Delivery {
        let delivery = Delivery { is_retry: self.first_tried.is_some(), ..delivery };
        let bare = if question.needs_edns() { delivery.form } else { Form::BARE };
        // A timeout is held for every client, so TCP must have had its chance.
        let tries_tcp = delivery.protocol == Protocol::Udp
            && delivery.client_load < HEAVY_LOAD
            && !self.upstream.uses_stream(delivery);
        match (self.silences, self.unusable_replies) {
            (1, _) => Delivery { protocol: Protocol::Udp, ..delivery },
            (2, _) if tries_tcp => Delivery { protocol: Protocol::Tcp, form: bare, ..delivery },
            (3, _) if tries_tcp => Delivery { form: bare, ..delivery },
            (2, _) | (_, 2) => Delivery { form: bare, ..delivery },
            _ => delivery,
        }
    }

    fn retry_unusable_reply(&mut self, time: Instant) {
        self.silences = self.silences.saturating_sub(1);
        self.unusable_replies += 1;
        self.next_try = (self.unusable_replies < MAX_UNUSABLE_REPLIES).then_some(time);
    }
}
