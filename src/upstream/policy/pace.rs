//! How long to wait for a replica before asking another, so that replicas which are all slow get no more load.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(2);

/// The times of the latest replies. One slow name among quick ones changes nothing.
#[derive(Default)]
pub struct Pace([Duration; 2]);

impl Pace {
    pub fn note(&mut self, took: Duration) {
        self.0 = [self.0[1], took];
    }

    pub fn patience(&self) -> Duration {
        (2 * self.0[0].min(self.0[1])).clamp(SHORTEST, LONGEST)
    }
}
