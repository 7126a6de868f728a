//! Whether an upstream answers. Only a client's query can make it suspect, and any reply makes it healthy.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use super::pending::Request;
use super::{Fault, GIVE_UP_AFTER, HEDGE_AFTER, Upstream};
use crate::wire::{Name, Protocol, Question, RecordType};

/// An outage that is shorter than this, such as a restart, only delays queries.
const DOWN_AFTER: Duration = Duration::from_secs(2);
/// An unanswered health check holds up the next one for no longer, so that a recovery is seen soon.
const CHECK_PATIENCE: Duration = Duration::from_secs(1);

/// Best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HealthState {
    Healthy,
    /// A query failed or is slow, and nothing has been answered since it was sent.
    Suspect,
    /// That has lasted, and health checks failed too.
    Down,
    /// It sends our queries back to us, and is never asked.
    Looping,
}

#[derive(Default)]
pub(super) struct HealthTracker {
    replies: AtomicU64,
    /// In milliseconds: the time of the slowest reply of late.
    slowest: AtomicU32,
    /// Whether there is an outage, so that a healthy upstream's queries take no lock.
    has_outage: AtomicBool,
    trouble: Mutex<Trouble>,
    pub looping: AtomicBool,
}

#[derive(Default)]
struct Trouble {
    outage: Option<Outage>,
    is_probing: bool,
}

/// A time without any reply.
struct Outage {
    since: Instant,
    failed_checks: u32,
    /// Of the last health check.
    fault: Fault,
    failed_names: FailedNames,
    /// When the latest client's query that failed was first sent.
    last_failed_query: Instant,
    /// Until then only UDP may be at fault, and TCP clients still try it.
    has_failed_tcp_client: bool,
    is_down: bool,
    next_trial: Instant,
}

/// One name may fail at an upstream that is well, and some upstreams ignore the health check.
enum FailedNames {
    None,
    One(Name),
    /// Or the fault was one that has nothing to do with the name.
    Several,
}

/// When a query was sent, and how many replies had come by then.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub at: Instant,
    replies: u64,
}

impl HealthTracker {
    /// Grows with every reply.
    pub fn replies(&self) -> u64 {
        self.replies.load(SeqCst)
    }

    pub fn sent(&self, at: Instant) -> Sent {
        Sent { at, replies: self.replies() }
    }

    pub fn note_duration(&self, took: Duration) {
        let slowest = self.slowest.load(Relaxed);
        let new = (took.as_millis() as u32).max(slowest - slowest.div_ceil(16));
        if new != slowest {
            self.slowest.store(new, Relaxed);
        }
    }
}

impl Outage {
    /// Failed checks cannot keep a silence up to date, since some upstreams ignore them. The span is
    /// what a client that asks one name after another needs to show its next failure.
    fn is_current(&self, upstream: &Upstream) -> bool {
        !matches!(self.fault, Fault::Timeout)
            || self.last_failed_query.elapsed()
                < GIVE_UP_AFTER + upstream.plan.settings.read_timeout
    }

    fn covers(&self, upstream: &Upstream, Request { question, delivery }: Request<'_>) -> bool {
        // Silence may be lost packets, or a few dead names. A refusal is certain.
        let is_silent = matches!(self.fault, Fault::Timeout);
        self.is_down
            && (!is_silent || self.since.elapsed() >= GIVE_UP_AFTER)
            && (self.is_current(upstream) || self.last_failed_query >= self.since + GIVE_UP_AFTER)
            && (self.has_failed_tcp_client || !upstream.bypasses_udp(delivery))
            && match &self.failed_names {
                FailedNames::None => false,
                FailedNames::One(name) => *name == question.name,
                FailedNames::Several => true,
            }
    }
}

impl Upstream {
    pub fn state(&self) -> HealthState {
        match self.outage(|outage| outage.is_down) {
            _ if self.health.looping.load(Relaxed) => HealthState::Looping,
            None => HealthState::Healthy,
            Some(false) => HealthState::Suspect,
            Some(true) => HealthState::Down,
        }
    }

    /// Whether it is known not to answer this query.
    pub(super) fn is_down_for(&self, request: Request<'_>) -> bool {
        self.health.looping.load(Relaxed)
            || self.outage(|it| it.covers(self, request)) == Some(true)
    }

    /// If it has been gone for so long that a query should fail fast: how long to wait for it all the same.
    pub(super) fn short_wait(&self, request: Request<'_>) -> Option<Duration> {
        let is_gone = self.outage(|it| it.covers(self, request) && it.is_current(self))?;
        let slowest = Duration::from_millis(self.health.slowest.load(Relaxed).into());
        is_gone.then(|| (2 * slowest).max(HEDGE_AFTER).min(self.plan.settings.read_timeout))
    }

