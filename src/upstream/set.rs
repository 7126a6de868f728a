//! A forwarder's upstreams, which change with a resolv.conf or a host name, and the order to try them in.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tokio_rustls::TlsConnector;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Plan, Selection, Target, Upstream, UpstreamAddress};

pub(super) struct UpstreamSet {
    pub plan: Arc<Plan>,
    tls: Option<TlsConnector>,
    /// What each target stands for at present.
    addresses: Mutex<Vec<Vec<UpstreamAddress>>>,
    upstreams: ArcSwap<Vec<Arc<Upstream>>>,
    turn: AtomicUsize,
    first_lookups: TaskTracker,
}

/// Held until a host name has been looked up once, with or without success.
pub(super) type FirstLookup = TaskTrackerToken;

impl UpstreamSet {
    pub fn new(plan: Arc<Plan>, tls: Option<TlsConnector>) -> Self {
        let addresses = plan.settings.targets.iter().map(|target| match target {
            Target::Address(address) => vec![address.clone()],
            _ => Vec::new(),
        });
        let addresses = Mutex::new(addresses.collect());
        let first_lookups = TaskTracker::new();
        first_lookups.close();
        let (upstreams, turn) = Default::default();
        let set = Self { plan, tls, addresses, upstreams, turn, first_lookups };
        set.rebuild(&set.addresses.lock());
        set
    }

    pub fn current(&self) -> Arc<Vec<Arc<Upstream>>> {
        self.upstreams.load_full()
    }

    pub fn begin_first_lookup(&self) -> FirstLookup {
        self.first_lookups.token()
    }

    /// As [`Self::current`], but gives host names a moment if there is no upstream without them.
    pub async fn ready(&self) -> Arc<Vec<Arc<Upstream>>> {
        let upstreams = self.current();
        if !upstreams.is_empty() {
            return upstreams;
        }
        let patience = self.plan.settings.read_timeout;
        let _ = Box::pin(tokio::time::timeout(patience, self.first_lookups.wait())).await;
        self.current()
    }

    /// Gives what the target stood for before.
    pub fn set_target(
        &self,
        target: usize,
        addresses: Vec<UpstreamAddress>,
    ) -> Vec<UpstreamAddress> {
        let mut all = self.addresses.lock();
        let before = std::mem::replace(&mut all[target], addresses);
        self.rebuild(&all);
        before
    }

    /// An upstream that stays keeps its sockets and its health.
    fn rebuild(&self, addresses: &[Vec<UpstreamAddress>]) {
        let before = self.current();
        let mut upstreams: Vec<Arc<Upstream>> = Vec::new();
        for address in addresses.iter().flatten() {
            if upstreams.iter().all(|upstream| upstream.address != *address) {
                let known = before.iter().find(|upstream| upstream.address == *address).cloned();
                upstreams.push(known.unwrap_or_else(|| {
                    Upstream::new(address.clone(), self.plan.clone(), self.tls.clone())
                }));
            }
        }
        self.upstreams.store(Arc::new(upstreams));
    }

    /// Best state first, and by the policy among equals.
    pub fn order<'a>(&self, upstreams: &'a [Arc<Upstream>]) -> Vec<&'a Arc<Upstream>> {
        let mut order: Vec<_> = upstreams.iter().collect();
        if order.len() > 1 {
            match self.plan.settings.selection {
                Selection::Random => order.shuffle(&mut rand::rng()),
                Selection::RoundRobin => {
                    order.rotate_left(self.turn.fetch_add(1, Ordering::Relaxed) % upstreams.len())
                }
                Selection::Sequential => {}
            }
            // Read once each: a state may change while we sort.
            order.sort_by_cached_key(|upstream| upstream.state());
        }
        order
    }
}
