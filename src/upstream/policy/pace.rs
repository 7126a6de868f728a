//! How long to wait for a replica before asking another, so that replicas which are all slow get no more load.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(2);

/// The latencies of the last four replies. Only the fastest counts, so one slow name's A and AAAA queries change
/// nothing.
#[derive(Default)]
pub struct Pace([Duration; 4]);

impl Pace {
    pub fn note(&mut self, took: Duration) {
        self.0.rotate_left(1);
        self.0[3] = took;
    }

    pub fn patience(&self) -> Duration {
        (2 * self.0.into_iter().fold(LONGEST, Duration::min)).clamp(SHORTEST, LONGEST)
    }
}
