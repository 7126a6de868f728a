//! One query, from its first attempt to its result.

use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::edns::EdnsSupport;
use super::table::{Next, Round};
use super::{Attempt, Client, HasStanding, Kind, Level, SLOW, Way};
use crate::upstream::{AttemptError, AttemptResult, Plan, Selection, Transport};
use crate::wire::{Answer, Flags, Form, Protocol, StoredAnswer};

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// Thousands of queries may each hold a reply that does not count yet. A larger one is asked for again.
const MAX_HELD_SIZE: usize = 2048;
/// The time reserved before the deadline for asking for such a reply again.
const LAST_TRY: Duration = Duration::from_secs(1);

pub enum Decision {
    /// Wait for an attempt to end, but no later than this time.
    Wait(Instant),
    /// The query is over. Holds the index of the upstream that gave the result.
    Finish(usize, AttemptResult),
}

/// The state machine of one query. It allocates nothing in the usual case of one or two upstreams and one attempt.
pub struct QueryState<'a, U> {
    plan: &'a Plan,
    client: Client,
    upstreams: &'a [&'a U],
    turns: SmallVec<[Turn; 2]>,
    now: Instant,
    started: Instant,
    running: SmallVec<[Attempt; 1]>,
    /// For the driver to take and send.
    pub outbox: SmallVec<[Attempt; 1]>,
    /// Whether the attempt that just ended was followed up at once, as over TCP or without EDNS.
    pub has_followed_up: bool,
    attempts_left: usize,
    /// The result if nothing better comes.
    fallback: (usize, AttemptResult),
}

/// One upstream's part in the query.
#[derive(Default)]
struct Turn {
    round: Round,
    /// When the next resend is due or, between rounds, when the next round is.
    due: Option<Instant>,
    /// When the query was sent to this upstream with the additions. Only one round has them.
    had_additions: Option<Instant>,
    has_failed: bool,
    /// A usable reply, and when its attempt was sent. It may have to wait for an earlier upstream.
    reply: Option<(StoredAnswer, Instant)>,
}

