//! Counters for the hit path. Each thread adds to a cell of its own, and a scrape adds the cells up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use thread_local::ThreadLocal;

use super::Label;

/// All counters. Entries are never removed, so that counts survive a reload.
static COUNTERS: Mutex<BTreeMap<Vec<Series>, Counter>> = Mutex::new(BTreeMap::new());

/// A count in a [`PerThread`]. Only its own thread adds to it, so that takes no locked instruction.
#[derive(Default)]
pub struct Tally(AtomicU64);

impl Tally {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

/// Aligned so that no two threads write to one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard<T>(T);

/// A `T` for each thread, made when the thread first counts. A later thread inherits that of one that ended.
#[derive(Default)]
pub struct PerThread<T: Send>(ThreadLocal<Box<Shard<T>>>);

impl<T: Default + Send + Sync> PerThread<T> {
    #[inline]
    pub fn own(&self) -> &T {
        &self.0.get_or_default().0
    }

    pub fn total(&self, tally: impl Fn(&T) -> &Tally) -> u64 {
        self.0.iter().map(|shard| tally(&shard.0).0.load(Relaxed)).sum()
    }
}

/// A line of the metrics page.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    name: &'static str,
    labels: Vec<(&'static str, String)>,
    is_shown_at_zero: bool,
}

impl Series {
    /// A series that appears only once it has a count, as in CoreDNS.
    pub fn new(name: &'static str, labels: &[Label<'_>]) -> Self {
        let labels = labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
        Self { name, labels, is_shown_at_zero: false }
    }

    pub fn shown_at_zero(self) -> Self {
        Self { is_shown_at_zero: true, ..self }
    }
}

#[derive(Clone, Default)]
pub struct Counter(Arc<PerThread<Tally>>);

impl Counter {
    /// Each count goes to all of `series`.
    pub fn new(series: impl Into<Vec<Series>>) -> Self {
        COUNTERS.lock().entry(series.into()).or_default().clone()
    }

    #[inline]
    pub fn increment(&self) {
        self.add(1);
    }

    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.own().add(amount);
    }

    pub fn total(&self) -> u64 {
        self.0.total(|tally| tally)
    }
}

/// Gives the name, labels and total of each series that is to be shown.
pub(super) fn for_each_total(mut show: impl FnMut(&'static str, &[Label<'_>], u64)) {
    for (all_series, counter) in COUNTERS.lock().iter() {
        let value = counter.total();
        for series in all_series.iter().filter(|series| value > 0 || series.is_shown_at_zero) {
            let labels: Vec<_> = series.labels.iter().map(|(name, it)| (*name, &**it)).collect();
            show(series.name, &labels, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn no_count_is_lost_among_many_threads_or_when_they_end() {
        const THREADS: usize = 100;
        let (counter, all_run) = (Counter::default(), Barrier::new(THREADS));
        let count = || {
            all_run.wait();
            (0..10_000).for_each(|_| counter.increment());
        };
        for _ in 0..2 {
            std::thread::scope(|scope| (0..THREADS).for_each(|_| _ = scope.spawn(count)));
        }
        assert_eq!(counter.total(), 2 * THREADS as u64 * 10_000);
    }
}
