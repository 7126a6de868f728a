//! Counters for the hit path. Each thread adds to a cell of its own, and a scrape adds the cells up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Family, Label, Page};

/// More threads than this share cells, which is slower but still right.
const SHARDS: usize = 64;

/// Entries stay, so that counts survive a reload.
static COUNTERS: Mutex<BTreeMap<Vec<Series>, Counter>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Apart from the list, since a thread-local without a destructor is quicker to read.
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
    static CAPTURED: RefCell<Vec<Counter>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Tally(AtomicU64);

impl Tally {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}

/// Aligned so that no two threads write to one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard<T>(T);

/// A `T` for each thread, made when the thread first counts.
pub struct PerThread<T>([OnceLock<Box<Shard<T>>>; SHARDS]);

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        Self([const { OnceLock::new() }; SHARDS])
    }
}

impl<T: Default> PerThread<T> {
    #[inline]
    pub fn own(&self) -> &T {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        &self.0[THREAD.with(|thread| *thread)].get_or_init(Box::default).0
    }

    pub fn total(&self, tally: impl Fn(&T) -> &Tally) -> u64 {
        self.0.iter().filter_map(OnceLock::get).map(|shard| tally(&shard.0).0.load(Relaxed)).sum()
    }
}

/// A line of the metrics page.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    family: Family,
    labels: Vec<(&'static str, String)>,
    is_shown_at_zero: bool,
}

impl Series {
    /// As in CoreDNS, it appears with its first count.
    pub fn new(family: Family, labels: &[Label<'_>]) -> Self {
        let labels = labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
        Self { family, labels, is_shown_at_zero: false }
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
        if IS_CAPTURING.get() {
            return CAPTURED.with_borrow_mut(|captured| captured.push(self.clone()));
        }
        self.add(1);
    }

    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.own().add(amount);
    }

    pub fn total(&self) -> u64 {
        self.0.total(|tally| tally)
    }

    /// Runs `work` without counting, and gives the counters that it would have incremented.
    pub fn capture<T>(work: impl FnOnce() -> T) -> (T, Vec<Self>) {
        IS_CAPTURING.set(true);
        let result = catch_unwind(AssertUnwindSafe(work));
        IS_CAPTURING.set(false);
        let captured = CAPTURED.take();
        (result.unwrap_or_else(|panic| resume_unwind(panic)), captured)
    }
}

pub(super) fn collect(page: &mut Page) {
    for (all_series, counter) in COUNTERS.lock().iter() {
        let value = counter.total();
        for series in all_series.iter().filter(|series| value > 0 || series.is_shown_at_zero) {
            let labels: Vec<_> = series.labels.iter().map(|(name, it)| (*name, &**it)).collect();
            page.counter(series.family, &labels, value);
        }
    }
}
