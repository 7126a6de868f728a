//! A cache's hits and misses in the last minute. Queries only increment totals, which are sampled periodically.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::metrics::Counter;

const WINDOW: Duration = Duration::from_secs(60);

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LookupCounts {
    pub hits: u64,
    pub misses: u64,
}

#[derive(Default)]
pub struct Lookups {
    pub hits: Counter,
    pub misses: Counter,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    /// The totals at the newest sample that is a minute old.
    base: LookupCounts,
    samples: VecDeque<(Instant, LookupCounts)>,
}

impl Lookups {
    /// The reported minute may be too long by up to this much.
    pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

    fn totals(&self) -> LookupCounts {
        LookupCounts { hits: self.hits.total(), misses: self.misses.total() }
    }

    pub fn sample(&self, now: Instant) {
        let History { base, samples } = &mut *self.history.lock();
        while let Some((_, totals)) = samples.pop_front_if(|(time, _)| now - *time >= WINDOW) {
            *base = totals;
        }
        samples.push_back((now, self.totals()));
    }

    pub fn last_minute(&self) -> LookupCounts {
        let base = self.history.lock().base;
        let totals = self.totals();
        LookupCounts { hits: totals.hits - base.hits, misses: totals.misses - base.misses }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_minute_counts() {
        let (lookups, start) = (Lookups::default(), Instant::now());
        lookups.misses.add(7);
        for step in 0..=12 {
            assert_eq!(lookups.last_minute(), LookupCounts { hits: step.into(), misses: 7 });
            lookups.sample(start + Lookups::SAMPLE_INTERVAL * step);
            lookups.hits.increment();
        }
        assert_eq!(lookups.last_minute(), LookupCounts { hits: 13, misses: 0 });
    }
}
