//! Notices the queries that repeat, in fixed memory and without a lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const SETS: usize = 8192;
/// A query that the kernel cannot answer keeps coming, and is reported only this often.
const PERIOD: Duration = Duration::from_millis(250);
/// A slot holds a hash, with its last report's period in these bits.
const PERIOD_BITS: u64 = 0xffff;

pub struct Repeats {
    /// In pairs, so that two busy queries cannot keep displacing each other.
    sets: Box<[[AtomicU64; 2]]>,
    started: Instant,
}

impl Repeats {
    pub fn new(started: Instant) -> Self {
        Self { sets: (0..SETS).map(|_| Default::default()).collect(), started }
    }

    /// Whether `hash` has been seen before, and is not yet reported in this period.
    pub fn is_due(&self, hash: u64, now: Instant) -> bool {
        let period = (now - self.started).as_millis() as u64 / PERIOD.as_millis() as u64;
        let stamped = |period: u64| hash & !PERIOD_BITS | period & PERIOD_BITS;
        let set @ [newer, older] = &self.sets[hash as usize % SETS];
        match set.iter().find(|slot| (slot.load(Relaxed) ^ hash) & !PERIOD_BITS == 0) {
            Some(slot) => {
                slot.load(Relaxed) != stamped(period)
                    && slot.swap(stamped(period), Relaxed) != stamped(period)
            }
            None => {
                older.store(newer.swap(stamped(period.wrapping_sub(1)), Relaxed), Relaxed);
                false
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_due_once_a_period_even_beside_another_of_its_set() {
        let start = Instant::now();
        let repeats = Repeats::new(start);
        let due = |now| [1 << 40, 2 << 40].map(|hash| repeats.is_due(hash, now));
        assert_eq!(due(start), [false; 2]);
        assert_eq!(due(start), [true; 2]);
        assert_eq!(due(start + PERIOD / 2), [false; 2]);
        assert_eq!(due(start + PERIOD), [true; 2]);
    }
}
