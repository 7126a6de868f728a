//! Carries what the watches find to the feed, the log and the state file.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::{info, warn};

use super::inventory::{Change, Inventory};
use super::scope::Scope;
use super::state::{self, State};
use crate::source::ClusterWatch;
use crate::source::Feed;
use crate::wire::Name;

#[derive(PartialEq, Eq)]
pub enum Health {
    Starting,
    Watching,
    Failing(String),
}

pub struct Publisher {
    feed: Arc<Feed>,
    inventory: Mutex<Inventory>,
    health: Mutex<BTreeMap<Scope, Health>>,
    logged_faults: Mutex<BTreeSet<String>>,
    states: watch::Sender<Option<State>>,
}

impl Publisher {
    pub fn new(settings: &ClusterWatch, feed: Arc<Feed>, inherited: Option<State>) -> Self {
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
        let health = Scope::all(settings).into_iter().map(|scope| (scope, Health::Starting));
        Self {
            feed,
            inventory: Mutex::new(inventory),
            health: Mutex::new(health.collect()),
            logged_faults: Mutex::default(),
            states: watch::Sender::new(None),
        }
    }

    pub fn state_for(&self, settings: &ClusterWatch) -> Option<State> {
        let inventory = self.inventory.lock();
        inventory.state().filter(|_| inventory.is_same_cluster(settings))
    }

    pub fn states(&self) -> watch::Receiver<Option<State>> {
        self.states.subscribe()
    }

    pub fn apiserver_addresses(&self) -> Vec<SocketAddr> {
        self.inventory.lock().apiserver_addresses()
    }

    pub fn cluster(&self) -> Option<Name> {
        self.inventory.lock().cluster().cloned()
    }

    pub fn set_cluster(&self, cluster: Option<Name>) {
        self.update(|inventory| inventory.set_cluster(cluster));
        self.report(&self.health.lock());
    }

    pub fn apply(&self, scope: &Scope, change: Change) {
        self.update(|inventory| inventory.apply(scope, change));
    }

    fn update(&self, change: impl FnOnce(&mut Inventory)) {
        let mut inventory = self.inventory.lock();
        change(&mut inventory);
        self.feed.publish(inventory.snapshot());

        let faults = inventory.faults();
        let mut logged = self.logged_faults.lock();
        faults.difference(&logged).for_each(|fault| warn!("{fault}"));
        *logged = faults;

        if self.states.receiver_count() > 0 {
            self.states.send_replace(inventory.state());
        }
    }

    pub fn is_watching(&self) -> bool {
        self.health.lock().values().any(|health| *health == Health::Watching)
    }

    pub fn set_health(&self, scope: &Scope, health: Health) {
        let mut all = self.health.lock();
        // An outage fails every watch in the same words, again and again: say them once.
        if let Health::Failing(cause) = &health
            && !all.values().any(|known| *known == health)
        {
            warn!("{cause}; retrying, and serving the last records meanwhile");
        }
        all.insert(scope.clone(), health);
        self.report(&all);
    }

    fn report(&self, all: &BTreeMap<Scope, Health>) {
        let cause = all.values().find_map(|health| match health {
            Health::Failing(cause) => Some(cause),
            _ => None,
        });
        let snapshot = self.feed.snapshot();
        if let Some(cause) = cause {
            self.feed.set_trouble(cause);
        } else if all.values().any(|health| *health == Health::Starting) {
            self.feed.set_trouble("waiting for the API server");
        } else if !snapshot.complete {
            self.feed.set_trouble("waiting for the cluster's name");
        } else if self.feed.set_synced() {
            let (source, count) = (&self.feed.label, snapshot.records.len());
            info!("endpoints from {source} are in sync; records: {count}");
        }
    }
}
