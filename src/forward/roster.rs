//! A forwarder's upstreams, which change when a resolv.conf does, and the order to try them in.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tokio_rustls::TlsConnector;

use super::{Plan, Upstream};
use crate::config::{Selection, Target, UpstreamAddress};

pub(super) struct Roster {
    plan: Arc<Plan>,
    tls: Option<TlsConnector>,
    /// What each target stands for at present.
    addresses: Mutex<Vec<Vec<UpstreamAddress>>>,
    upstreams: ArcSwap<Vec<Arc<Upstream>>>,
    turn: AtomicUsize,
}

impl Roster {
    pub fn new(plan: Arc<Plan>, tls: Option<TlsConnector>) -> Self {
        let addresses = plan.settings.targets.iter().map(|target| match target {
            Target::Address(address) => vec![*address],
            Target::ResolvConf(_) => Vec::new(),
        });
        let addresses = Mutex::new(addresses.collect());
        let roster =
            Self { plan, tls, addresses, upstreams: ArcSwap::default(), turn: AtomicUsize::new(0) };
        roster.rebuild(&roster.addresses.lock());
        roster
    }

    pub fn current(&self) -> Arc<Vec<Arc<Upstream>>> {
        self.upstreams.load_full()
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
                    Upstream::new(*address, self.plan.clone(), self.tls.clone())
                }));
            }
        }
        self.upstreams.store(Arc::new(upstreams));
    }

    /// Best standing first, and by the policy among equals.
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
            // Read once each: a standing may change while we sort.
            order.sort_by_cached_key(|upstream| upstream.standing());
        }
        order
    }
}