impl<'a, U: HasStanding> QueryState<'a, U> {
    /// `upstreams` must not be empty. On return, the outbox holds any trials for upstreams that are down.
    pub fn new(plan: &'a Plan, client: Client, upstreams: &'a [&'a U], now: Instant) -> Self {
        let turn = |it: &&U| Turn {
            round: Round { is_tcp_only: it.is_tcp_only(), ..Round::default() },
            ..Turn::default()
        };
        let mut query = Self {
            turns: upstreams.iter().map(turn).collect(),
            attempts_left: plan.settings.max_attempts.unwrap_or(usize::MAX),
            fallback: (0, Err(AttemptError::Timeout)),
            running: SmallVec::new(),
            outbox: SmallVec::new(),
            has_followed_up: false,
            started: now,
            plan,
            client,
            upstreams,
            now,
        };
        query.ask_next_by(now);
        let interval = plan.settings.health_check.interval;
        for (index, upstream) in
            upstreams.iter().enumerate().skip((!plan.settings.fail_fast).into())
        {
            if upstream.standing(|it| it.health.claim_trial(interval, now)) {
                query.send(index, query.first_way(index, Level::AsSent), Kind::Trial);
            }
        }
        query
    }

    /// To be called at the start, when an attempt has ended, and at the time of the last [`Decision::Wait`].
    pub fn on(&mut self, ended: Option<&(Attempt, AttemptResult)>, now: Instant) -> Decision {
        (self.now, self.has_followed_up) = (now, false);
        ended.inspect(|(attempt, result)| self.note(*attempt, result.clone()));
        for slow in self
            .running
            .iter()
            .filter(|it| now - it.sent >= SLOW && self.plan.settings.max_fails > 0)
        {
            self.upstreams[slow.upstream]
                .standing(|it| it.health.note_silence(&self.client, slow.sent, None));
        }
        let decision = self.result().or_else(|| {
            self.send_what_is_due();
            self.result()
        });
        // An overdue attempt sets no timer: it waits for the budget, or for the free attempt to end.
        let due = self.turns.iter().filter_map(|turn| turn.due).filter(|at| *at > now);
        decision.unwrap_or(Decision::Wait(due.fold(self.deadline().min(now + SLOW), Instant::min)))
    }

    fn deadline(&self) -> Instant {
        self.started + self.plan.time_for_query()
    }

    fn is_in_a_round(&self, index: usize) -> bool {
        self.running.iter().any(|it| it.upstream == index && it.kind != Kind::Resend)
    }

    fn is_gone(&self, index: usize) -> bool {
        self.upstreams[index].standing(|it| it.health.is_gone_for(&self.client))
    }

    fn send_what_is_due(&mut self) {
        let is_due = |index: &usize| self.turns[*index].due.is_some_and(|at| at <= self.now);
        let mut due: SmallVec<[_; 2]> = (0..self.turns.len()).filter(is_due).collect();
        // The free attempt rotates among the upstreams.
        due.sort_by_key(|&index| (self.is_in_a_round(index), self.turns[index].round.number));
        for index in due {
            let kind = match self.running.iter().any(|it| it.kind == Kind::Free) {
                _ if self.is_in_a_round(index) => Kind::Resend,
                true => Kind::Hedge,
                false => Kind::Free,
            };
            let is_paid = || self.upstreams[index].standing(|it| it.budget.spend(self.now));
            if self.attempts_left > 0 && (kind == Kind::Free || is_paid()) {
                self.attempts_left -= 1;
                self.turns[index].due = self.turns[index].round.next_resend(self.now);
                match kind {
                    Kind::Resend => self.send(
                        index,
                        self.turns[index].round.resend(&self.client, self.now),
                        kind,
                    ),
                    _ => self.begin_round(index, kind),
                }
            }
        }
    }

    fn begin_round(&mut self, index: usize, kind: Kind) {
        let Turn { round, had_additions, .. } = &mut self.turns[index];
        let is_first = round.number == 0;
        let adds = self.upstreams[index].standing(|it| {
            if is_first && kind == Kind::Free {
                it.budget.earn();
            }
            had_additions.is_none() && !matches!(it.edns, EdnsSupport::Off { .. })
        });
        round.first_sent.get_or_insert(self.now);
        round.tried.clear();
        round.number += 1;
        self.send(
            index,
            self.first_way(index, if adds { Level::Full } else { Level::AsSent }),
            kind,
        );
        if is_first {
            // Hedge to the next replica as soon as the fastest replica would have answered.
            let replicas = self
                .upstreams
                .iter()
                .filter(|it| it.is_replica() && self.upstreams[index].is_replica());
            let patience = replicas.map(|it| it.standing(|it| it.pace.patience())).min();
            self.ask_next_by(self.now + patience.unwrap_or(SLOW));
        }
    }

    fn first_way(&self, index: usize, level: Level) -> Way {
        let protocol = match self.plan.settings.transport {
            _ if self.turns[index].round.is_tcp_only => Protocol::Tcp,
            Transport::Follow => self.client.protocol,
            Transport::PreferUdp | Transport::ForceTcp => Protocol::Udp,
        };
        Way { protocol, level }
    }

    fn send(&mut self, upstream: usize, way: Way, kind: Kind) {
        let (own, Turn { round, had_additions, .. }) =
            (self.client.form, &mut self.turns[upstream]);
        let form = match way.level {
            Level::Full => Form { edns_size: Some(self.plan.edns_size), asks_ad: true },
            Level::AsSent => Form {
                asks_ad: own.asks_ad || self.upstreams[upstream].standing(|it| it.sets_ad),
                ..own
            },
            Level::Bare => Form::BARE,
        };
        let wants_new_connection =
            kind == Kind::Resend || round.number > 1 || round.tried.contains(&way);
        let attempt = Attempt { upstream, way, form, kind, sent: self.now, wants_new_connection };
        self.outbox.push(attempt);
        if kind != Kind::Trial {
            round.tried.push(way);
            *had_additions = had_additions.or((way.level == Level::Full).then_some(self.now));
            self.running.push(attempt);
        }
    }

    /// Schedules the first upstream that has not been asked, unless a reply is in hand already.
    fn ask_next_by(&mut self, time: Instant) {
        if self.turns.iter().all(|turn| turn.reply.is_none())
            && let Some(turn) = self.turns.iter_mut().find(|turn| turn.round.number == 0)
        {
            turn.due = Some(turn.due.map_or(time, |due| due.min(time)));
        }
    }

    fn note(&mut self, attempt: Attempt, result: AttemptResult) {
        let Some(place) = self.running.iter().position(|it| *it == attempt) else { return };
        let Attempt { upstream: index, way, kind, sent, .. } = self.running.remove(place);
        let (now, upstream, turn) = (self.now, &self.upstreams[index], &mut self.turns[index]);
        let is_cut = result.as_ref().is_ok_and(|it| it.view().flags.has(Flags::TC));
        turn.round.was_cut |= is_cut;
        let pause = ((now - self.started) / 4).clamp(SHORTEST_PAUSE, SLOW);
        let doubts = |rcode| upstream.standing(|it| it.edns.claim_doubt(rcode, now - sent, now));
        let next = turn.round.after(&result, way, &self.client, pause, doubts);
        // If the upstream has replied to something else meanwhile, such as a health check, blame the additions.
        let is_excused = matches!(result, Err(AttemptError::Timeout))
            && way.level == Level::Full
            && upstream.standing(|it| !it.edns.works() && it.health.has_replied_since(sent));
        // As a fallback, a truncated reply beats an error rcode, which beats no reply.
        let worth =
            |result: &AttemptResult| result.as_ref().ok().map(|it| it.view().rcode.is_conclusive());
        // Distrust an error rcode if the duplicate query may have caused it, or if only this replica has given one.
        let doubts_errors = kind == Kind::Resend
            || upstream.is_replica() && (self.fallback.1.is_err() || self.fallback.0 == index);
        let is_usable = |reply: Answer<'_>| {
            !(is_cut
                || self.plan.settings.failover.contains(&reply.rcode)
                || doubts_errors && reply.is_failure())
        };
        match result {
            Ok(reply) if matches!(next, Next::Stop) && is_usable(reply.view()) => {
                return self.hold(attempt, reply);
            }
            result if worth(&result) >= worth(&self.fallback.1) => self.fallback = (index, result),
            _ => {}
        }
        self.has_followed_up = matches!(next, Next::FollowUp(_));
        let due = match next {
            Next::FollowUp(way) => return self.send(index, way, kind),
            Next::Retry(pause) => Some(now + pause),
            Next::Stop => None,
        };
        if kind != Kind::Resend && turn.reply.is_none() {
            turn.has_failed |= !is_excused;
            turn.due = due;
            if turn.round.number == 1 {
                self.ask_next_by(now);
            }
        }
    }

