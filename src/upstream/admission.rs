//! A bound on waiting queries that clients share fairly.
//!
//! One client may take every place while nobody else wants one. Once all are taken, a client that holds
//! fewer gets the oldest place of the client that holds the most.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tracing::warn;

use crate::metrics::GLOBAL;

pub(super) struct Admission {
    limit: usize,
    /// What the log calls the limit.
    title: &'static str,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    taken: usize,
    next_id: u64,
    clients: HashMap<IpAddr, Holder>,
}

#[derive(Default)]
struct Holder {
    taken: usize,
    /// Oldest first.
    grants: BTreeMap<u64, Grant>,
}

struct Grant {
    places: usize,
    /// Dropped to tell the query that its places are gone.
    _revoke: oneshot::Sender<()>,
}

/// One query's places, given back when dropped.
pub(super) struct Permit {
    admission: Arc<Admission>,
    client: IpAddr,
    id: u64,
    revoked: oneshot::Receiver<()>,
    /// How many places its client held before.
    pub others_held: usize,
}

impl Admission {
    pub fn new(limit: usize, title: &'static str) -> Arc<Self> {
        Arc::new(Self { limit, title, state: Mutex::default() })
    }

    pub fn taken(&self) -> usize {
        self.state.lock().taken
    }

    /// Returns `None` if the limit is reached and no other client holds more. A refusal is counted and logged.
    pub fn admit(self: &Arc<Self>, client: IpAddr, places: usize) -> Option<Permit> {
        let places = places.min(self.limit);
        let mut state = self.state.lock();
        let others_held = state.clients.get(&client).map_or(0, |holder| holder.taken);
        if !state.can_make_room(self.limit - places, others_held + places) {
            drop(state);
            self.note_refusal(client);
            return None;
        }
        while state.taken + places > self.limit {
            let (&other, holder) = state.clients.iter().max_by_key(|(ip, it)| (it.taken, *ip))?;
            let oldest = *holder.grants.keys().next()?;
            state.release(other, oldest);
        }
        let (_revoke, revoked) = oneshot::channel();
        let id = state.next_id;
        state.next_id += 1;
        state.taken += places;
        let holder = state.clients.entry(client).or_default();
        holder.taken += places;
        holder.grants.insert(id, Grant { places, _revoke });
        Some(Permit { admission: self.clone(), client, id, revoked, others_held })
    }

    fn note_refusal(&self, client: IpAddr) {
        GLOBAL.concurrency_rejects.inc();
        let Self { title, limit, .. } = self;
        warn!("refused a query from {client}, which has its share of {title} ({limit})");
    }
}

impl State {
    /// Whether the clients that hold more than `share` can give up enough to leave only `goal` places taken.
    fn can_make_room(&self, goal: usize, share: usize) -> bool {
        let mut taken = self.taken;
        taken <= goal
            || self.clients.values().any(|holder| {
                let mut held = holder.taken;
                holder
                    .grants
                    .values()
                    .map_while(|grant| {
                        (held > share).then(|| {
                            held -= grant.places;
                            grant.places
                        })
                    })
                    .any(|places| {
                        taken -= places;
                        taken <= goal
                    })
            })
    }

    fn release(&mut self, client: IpAddr, id: u64) {
        let Some(holder) = self.clients.get_mut(&client) else { return };
        let Some(grant) = holder.grants.remove(&id) else { return };
        holder.taken -= grant.places;
        self.taken -= grant.places;
        if holder.grants.is_empty() {
            self.clients.remove(&client);
        }
    }
}

impl Permit {
    /// Runs `work`, unless the places go to another client first. That counts as a refusal.
    pub async fn run<F: Future + Unpin>(mut self, work: F) -> Option<F::Output> {
        tokio::select! {
            biased;
            output = work => Some(output),
            _ = &mut self.revoked => {
                self.admission.note_refusal(self.client);
                None
            }
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        // Closed first, or the release would wake the task that is dropping this permit.
        self.revoked.close();
        self.admission.state.lock().release(self.client, self.id);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn take(admission: &Arc<Admission>, client: u8, tries: usize) -> Vec<Permit> {
        (0..tries).filter_map(|_| admission.admit([192, 0, 2, client].into(), 1)).collect()
    }

    fn revoked(permits: Vec<Permit>) -> Vec<bool> {
        let is_revoked = |it: Permit| it.run(std::future::pending::<()>()).now_or_never().is_some();
        permits.into_iter().map(is_revoked).collect()
    }

    #[test]
    fn a_lone_client_takes_all_and_gives_its_oldest_up_to_an_equal_share() {
        let admission = Admission::new(6, "test");
        let first = take(&admission, 1, 10);
        let second = take(&admission, 2, 10);
        assert_eq!((first.len(), second.len(), admission.taken()), (6, 3, 6));
        assert!(take(&admission, 1, 1).is_empty());
        assert_eq!(revoked(first), [true, true, true, false, false, false]);
        assert_eq!(revoked(second), [false; 3]);
        assert_eq!((admission.taken(), admission.state.lock().clients.len()), (0, 0));
    }

    #[test]
    fn a_query_that_is_refused_displaces_none() {
        let admission = Admission::new(8, "test");
        let (first, _second) = (take(&admission, 1, 5), take(&admission, 2, 3));
        assert!(admission.admit([192, 0, 2, 3].into(), 4).is_none());
        assert_eq!(revoked(first), [false; 5]);
    }

    #[test]
    fn a_large_query_takes_several_places_but_never_more_than_there_are() {
        let admission = Admission::new(6, "test");
        let large = admission.admit([192, 0, 2, 1].into(), 16).unwrap();
        assert_eq!(admission.taken(), 6);
        let small = take(&admission, 2, 1);
        assert_eq!((small.len(), admission.taken(), revoked(vec![large])), (1, 1, vec![true]));
    }
}
