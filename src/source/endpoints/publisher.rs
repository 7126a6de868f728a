//! Carries what the watches find to the feed, the log and the state file.
//!
//! Building a table takes as long for one changed slice as for many, so updates queue up, and are
//! applied in batches away from the thread that serves the probes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

use super::inventory::Inventory;
use super::scope::WatchScope;
use super::slice::Slice;
use super::state::{self, State};
use crate::cluster::{Change, KnownEndpoints, Subscriber, WatchState};
use crate::source::{ClusterWatch, Feed};
use crate::tasks::unblock;
use crate::wire::Name;

/// With this many updates waiting, the watches wait too.
const QUEUE_LENGTH: usize = 4096;

/// An event from a watch. States share the queue with slices, so that "in sync" never comes before the records.
pub enum Update {
    Slices(Arc<WatchScope>, Change<Slice>),
    Watch(Arc<WatchScope>, WatchState),
    Cluster(Option<Name>),
}

/// Queues what one scope's watch finds.
pub struct ScopeSlices {
    pub scope: Arc<WatchScope>,
    pub publisher: Arc<Publisher>,
}

impl Subscriber for ScopeSlices {
    type Object = EndpointSlice;
    type Kept = Slice;

    async fn apply(&self, change: Change<Slice>) {
        self.publisher.send(Update::Slices(self.scope.clone(), change)).await;
    }

    async fn set_state(&self, state: WatchState) {
        self.publisher.send(Update::Watch(self.scope.clone(), state)).await;
    }
}

pub struct Publisher {
    feed: Arc<Feed>,
    queue: mpsc::Sender<Update>,
    inventory: Mutex<Inventory>,
    watches: Mutex<BTreeMap<WatchScope, WatchState>>,
    logged_faults: Mutex<BTreeSet<String>>,
    states: watch::Sender<Option<Arc<State>>>,
}

impl KnownEndpoints for Publisher {
    fn names(&self) -> Vec<Name> {
        self.inventory.lock().apiserver_names()
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.inventory.lock().apiserver_addresses()
    }
}

impl Publisher {
    /// Returns the publisher, and the task that applies its updates.
    pub fn new(
        settings: &ClusterWatch,
        feed: Arc<Feed>,
        inherited: Option<State>,
    ) -> (Arc<Self>, impl Future<Output = ()> + use<>) {
        let mut inventory = Inventory::new(settings);
        let mut changed = SystemTime::now();
        feed.set_trouble("waiting for the API server");
        if let Some(state) = inherited {
            inventory.restore(state);
        } else if let Some(path) = &settings.state {
            match state::load(path, settings.cluster.as_ref()) {
                Ok(Some((state, written))) => {
                    info!("serving the state file {} until the API server answers", path.display());
                    inventory.restore(state);
                    changed = written;
                }
                Ok(None) => {}
                Err(error) => warn!("ignoring the state file {}: {error}", path.display()),
            }
        }
        feed.publish_as_of(inventory.snapshot(), changed);
        let watches =
            WatchScope::all(settings).into_iter().map(|scope| (scope, WatchState::Starting));
        let (queue, updates) = mpsc::channel(QUEUE_LENGTH);
        let publisher = Arc::new(Self {
            feed,
            queue,
            inventory: Mutex::new(inventory),
            watches: Mutex::new(watches.collect()),
            logged_faults: Mutex::default(),
            states: watch::Sender::new(None),
        });
        (publisher.clone(), publisher.apply_all(updates))
    }

    pub fn state_for(&self, settings: &ClusterWatch) -> Option<State> {
        let inventory = self.inventory.lock();
        inventory.state().filter(|_| inventory.is_same_cluster(settings))
    }

    pub fn states(&self) -> watch::Receiver<Option<Arc<State>>> {
        self.states.subscribe()
    }

    pub fn cluster(&self) -> Option<Name> {
        self.inventory.lock().cluster().cloned()
    }

    pub async fn send(&self, update: Update) {
        // The receiver is dropped only when the whole source is.
        let _ = self.queue.send(update).await;
    }

    async fn apply_all(self: Arc<Self>, mut updates: mpsc::Receiver<Update>) {
        let mut batch = Vec::new();
        while updates.recv_many(&mut batch, QUEUE_LENGTH).await > 0 {
            let (publisher, batch) = (self.clone(), std::mem::take(&mut batch));
            unblock(move || publisher.apply(batch)).await;
        }
    }

