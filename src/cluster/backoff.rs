//! Exponential backoff with jitter.

use std::time::Duration;

use tokio::time::Instant;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(16);
/// The cap for a refusal that may be permanent. At this rate, retries cost the API server as much as an idle watch.
const LONGEST_IF_LASTING: Duration = Duration::from_secs(600);
/// How long a success must last to reset the backoff. A list before a forbidden watch must not reset it.
const STEADY: Duration = Duration::from_secs(10);
/// Whatever ends one node's steady watch ends every node's, so they spread their reconnects over this long.
const SPREAD: Duration = Duration::from_secs(8);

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
    /// Notes that the current attempt has succeeded so far.
    pub fn working(&mut self) {
        self.working_since.get_or_insert_with(Instant::now);
    }

    /// Each pause is random, and about twice the last unless the attempt worked steadily.
    pub fn next_pause(&mut self) -> Duration {
        self.pause_up_to(LONGEST)
    }

    pub(super) fn next_long_pause(&mut self) -> Duration {
        self.pause_up_to(LONGEST_IF_LASTING)
    }

    fn pause_up_to(&mut self, longest: Duration) -> Duration {
        if self.working_since.take().is_some_and(|since| since.elapsed() >= STEADY) {
            self.ceiling = SPREAD;
            return SPREAD.mul_f64(rand::random());
        }
        let pause = self.ceiling.min(longest).mul_f64(rand::random_range(0.5..1.0));
        self.ceiling = (self.ceiling * 2).min(longest);
        pause
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    async fn timed_pause(backoff: &mut Backoff) -> Duration {
        let start = Instant::now();
        sleep(backoff.next_pause()).await;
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

    #[test]
    fn a_lasting_refusal_is_retried_every_five_to_ten_minutes() {
        let mut backoff = Backoff::default();
        let pauses = Vec::from_iter((0..20).map(|_| backoff.next_long_pause().as_secs()));
        assert!(pauses[12..].iter().all(|it| (300..600).contains(it)), "{pauses:?}");
        assert!(backoff.next_pause() <= LONGEST);
    }

    #[tokio::test(start_paused = true)]
    async fn nodes_that_worked_steadily_return_evenly() {
        let node = || Backoff { ceiling: LONGEST, working_since: Some(Instant::now()) };
        let mut nodes: Vec<_> = std::iter::repeat_with(node).take(5000).collect();
        sleep(STEADY).await;
        let mut per_second = [0; SPREAD.as_secs() as usize];
        nodes.iter_mut().for_each(|node| per_second[node.next_pause().as_secs() as usize] += 1);
        assert!(per_second.iter().all(|&count| count < 850), "{per_second:?}");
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