    /// True once in each interval of the health checks, for a client's query to be sent beside them.
    pub(super) fn claim_trial(&self, now: Instant) -> bool {
        let claim = |outage: &mut Outage| {
            let is_due = outage.is_down && outage.next_trial <= now;
            if is_due {
                outage.next_trial = now + self.plan.settings.health_check.interval;
            }
            is_due
        };
        self.outage(claim) == Some(true)
    }

    /// Shows the outage, if there is one, as of now.
    fn outage<T>(&self, view: impl FnOnce(&mut Outage) -> T) -> Option<T> {
        if !self.health.has_outage.load(SeqCst) {
            return None;
        }
        let mut trouble = self.health.trouble.lock();
        let outage = trouble.outage.as_mut()?;
        // The failed queries count as one failure, since many are in flight at once.
        let has_failed_enough = 1 + outage.failed_checks >= self.plan.settings.max_fails.max(2);
        if !outage.is_down && has_failed_enough && outage.since.elapsed() >= DOWN_AFTER {
            outage.is_down = true;
            warn!("upstream {} is down: {}", self.address, outage.fault);
        }
        Some(view(outage))
    }

    pub(super) fn mark_alive(&self) {
        let health = &self.health;
        health.replies.fetch_add(1, SeqCst);
        if health.has_outage.load(SeqCst) {
            let mut trouble = health.trouble.lock();
            health.has_outage.store(false, SeqCst);
            if trouble.outage.take().is_some_and(|outage| outage.is_down) {
                info!("upstream {} answers again", self.address);
            }
        }
    }

    /// A query has failed or is slow. That says nothing of the upstream if it answered others meanwhile.
    pub(super) fn mark_suspect(self: &Arc<Self>, sent: Sent) {
        let health = &self.health;
        if self.plan.settings.max_fails == 0 || health.replies() != sent.replies {
            return;
        }
        let mut trouble = health.trouble.lock();
        // Set before the count is read again, so that a reply just now either sees this or is seen.
        health.has_outage.store(true, SeqCst);
        if health.replies() != sent.replies {
            return health.has_outage.store(trouble.outage.is_some(), SeqCst);
        }
        trouble.outage.get_or_insert(Outage {
            since: sent.at,
            failed_checks: 0,
            fault: Fault::Timeout,
            failed_names: FailedNames::None,
            last_failed_query: sent.at,
            has_failed_tcp_client: false,
            is_down: false,
            next_trial: sent.at,
        });
        if !std::mem::replace(&mut trouble.is_probing, true) {
            tokio::spawn(probe_until_healthy(Arc::downgrade(self)));
        }
    }

    pub(super) fn mark_failed(self: &Arc<Self>, sent: Sent, request: Request<'_>, fault: &Fault) {
        let Request { question, delivery } = request;
        self.mark_suspect(sent);
        self.outage(|outage| {
            if self.health.replies() != sent.replies {
                return;
            }
            if !delivery.is_retry {
                outage.last_failed_query = outage.last_failed_query.max(sent.at);
            }
            outage.has_failed_tcp_client |= delivery.protocol == Protocol::Tcp;
            outage.failed_names = match &outage.failed_names {
                _ if matches!(fault, Fault::Io(_)) => FailedNames::Several,
                FailedNames::None => FailedNames::One(question.name.clone()),
                FailedNames::One(name) if *name == question.name => return,
                _ => FailedNames::Several,
            };
        });
    }

    /// A failure counts only towards an outage that a client's query began.
    pub(super) async fn probe(&self) {
        let check = &self.plan.settings.health_check;
        let question =
            Arc::new(Question::probe(check.domain.clone(), RecordType::NS, check.recursive));
        let replies = self.health.replies();
        let follows_silence = self.outage(|it| matches!(it.fault, Fault::Timeout)) == Some(true);
        match self.exchange(&question, Protocol::Udp, Instant::now()).await {
            Ok(plain) if follows_silence => {
                // The silence may be due to our additions, unless the check works with them too.
                if let Some(until) = self.additions.suspect(Instant::now())
                    && let Ok(full) = self.exchange_with_additions(&question).await
                    && full.view().rcode == plain.view().rcode
                {
                    self.additions.clear_suspicion(until);
                }
            }
            Err(fault) if self.health.replies() == replies => {
                self.metrics.health_failures.inc();
                self.outage(|outage| {
                    outage.failed_checks += 1;
                    outage.fault = fault;
                });
                // This logs it, if the upstream is now down.
                self.state();
            }
            _ => {}
        }
    }
}

async fn probe_until_healthy(upstream: Weak<Upstream>) {
    while let Some(upstream) = upstream.upgrade() {
        {
            let mut trouble = upstream.health.trouble.lock();
            trouble.is_probing = trouble.outage.is_some();
            if !trouble.is_probing {
                return;
            }
        }
        let next = Instant::now() + upstream.plan.settings.health_check.interval;
        let _ = timeout(CHECK_PATIENCE, tokio::spawn(async move { upstream.probe().await })).await;
        sleep_until(next).await;
    }
}
