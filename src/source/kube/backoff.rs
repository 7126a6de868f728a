//! Pauses between attempts.

use std::time::Duration;

use tokio::time::{Instant, sleep};

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(16);
/// A success that does not last, such as a list before a forbidden watch, must not shorten the pause.
const STEADY: Duration = Duration::from_secs(10);

pub struct Backoff {
    ceiling: Duration,
    working_since: Option<Instant>,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { ceiling: FIRST, working_since: None }
    }
}

impl Backoff {
    /// The attempt works for now.
    pub fn working(&mut self) {
        self.working_since = Some(Instant::now());
    }

    pub fn is_steady(&self) -> bool {
        self.working_since.is_some_and(|since| since.elapsed() >= STEADY)
    }

    /// Each pause is about twice the last, unless the attempt worked steadily, and random, so that
    /// a cluster's nodes do not return together.
    pub async fn pause(&mut self) {
        if self.is_steady() {
            self.ceiling = FIRST;
        }
        self.working_since = None;
        sleep(self.ceiling.mul_f64(rand::random_range(0.5..1.0))).await;
        self.ceiling = (self.ceiling * 2).min(LONGEST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn timed_pause(backoff: &mut Backoff) -> Duration {
        let start = Instant::now();
        backoff.pause().await;
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_a_limit_despite_brief_successes() {
        let mut backoff = Backoff::default();
        for ceiling in [250, 500, 1000, 2000, 4000, 8000, 16_000, 16_000, 16_000] {
            backoff.working();
            sleep(Duration::from_secs(1)).await;
            let pause = timed_pause(&mut backoff).await.as_millis();
            assert!((ceiling / 2..=ceiling + 1).contains(&pause), "{pause} ms of {ceiling}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn steady_work_starts_afresh() {
        let mut backoff = Backoff { ceiling: LONGEST, working_since: None };
        backoff.working();
        sleep(STEADY).await;
        assert!((FIRST / 2..FIRST * 2).contains(&timed_pause(&mut backoff).await));
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_are_random() {
        let mut pauses = std::collections::BTreeSet::new();
        for _ in 0..50 {
            pauses.insert(timed_pause(&mut Backoff::default()).await);
        }
        assert!(pauses.len() > 10, "{pauses:?}");
    }
}
