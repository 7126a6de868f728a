//! Limits how often one place in the code may log.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::callsite::Identifier;

const BURST: u32 = 20;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Throttle(Mutex<HashMap<Identifier, Window>>);

struct Window {
    start: Instant,
    lines: u32,
}

impl Throttle {
    /// Returns `None` if the line must be dropped, or else how many lines from this place were dropped before it.
    pub fn admit(&self, place: Identifier, now: Instant) -> Option<u32> {
        self.0.lock().entry(place).or_insert(Window { start: now, lines: 0 }).admit(now)
    }
}

impl Window {
    fn admit(&mut self, now: Instant) -> Option<u32> {
        let mut left_out = 0;
        if now - self.start >= PERIOD {
            left_out = self.lines.saturating_sub(BURST);
            *self = Self { start: now, lines: 0 };
        }
        self.lines += 1;
        (self.lines <= BURST).then_some(left_out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_then_counted() {
        let start = Instant::now();
        let mut window = Window { start, lines: 0 };
        assert_eq!((0..100).filter_map(|_| window.admit(start)).count(), 20);
        assert_eq!(window.admit(start + PERIOD), Some(80));
        assert_eq!(window.admit(start + PERIOD), Some(0));
    }
}
