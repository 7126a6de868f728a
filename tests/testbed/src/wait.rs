//! Waiting on conditions.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// Long enough for a loaded two-core machine; only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(20);

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, PATIENCE, || condition().then_some(()));
}

/// Polls until `attempt` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} for {what}");
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(250)));
    }
}
