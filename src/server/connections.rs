//! The limits that TCP clients share: the number of connections, and the bytes of replies that they have not read. When
//! either is exceeded, a connection is evicted, starting with the clients that hold the most.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::sync::Notify;
use tracing::warn;

use super::backlog::Backlog;
use crate::metrics::GLOBAL;

const MAX_CONNECTIONS: usize = 1000;
const MAX_UNREAD_BYTES: usize = 4 << 20;
/// A client keeps even its idle connections while another has this many times as many.
const SPARED_BELOW: usize = 10;

type Open = HashMap<u64, Arc<ConnectionState>>;

pub struct Connections {
    limit: usize,
    /// A logical clock, which advances at every connection and every batch of queries.
    clock: AtomicU64,
    /// The size of all backlogs.
    unread: AtomicUsize,
    open: Mutex<Open>,
}

pub(super) struct ConnectionState {
    id: u64,
    client: IpAddr,
    last_query: AtomicU64,
    /// Its queries that wait for an upstream.
    pub forwarded: AtomicUsize,
    /// Kept here and not in the connection's task, so that an eviction frees it at once.
    backlog: Mutex<Backlog>,
    evicted: Notify,
}

/// A connection's place, given up when dropped.
pub(super) struct ConnectionSlot<'a> {
    connections: &'a Connections,
    pub state: Arc<ConnectionState>,
}

impl Default for Connections {
    fn default() -> Self {
        // Leave descriptors for upstreams, files and probes.
        let affordable =
            getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 2);
        Self {
            limit: MAX_CONNECTIONS.min(affordable),
            clock: AtomicU64::new(0),
            unread: AtomicUsize::new(0),
            open: Mutex::default(),
        }
    }
}

impl Connections {
    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    pub(super) fn admit(&self, client: IpAddr) -> ConnectionSlot<'_> {
        let mut open = self.open.lock();
        if open.len() >= self.limit {
            self.evict_least_needed(&mut open);
        }
        let id = self.clock.fetch_add(1, Relaxed);
        let state = Arc::new(ConnectionState {
            id,
            client,
            last_query: AtomicU64::new(id),
            forwarded: AtomicUsize::new(0),
            backlog: Mutex::default(),
            evicted: Notify::new(),
        });
        open.insert(id, state.clone());
        ConnectionSlot { connections: self, state }
    }

    pub(super) fn make_room(&self) {
        self.evict_least_needed(&mut self.open.lock());
    }

    /// Changes a connection's backlog, and then evicts connections until all backlogs are within the budget.
    pub(super) fn edit_backlog<T>(
        &self,
        state: &ConnectionState,
        edit: impl FnOnce(&mut Backlog) -> T,
    ) -> T {
        let result = self.account(state, edit);
        if self.unread.load(Relaxed) > MAX_UNREAD_BYTES {
            let mut open = self.open.lock();
            while self.unread.load(Relaxed) > MAX_UNREAD_BYTES && self.evict_most_unread(&mut open)
            {
            }
        }
        result
    }

    fn account<T>(&self, state: &ConnectionState, edit: impl FnOnce(&mut Backlog) -> T) -> T {
        let mut backlog = state.backlog.lock();
        let before = backlog.size();
        let result = edit(&mut backlog);
        if backlog.size() != before {
            // The sum wraps, and so subtracts if the backlog has shrunk.
            self.unread.fetch_add(backlog.size().wrapping_sub(before), Relaxed);
        }
        result
    }

    /// Evicts one connection. It prefers idle ones, then those of the client with the most, then the least recently
    /// used.
    fn evict_least_needed(&self, open: &mut Open) {
        let counts = sum_by_client(open, |_| 1);
        let most = counts.values().copied().max().unwrap_or(0);
        let victim = open.values().max_by_key(|state| {
            let count = counts[&state.client];
            let is_idle = state.forwarded.load(Relaxed) == 0;
            (count * SPARED_BELOW >= most, is_idle, count, Reverse(state.last_query.load(Relaxed)))
        });
        if let Some(victim) = victim.cloned() {
            let (client, count) = (victim.client, counts[&victim.client]);
            warn!("closed a TCP connection from {client}, which had {count}, to make room");
            self.evict(open, &victim);
        }
    }

    /// Returns whether any connection had a backlog.
    fn evict_most_unread(&self, open: &mut Open) -> bool {
        let unread = |state: &ConnectionState| state.backlog.lock().size();
        let sums = sum_by_client(open, unread);
        let victim = open.values().max_by_key(|state| (sums[&state.client], unread(state)));
        let Some(victim) = victim.filter(|state| sums[&state.client] > 0).cloned() else {
            return false;
        };
        let (client, bytes) = (victim.client, sums[&victim.client]);
        warn!("closed a TCP connection from {client}, which had {bytes} bytes of replies to read");
        self.evict(open, &victim);
        true
    }

    fn evict(&self, open: &mut Open, victim: &ConnectionState) {
        open.remove(&victim.id);
        self.account(victim, Backlog::discard);
        victim.evicted.notify_one();
        GLOBAL.evicted_connections.inc();
    }
}

fn sum_by_client(
    open: &Open,
    amount: impl Fn(&ConnectionState) -> usize,
) -> HashMap<IpAddr, usize> {
    let mut sums = HashMap::default();
    open.values().for_each(|state| *sums.entry(state.client).or_default() += amount(state));
    sums
}

impl ConnectionSlot<'_> {
    /// Marks the connection as used. Only whole queries count, so that dribbling bytes does not keep a slot.
    pub fn note_query(&self) {
        self.state.last_query.store(self.connections.clock.fetch_add(1, Relaxed), Relaxed);
    }

    pub fn edit_backlog<T>(&self, edit: impl FnOnce(&mut Backlog) -> T) -> T {
        self.connections.edit_backlog(&self.state, edit)
    }

    pub async fn evicted(&self) {
        self.state.evicted.notified().await;
    }
}

impl Drop for ConnectionSlot<'_> {
    fn drop(&mut self) {
        self.connections.account(&self.state, Backlog::discard);
        self.connections.open.lock().remove(&self.state.id);
    }
}
