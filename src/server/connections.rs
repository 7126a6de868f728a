//! The cap on TCP connections. At the cap the one that has been idle longest goes, so that clients who
//! hold connections open cannot lock others out.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::sync::Notify;

use crate::metrics::GLOBAL;

const MAX_CONNECTIONS: usize = 1000;

pub struct Connections {
    limit: usize,
    /// Counts up at every connection and every batch of queries, and so orders them in time.
    clock: AtomicU64,
    open: Mutex<HashMap<u64, Arc<Activity>>>,
}

struct Activity {
    last: AtomicU64,
    evicted: Notify,
}

/// A connection's place, given up when dropped.
pub(super) struct ConnectionSlot<'a> {
    connections: &'a Connections,
    id: u64,
    activity: Arc<Activity>,
}

impl Default for Connections {
    fn default() -> Self {
        // Leave descriptors for upstreams, files and probes.
        let affordable =
            getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 2);
        Self {
            limit: MAX_CONNECTIONS.min(affordable),
            clock: AtomicU64::new(0),
            open: Mutex::default(),
        }
    }
}

impl Connections {
    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    pub(super) fn admit(&self) -> ConnectionSlot<'_> {
        let mut open = self.open.lock();
        if open.len() >= self.limit {
            evict_idlest(&mut open);
        }
        let id = self.clock.fetch_add(1, Relaxed);
        let activity = Arc::new(Activity { last: AtomicU64::new(id), evicted: Notify::new() });
        open.insert(id, activity.clone());
        ConnectionSlot { connections: self, id, activity }
    }

    pub(super) fn evict_idlest(&self) {
        evict_idlest(&mut self.open.lock());
    }
}

fn evict_idlest(open: &mut HashMap<u64, Arc<Activity>>) {
    let idlest =
        open.iter().min_by_key(|(_, activity)| activity.last.load(Relaxed)).map(|(id, _)| *id);
    if let Some(activity) = idlest.and_then(|id| open.remove(&id)) {
        activity.evicted.notify_one();
        GLOBAL.evicted_connections.inc();
    }
}

impl ConnectionSlot<'_> {
    /// Only whole queries count, so that dribbling bytes does not keep a slot.
    pub fn note_query(&self) {
        self.activity.last.store(self.connections.clock.fetch_add(1, Relaxed), Relaxed);
    }

    pub async fn evicted(&self) {
        self.activity.evicted.notified().await;
    }
}

impl Drop for ConnectionSlot<'_> {
    fn drop(&mut self) {
        self.connections.open.lock().remove(&self.id);
    }
}
