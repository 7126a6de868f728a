//! What the core knows of the cluster's DNS.

use std::collections::BTreeMap;
use std::net::SocketAddr;

#[derive(Debug, Default, Clone, PartialEq)]
pub struct ClusterDns {
    /// The addresses that pods are told to ask.
    pub addresses: Vec<SocketAddr>,
    /// For each replica, others that the network could have chosen for this node in its place.
    pub alternatives: BTreeMap<SocketAddr, Vec<SocketAddr>>,
    /// Set only if the API server has confirmed it.
    pub has_no_ready_endpoint: bool,
    /// The Service's namespace, if it is known.
    pub namespace: Option<String>,
}

impl ClusterDns {
    /// Under socket load balancing, a pod's query has a replica's address already as it leaves the pod.
    pub fn is_replica(&self, server: SocketAddr) -> bool {
        self.alternatives.contains_key(&server)
    }

    pub fn address_like(&self, other: SocketAddr) -> Option<SocketAddr> {
        self.addresses.iter().copied().find(|it| it.is_ipv4() == other.is_ipv4())
    }
}
