//! Shows queries to whoever watches, for `top` and `tail`.
//!
//! While nobody does, a query costs one read of a flag. Each watcher has a bounded queue, and what does
//! not fit is counted and dropped, so no watcher can hold up a reply.

mod event;
mod ranking;
mod summary;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

pub use event::{Event, Filter, QueryReport, Seen, Source, short_records};
use parking_lot::RwLock;
pub use summary::{Figures, Summary, TopReport};

use crate::wire::Answer;

pub const QUEUE_LENGTH: usize = 4096;

static IS_WATCHED: AtomicBool = AtomicBool::new(false);
static QUEUES: RwLock<Vec<Arc<Queue>>> = RwLock::new(Vec::new());

struct Queue {
    /// Applied first, so that a flood of other queries cannot push out the wanted ones.
    filter: Filter,
    events: SyncSender<Seen>,
    dropped: AtomicU64,
}

#[inline]
pub fn is_watched() -> bool {
    IS_WATCHED.load(Relaxed)
}

pub fn watchers() -> usize {
    QUEUES.read().len()
}

pub fn publish(event: &Event, answer: Option<Answer<'_>>) {
    for queue in QUEUES.read().iter().filter(|queue| queue.filter.matches(event)) {
        let answer = answer
            .filter(|_| queue.filter.wants_answers)
            .map(|it| short_records(event.name.view(), it));
        if queue.events.try_send(Seen { event: *event, answer }).is_err() {
            queue.dropped.fetch_add(1, Relaxed);
        }
    }
}

/// Counts queries that were lost unseen. They count as dropped for every watcher, since any filter might match them.
pub fn note_dropped(count: u64) {
    for queue in QUEUES.read().iter() {
        queue.dropped.fetch_add(count, Relaxed);
    }
}

pub struct Subscription {
    queue: Arc<Queue>,
    events: Receiver<Seen>,
}

impl Subscription {
    pub fn new(filter: Filter) -> Self {
        let (sender, events) = sync_channel(QUEUE_LENGTH);
        let queue = Arc::new(Queue { filter, events: sender, dropped: 0.into() });
        let mut queues = QUEUES.write();
        queues.push(queue.clone());
        IS_WATCHED.store(true, Relaxed);
        Self { queue, events }
    }

    /// The queued events. It never waits, since waking a reader would cost each query a system call.
    pub fn queued(&self) -> impl Iterator<Item = Seen> {
        self.events.try_iter().take(QUEUE_LENGTH)
    }

    /// The number of events that were dropped since the last call.
    pub fn take_dropped(&self) -> u64 {
        self.queue.dropped.swap(0, Relaxed)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut queues = QUEUES.write();
        queues.retain(|queue| !Arc::ptr_eq(queue, &self.queue));
        IS_WATCHED.store(!queues.is_empty(), Relaxed);
    }
}
