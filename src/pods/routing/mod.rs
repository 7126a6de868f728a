//! Works out from the Corefile and the cluster which addresses and names the program must know.

mod intercepted;
mod view;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

pub use intercepted::Intercepted;
pub use view::{RoutePlan, View};

use super::core::ClusterDns;
use super::kernel::layout::{NameKey, ServerView, ViewId};
use crate::corefile::overlap;
use crate::node;
use crate::pipeline::{Pipeline, Router};
use crate::upstream::Forwarder;
use crate::zone::ZonePattern;

/// What a Corefile says about pods' queries. While it stands, so do the entries that were made under it.
#[derive(Default)]
pub struct Views {
    pub pipeline: Arc<Pipeline>,
    /// For each router, the view of its socket and then the intercepted one.
    all: Vec<Arc<View>>,
    /// For each forwarder, whether it asks only the intercepted server.
    is_for_cluster: Vec<bool>,
    /// The zones and prefixes, each with whether its names are handed to the server.
    pub names: BTreeMap<NameKey, bool>,
}

/// Where pods' queries go.
#[derive(Default, Clone, PartialEq)]
pub struct Addresses {
    pub servers: BTreeMap<SocketAddr, ServerView>,
    pub cluster: ClusterDns,
}

fn are_for_cluster(pipeline: &Pipeline, intercepted: &Intercepted) -> Vec<bool> {
    pipeline.forwarders().map(|it| intercepted.is_all_of(it)).collect()
}

impl Views {
    pub fn new(pipeline: Arc<Pipeline>, intercepted: &Intercepted) -> Self {
        let is_for_cluster = are_for_cluster(&pipeline, intercepted);
        let both = |router| [None, Some(intercepted)].map(|it| View::new(router, &pipeline, it));
        let all: Vec<_> = pipeline.routers.iter().flat_map(both).map(Arc::new).collect();
        let mut names = BTreeMap::new();
        for (id, view) in (0..=u8::MAX).map(ViewId).zip(&all) {
            for (pattern, is_taken) in view.patterns() {
                let key = match &pattern {
                    ZonePattern::Zone(zone) => NameKey::zone(id, zone.view()),
                    ZonePattern::Prefix(prefix) => NameKey::prefix(id, prefix.view()),
                };
                *names.entry(key).or_default() |= is_taken;
            }
        }
        Self { pipeline, all, is_for_cluster, names }
    }

    /// A forwarder's upstreams change with a Service or a resolv.conf.
    pub fn are_outdated(&self, intercepted: &Intercepted) -> bool {
        self.is_for_cluster != are_for_cluster(&self.pipeline, intercepted)
    }

    pub fn get(&self, id: ViewId) -> Option<&Arc<View>> {
        self.all.get(usize::from(id.0))
    }

    /// A forwarder that asks the intercepted server. Its upstreams show the replicas in `status` and the metrics.
    pub fn cluster_forwarder(&self) -> Option<&Arc<Forwarder>> {
        self.pipeline.forwarders().zip(&self.is_for_cluster).find(|it| *it.1).map(|it| it.0)
    }

    /// `fallen_back` are this server's addresses whose queries the packet rules send to the intercepted server for now.
    pub fn addresses(
        &self,
        intercepted: &Intercepted,
        cluster: ClusterDns,
        fallen_back: &[SocketAddr],
    ) -> Addresses {
        let mut servers = BTreeMap::new();
        for router in intercepted.with_sockets(&self.pipeline) {
            let addresses = node::reachable_by_pods(router.address).into_iter();
            let view = |it| self.view_at(it, fallen_back.contains(&it));
            servers.extend(addresses.filter_map(|it| Some((it, view(it)?))));
        }
        let addresses = cluster.addresses.iter();
        let served: Vec<_> =
            addresses.filter_map(|&it| Some((it, self.view_at(it, true)?))).collect();
        for &replica in cluster.alternatives.keys() {
            let of_family = served.iter().find(|(it, _)| it.is_ipv4() == replica.is_ipv4());
            servers.extend(of_family.map(|&(_, view)| (replica, view)));
        }
        servers.extend(served);
        Addresses { servers, cluster }
    }

    fn view_at(&self, address: SocketAddr, is_intercepted: bool) -> Option<ServerView> {
        let find = |is_wanted: &dyn Fn(&Router) -> bool| {
            self.all
                .iter()
                .position(|it| it.is_intercepted == is_intercepted && is_wanted(&it.router))
        };
        let index = find(&|router| router.address == address)
            .or_else(|| find(&|router| overlap(router.address, address)))?;
        Some(ServerView { id: ViewId(index.try_into().ok()?), is_intercepted })
    }
}