    /// Keeps a usable reply until it counts. No further upstream is asked.
    fn hold(&mut self, attempt: Attempt, reply: StoredAnswer) {
        let (index, is_large) = (attempt.upstream, reply.heap_size() > MAX_HELD_SIZE);
        self.turns
            .iter_mut()
            .filter(|turn| turn.round.number == 0)
            .for_each(|turn| turn.due = None);
        let (is_answer, tried) = (!reply.view().is_failure(), self.turns[index].had_additions);
        if is_answer
            && attempt.way.level != Level::Full
            && self.upstreams[index].standing(|it| it.edns.note_answer_without(tried, self.now))
        {
            self.send(index, Way { level: Level::Full, ..attempt.way }, Kind::Trial);
        }
        let turn = &mut self.turns[index];
        turn.due = None;
        turn.reply.take_if(|_| is_answer);
        turn.reply.get_or_insert((reply, attempt.sent));
        let again =
            (self.started + self.plan.settings.read_timeout).min(self.deadline() - LAST_TRY);
        if is_large && self.now < again && self.attempts_left > 0 && !self.reply_counts(index) {
            let turn = &mut self.turns[index];
            (turn.reply, turn.due, turn.had_additions) = (None, Some(again), None);
        }
    }

    /// Whether this upstream's reply may end the query now. A hedge or resend must not displace the answer that waiting
    /// would have got. So an error waits for the upstreams before it, and with `sequential` every reply does.
    fn reply_counts(&self, index: usize) -> bool {
        let Some((reply, sent)) = &self.turns[index].reply else { return false };
        let is_error = reply.view().is_failure();
        let is_over = |earlier: usize| self.turns[earlier].has_failed || self.is_gone(earlier);
        let waits = is_error || self.plan.settings.selection == Selection::Sequential;
        let is_early = is_error
            && self.turns[index].has_failed
            && self.running.iter().any(|it| it.sent < *sent);
        !is_early && (!waits || (0..index).all(is_over))
    }

    /// `None` while it is worth waiting.
    fn result(&mut self) -> Option<Decision> {
        let all = 0..self.turns.len();
        let is_done = |index: usize| {
            let will_ask = self.turns[index].due.is_some() && self.attempts_left > 0;
            !will_ask && self.running.iter().all(|it| it.upstream != index)
                || self.upstreams[index].standing(|it| it.health.is_looping)
                || self.fallback.1.is_ok() && self.is_gone(index)
        };
        // Prefer an answer to an error.
        let rank =
            |index: &usize| self.turns[*index].reply.as_ref().map(|it| it.0.view().is_failure());
        let chosen = match all.clone().filter(|&index| self.reply_counts(index)).min_by_key(rank) {
            None if self.now < self.deadline() && !all.clone().all(is_done) => return None,
            None => all.filter(|index| rank(index).is_some()).min_by_key(rank),
            chosen => chosen,
        };
        let reply = chosen.and_then(|index| Some((index, Ok(self.turns[index].reply.take()?.0))));
        let (index, result) = reply.unwrap_or_else(|| self.fallback.clone());
        Some(Decision::Finish(index, result))
    }
}
