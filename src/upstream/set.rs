//! A forwarder's upstreams, which change with a resolv.conf or a host name, and the order to try them in.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::policy::{Client, HasStanding};
use super::{Dial, HealthState, Plan, Selection, Target, Upstream, UpstreamAddress};
use crate::cache::Cache;
use crate::wire::NameRef;

pub(super) struct UpstreamSet {
    pub plan: Arc<Plan>,
    dial: Dial,
    /// What each target stands for at present.
    addresses: Mutex<Vec<Vec<UpstreamAddress>>>,
    upstreams: ArcSwap<Vec<Arc<Upstream>>>,
    turn: AtomicUsize,
    first_lookups: TaskTracker,
    /// The caches that hold these upstreams' answers. During a reload there are two.
    caches: Mutex<Vec<Weak<Cache>>>,
}

/// Held until a host name has been looked up once, with or without success.
pub(super) type FirstLookup = TaskTrackerToken;

impl UpstreamSet {
    pub fn new(plan: Arc<Plan>, dial: Dial) -> Self {
        let addresses = plan.settings.targets.iter().map(|target| match target {
            Target::Address(address) => vec![address.clone()],
            _ => Vec::new(),
        });
        let addresses = Mutex::new(addresses.collect());
        let first_lookups = TaskTracker::new();
        first_lookups.close();
        let (upstreams, turn, caches) = Default::default();
        let set = Self { plan, dial, addresses, upstreams, turn, first_lookups, caches };
        set.rebuild(&set.addresses.lock());
        set
    }

    pub fn current(&self) -> Arc<Vec<Arc<Upstream>>> {
        self.upstreams.load_full()
    }

    pub fn begin_first_lookup(&self) -> FirstLookup {
        self.first_lookups.token()
    }

    /// Like [`Self::current`], but if there is no upstream yet, waits up to `read_timeout` for the first lookups.
    pub async fn ready(&self) -> Arc<Vec<Arc<Upstream>>> {
        let upstreams = self.current();
        if !upstreams.is_empty() {
            return upstreams;
        }
        let patience = self.plan.settings.read_timeout;
        let _ = Box::pin(tokio::time::timeout(patience, self.first_lookups.wait())).await;
        self.current()
    }

    pub fn flush_on_change(&self, cache: &Arc<Cache>) {
        let mut caches = self.caches.lock();
        caches.retain(|known| known.upgrade().is_some_and(|known| !Arc::ptr_eq(&known, cache)));
        caches.push(Arc::downgrade(cache));
    }

    /// Replaces a target's addresses, and returns the old ones.
    pub fn set_target(
        &self,
        target: usize,
        addresses: Vec<UpstreamAddress>,
    ) -> Vec<UpstreamAddress> {
        let mut all = self.addresses.lock();
        let before = std::mem::replace(&mut all[target], addresses);
        self.rebuild(&all);
        // Only a changed resolv.conf flushes the caches. A host name's new addresses are still the same upstream.
        if before != all[target]
            && matches!(self.plan.settings.targets[target], Target::ResolvConf(_))
        {
            let caches = self.caches.lock().clone();
            caches.iter().filter_map(Weak::upgrade).for_each(|it| _ = it.flush(NameRef::ROOT));
        }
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
                    Upstream::new(address.clone(), self.plan.clone(), &self.dial)
                }));
            }
        }
        upstreams.iter().for_each(|upstream| upstream.link.share_among(upstreams.len()));
        let upstreams = Arc::new(upstreams);
        self.upstreams.store(upstreams.clone());
        // Last, so that a query whose upstreams are removed finds the new ones.
        let is_removed = |old: &&Arc<Upstream>| upstreams.iter().all(|new| !Arc::ptr_eq(old, new));
        before.iter().filter(is_removed).for_each(|upstream| upstream.mark_removed());
    }

    /// Orders the upstreams by the selection policy, with unhealthy ones last and looping ones left out.
    pub fn order<'a>(
        &self,
        upstreams: &'a [Arc<Upstream>],
        client: &Client,
    ) -> SmallVec<[&'a Arc<Upstream>; 4]> {
        let mut order: SmallVec<_> =
            upstreams.iter().filter(|upstream| upstream.state() != HealthState::Looping).collect();
        let count = order.len();
        if count < 2 {
            return order;
        }
        // The sort keys are cached, since an upstream's state may change during the sort.
        match self.plan.settings.selection {
            Selection::Random => fastrand::shuffle(&mut order),
            Selection::RoundRobin => {
                order.rotate_left(self.turn.fetch_add(1, Ordering::Relaxed) % count)
            }
            Selection::Sequential => {
                // A mere suspect keeps its place.
                order.sort_by_cached_key(|upstream| {
                    upstream.standing(|it| it.health.is_gone_for(client))
                });
                return order;
            }
        }
        if order.iter().any(|upstream| upstream.state() != HealthState::Healthy) {
            order.sort_by_cached_key(|upstream| upstream.state());
        }
        order
    }
}
