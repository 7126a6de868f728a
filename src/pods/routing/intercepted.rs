//! The cluster's DNS, as `--intercept` names it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::cluster::{ServiceName, ServiceState, ServiceWatch};
use crate::node::DNS_PORT;
use crate::pipeline::{Pipeline, Router};
use crate::pods::core::ClusterDns;
use crate::upstream::Forwarder;

/// A retry chooses among this many other replicas at most.
const MAX_ALTERNATIVES: usize = 8;

/// The cluster's DNS at all of its addresses. Empty without `--intercept`.
#[derive(Clone, Default)]
pub struct Intercepted {
    pub given: Vec<IpAddr>,
    pub service: Option<Arc<ServiceWatch>>,
}

impl Intercepted {
    pub fn is_empty(&self) -> bool {
        self.given.is_empty() && self.service.is_none()
    }

    pub fn service_name(&self) -> Option<&ServiceName> {
        self.service.as_deref().map(ServiceWatch::name)
    }

    /// The addresses that pods are told to ask.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let mut all: Vec<_> = self.given.iter().map(|&ip| SocketAddr::new(ip, DNS_PORT)).collect();
        all.extend(self.service.iter().flat_map(|it| it.current().addresses));
        all.sort();
        all.dedup();
        all
    }

    /// The routers that need a socket, which are those that are not on an intercepted address.
    pub fn with_sockets(&self, pipeline: &Pipeline) -> Vec<Arc<Router>> {
        let addresses = self.addresses();
        let is_ours =
            |router: &&Arc<Router>| addresses.iter().all(|it| it.ip() != router.address.ip());
        pipeline.routers.iter().filter(is_ours).cloned().collect()
    }

    pub(in crate::pods) fn cluster_dns(&self) -> ClusterDns {
        let mut cluster = ClusterDns { addresses: self.addresses(), ..ClusterDns::default() };
        let Some(service) = &self.service else { return cluster };
        let view = service.current();
        for asked in view.endpoints.iter().map(|it| it.address) {
            let mut others = view.alternatives(asked);
            // Start after the asked replica, so that dead replicas' load does not always go to the same few.
            others.sort_by_key(|it| (*it < asked, *it));
            others.truncate(MAX_ALTERNATIVES);
            cluster.alternatives.insert(asked, others);
        }
        cluster.has_no_ready_endpoint =
            view.state == ServiceState::Synced && !view.endpoints.iter().any(|it| it.is_ready);
        cluster.namespace = Some(service.name().namespace.clone());
        cluster
    }

    /// Whether `forwarder` asks only the cluster's DNS. A Service counts as that until it is known to be another, since
    /// pods are then no worse off than without the cache.
    pub fn is_all_of(&self, forwarder: &Forwarder) -> bool {
        if let Some(service) = &forwarder.service {
            let mut ips = service.current().ips();
            ips.extend(service.name().address_in_environment());
            let is_unknown = ips.is_empty() && !self.is_empty();
            if is_unknown
                || Some(service.name()) == self.service_name()
                || ips.iter().any(|ip| self.given.contains(ip))
            {
                return true;
            }
        }
        let mut known = self.addresses();
        known
            .extend(self.service.iter().flat_map(|it| it.current().endpoints).map(|it| it.address));
        let upstreams = forwarder.upstreams();
        !upstreams.is_empty()
            && upstreams.iter().all(|it| !it.address.tls && known.contains(&it.address.socket))
    }

    /// A mistake in the flags, once the API server has shown it.
    pub fn mistake(&self) -> Option<String> {
        let service = self.service.as_ref()?;
        let (name, view) = (service.name(), service.current());
        let ips = view.ips();
        let wrong =
            self.given.iter().find(|ip| view.state == ServiceState::Synced && !ips.contains(ip))?;
        let right: Vec<_> = ips.iter().map(IpAddr::to_string).collect();
        Some(format!(
            "--intercept {wrong} is not an address of {name}, which has {}",
            right.join(" and ")
        ))
    }

    /// Whether nothing says where the cluster's DNS is, and waiting will not help.
    pub fn is_missing(&self) -> bool {
        let state = self.service.as_ref().map(|it| it.current().state);
        self.given.is_empty() && state == Some(ServiceState::NoSuchService)
    }

    pub fn trouble(&self) -> Option<String> {
        let service = self.service.as_ref()?;
        let (name, view) = (service.name(), service.current());
        match &view.state {
            ServiceState::Waiting => Some(format!("the Service {name} has not been read yet")),
            ServiceState::NoSuchService => Some(format!("there is no Service {name}")),
            ServiceState::Trouble(cause) => {
                Some(format!("cannot watch the Service {name}: {cause}"))
            }
            ServiceState::Synced if view.addresses.is_empty() => {
                Some(format!("the Service {name} has no cluster IP with a UDP port"))
            }
            ServiceState::Synced => None,
        }
    }
}