    fn apply(&self, batch: Vec<Update>) {
        let mut inventory = self.inventory.lock();
        let has_changes = batch.iter().any(|update| !matches!(update, Update::Watch(..)));
        let mut watch_states = Vec::new();
        for update in batch {
            match update {
                Update::Slices(scope, change) => inventory.apply(&scope, change),
                Update::Cluster(cluster) => inventory.set_cluster(cluster),
                Update::Watch(scope, state) => watch_states.push((scope, state)),
            }
        }
        if has_changes {
            self.publish(&inventory);
        }
        watch_states.into_iter().for_each(|(scope, state)| self.set_watch_state(&scope, state));
        self.report(&self.watches.lock());
    }

    fn publish(&self, inventory: &Inventory) {
        self.feed.publish(inventory.snapshot());

        let faults = inventory.faults();
        let mut logged = self.logged_faults.lock();
        faults.difference(&logged).for_each(|fault| warn!("{fault}"));
        *logged = faults;

        if self.states.receiver_count() > 0 {
            self.states.send_replace(inventory.state().map(Arc::new));
        }
    }

    pub fn is_watching(&self) -> bool {
        self.watches.lock().values().any(|state| *state == WatchState::Watching)
    }

    fn set_watch_state(&self, scope: &WatchScope, state: WatchState) {
        let mut all = self.watches.lock();
        // An outage fails every watch in the same words, again and again: say them once.
        if let WatchState::Failing(cause) = &state
            && !all.values().any(|known| *known == state)
        {
            warn!("{cause}; retrying, and serving the last records meanwhile");
        }
        all.insert(scope.clone(), state);
    }

    fn report(&self, all: &BTreeMap<WatchScope, WatchState>) {
        let cause = all.values().find_map(|state| match state {
            WatchState::Failing(cause) => Some(cause),
            _ => None,
        });
        let snapshot = self.feed.snapshot();
        if let Some(cause) = cause {
            self.feed.set_trouble(cause);
        } else if all.values().any(|state| *state == WatchState::Starting) {
            self.feed.set_trouble("waiting for the API server");
        } else if !snapshot.complete {
            self.feed.set_trouble("waiting for the cluster's name");
        } else if self.feed.set_synced() {
            let (source, count) = (&self.feed.label, snapshot.records.len());
            info!("endpoints from {source} are in sync; records: {count}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ThreadId};

    use super::*;
    use crate::source::endpoints::scope::SliceSelection;
    use crate::source::{Dependent, SourceKind};

    /// The thread of each table build.
    #[derive(Default)]
    struct Builds(Mutex<Vec<ThreadId>>);

    impl Dependent for Builds {
        fn refresh(&self) {
            self.0.lock().push(thread::current().id());
        }
    }

    #[tokio::test]
    async fn events_that_wait_cost_one_table_on_another_thread() {
        let settings = ClusterWatch {
            cluster: "demo.k8s.local".parse().ok(),
            namespaces: ["kube-system".into()].into(),
            apiserver: Vec::new(),
            services: Vec::new(),
            kubeconfig: None,
            state: None,
        };
        let feed = Feed::new(SourceKind::Endpoints, String::new());
        let (publisher, publishing) = Publisher::new(&settings, feed.clone(), None);
        let builds = Arc::new(Builds::default());
        feed.subscribe(Arc::<Builds>::downgrade(&builds));

        let scope =
            WatchScope { namespace: "kube-system".into(), select: SliceSelection::Labelled };
        for name in (0..300).map(|number| format!("s{number}")) {
            let (label, ready) = (Some(name.clone()), [[192, 0, 2, 1].into()].into());
            let change = Change::Applied(Slice { name, label, ready, ..Slice::default() });
            publisher.send(Update::Slices(scope.clone().into(), change)).await;
        }
        let mut states = publisher.states();
        tokio::spawn(publishing);
        states.changed().await.unwrap();

        assert_eq!(feed.snapshot().records.len(), 300);
        assert!(matches!(builds.0.lock()[..], [builder] if builder != thread::current().id()));
    }
}
