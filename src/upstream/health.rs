//! Whether an upstream answers. It is probed only while it is suspect or down, and any reply makes it healthy.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use super::{Fault, Upstream};
use crate::wire::{Protocol, Question, RecordType};

/// Best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HealthState {
    Healthy,
    /// It failed a query, and is asked only after the healthy ones.
    Suspect,
    /// It failed its health checks too, and is asked only if all are down.
    Down,
    /// It sends our queries back to us, and is never asked.
    Looping,
}

#[derive(Default)]
pub(super) struct HealthTracker {
    /// In a row. Failed queries count as one, since many are in flight at once.
    failures: AtomicU32,
    replies: AtomicU64,
    probing: AtomicBool,
    pub looping: AtomicBool,
}

/// It takes at least one failed probe to be down, so that one slow name cannot do it.
fn down_at(max_fails: u32) -> u32 {
    max_fails.max(2)
}

impl HealthTracker {
    pub fn state(&self, max_fails: u32) -> HealthState {
        match self.failures.load(SeqCst) {
            _ if self.looping.load(Relaxed) => HealthState::Looping,
            0 => HealthState::Healthy,
            failures if failures < down_at(max_fails) => HealthState::Suspect,
            _ => HealthState::Down,
        }
    }

    /// Grows with every reply, so that a caller can tell whether any came since it last looked.
    pub fn replies(&self) -> u64 {
        self.replies.load(Relaxed)
    }
}

impl Upstream {
    pub(super) fn mark_alive(&self) {
        let health = &self.health;
        health.replies.fetch_add(1, Relaxed);
        if health.failures.load(Relaxed) > 0
            && health.failures.swap(0, SeqCst) >= down_at(self.plan.settings.max_fails)
        {
            info!("upstream {} answers again", self.address);
        }
    }

    /// A query has failed or stalled. That says nothing of the upstream if it answered others meanwhile.
    pub(super) fn mark_suspect(self: &Arc<Self>, replies_before: u64) {
        if self.plan.settings.max_fails == 0 || self.health.replies() != replies_before {
            return;
        }
        self.health.failures.fetch_max(1, SeqCst);
        if !self.health.probing.swap(true, SeqCst) {
            tokio::spawn(probe_until_healthy(Arc::downgrade(self)));
        }
    }

    pub(super) async fn probe(&self) {
        let settings = &self.plan.settings;
        let check = &settings.health_check;
        let question =
            Arc::new(Question::probe(check.domain.clone(), RecordType::NS, check.recursive));
        let replies = self.health.replies();
        let mut exchange = Box::pin(self.exchange(&question, Protocol::Udp, Instant::now()));
        let early = timeout(settings.read_timeout / 2, &mut exchange).await;
        let is_late = early.is_err();
        if let Err(fault) = early.unwrap_or(Err(Fault::Timeout))
            && self.health.replies() == replies
        {
            self.metrics.health_failures.inc();
            if self.health.failures.fetch_add(1, SeqCst) + 1 == down_at(settings.max_fails) {
                warn!("upstream {} is down: {fault}", self.address);
            }
        }
        if is_late {
            // A reply that is merely slow still brings the upstream back.
            let _ = exchange.await;
        }
    }
}

async fn probe_until_healthy(upstream: Weak<Upstream>) {
    while let Some(upstream) = upstream.upgrade() {
        let health = &upstream.health;
        if health.failures.load(SeqCst) == 0 {
            health.probing.store(false, SeqCst);
            // A failure just now may have seen us as still probing.
            if health.failures.load(SeqCst) == 0 || health.probing.swap(true, SeqCst) {
                return;
            }
        }
        let next = Instant::now() + upstream.plan.settings.health_check.interval;
        upstream.probe().await;
        drop(upstream);
        sleep_until(next).await;
    }
}
