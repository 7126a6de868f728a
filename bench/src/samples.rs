//! Times, to take percentiles of.

use std::time::Duration;

pub struct Samples {
    sorted: Vec<Duration>,
}

impl FromIterator<Duration> for Samples {
    fn from_iter<T: IntoIterator<Item = Duration>>(times: T) -> Self {
        let mut sorted = Vec::from_iter(times);
        sorted.sort();
        Self { sorted }
    }
}

impl Samples {
    pub fn count(&self) -> usize {
        self.sorted.len()
    }

    /// The time that `share` of the samples do not exceed. It is NaN if there are none.
    pub fn microseconds(&self, share: f64) -> f64 {
        let rank = (self.count() as f64 * share).ceil() as usize;
        self.sorted.get(rank.saturating_sub(1)).map_or(f64::NAN, |it| it.as_secs_f64() * 1e6)
    }

    pub fn milliseconds(&self, share: f64) -> f64 {
        self.microseconds(share) / 1e3
    }
}
