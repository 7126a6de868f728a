//! Counts each attempt at an upstream, and judges from those counts what `status` calls its state.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::{info, warn};

use super::recent::{History, LastMinute};
use super::{AttemptError, AttemptResult, HealthState, Upstream};

/// An upstream's health, or what is wrong with its replies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    Healthy,
    Suspect,
    Slow,
    Failing,
    /// It has been checked, and has never replied.
    Silent,
    Down,
    Looping,
}

impl Upstream {
    pub(super) fn count_later(
        self: Arc<Self>,
        sent: Instant,
        outcome: impl Future<Output = AttemptResult> + Send + 'static,
    ) {
        tokio::spawn(async move { self.count(sent, &outcome.await) });
    }

    pub(super) fn count(&self, sent: Instant, outcome: &AttemptResult) {
        let (now, mut history) = (Instant::now(), self.recent.0.lock());
        match outcome {
            Ok(answer) => {
                history.add_reply(answer.view().rcode, now - sent, now);
                self.metrics.replied(answer.view().rcode, now - sent);
            }
            // It never reached the upstream.
            Err(AttemptError::Busy | AttemptError::Expired) => {}
            Err(AttemptError::Timeout) => {
                history.slot(now).timeouts += 1;
                self.metrics.timeouts.inc();
            }
            Err(_) => history.slot(now).other_failures += 1,
        }
        self.log_change(&mut history, now);
    }

    pub(super) fn count_probe(&self, sent: Instant, outcome: &AttemptResult) {
        let (now, mut history) = (Instant::now(), self.probes.0.lock());
        outcome.iter().for_each(|answer| history.add_reply(answer.view().rcode, now - sent, now));
        self.log_change(&mut history, now);
    }

    /// Whether it answers only with errors.
    pub fn is_failing(&self) -> bool {
        [&self.recent, &self.probes].iter().any(|it| it.0.lock().is_failing(Instant::now()))
    }

    /// Call this now and then, since an upstream can become failing by time alone, after its last reply.
    pub fn log_if_failing(&self) {
        for history in [&self.recent, &self.probes] {
            self.log_change(&mut history.0.lock(), Instant::now());
        }
    }

    /// Logs that the upstream has begun or ceased to be failing.
    fn log_change(&self, history: &mut History, now: Instant) {
        if history.is_failing(now) && !history.is_logged_as_failing {
            history.is_logged_as_failing = true;
            let errors = history.errors_in_a_row;
            warn!("upstream {} is failing: its last {errors} replies were errors", self.address);
        } else if history.errors_in_a_row == 0 && std::mem::take(&mut history.is_logged_as_failing)
        {
            info!("upstream {} is no longer failing", self.address);
        }
    }

    pub fn is_slow_to_probes(&self) -> bool {
        self.probes.is_slow()
    }

    pub(super) fn last_minute(&self) -> LastMinute {
        self.recent.0.lock().last_minute(Instant::now())
    }

    pub(super) fn condition(&self) -> Condition {
        let is_slow = self.recent.is_slow() || self.is_slow_to_probes();
        match self.state() {
            HealthState::Looping => Condition::Looping,
            HealthState::Down => Condition::Down,
            _ if self.is_failing() => Condition::Failing,
            _ if is_slow => Condition::Slow,
            HealthState::Suspect => Condition::Suspect,
            _ if !self.has_replied() && self.metrics.health_failures.get() > 0 => Condition::Silent,
            HealthState::Healthy => Condition::Healthy,
        }
    }
}
