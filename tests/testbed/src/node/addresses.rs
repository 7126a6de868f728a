//! The addresses of a cluster and of its nodes, in both IP families.

use super::network::CLUSTER_DNS_V6;
use super::{CLUSTER_DNS, NAME, NODE_IP, SECOND_NAME, UPSTREAM};

/// An IPv4 address or range, and its IPv6 counterpart.
pub(super) type Pair = [&'static str; 2];

pub(super) const API_SERVER: Pair = ["192.0.2.1", "2001:db8::1"];
pub(super) const RESOLVER: Pair = [UPSTREAM, "2001:db8::53"];
pub(super) const PODS: Pair = ["203.0.113.0/24", "2001:db8:1::/48"];
pub(super) const SERVICES: Pair = ["198.51.100.0/24", "2001:db8:5::/112"];
pub(super) const KUBERNETES_SERVICE: Pair = ["198.51.100.1", "2001:db8:5::1"];

/// The IP families of a cluster.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Stack {
    #[default]
    Ipv4,
    Ipv6,
    /// IPv4 is the primary family.
    Dual,
}

impl Stack {
    /// The addresses for the `kube-dns` Service. The kubelet gives pods the first.
    pub fn cluster_dns(self) -> Vec<&'static str> {
        self.all([CLUSTER_DNS, CLUSTER_DNS_V6])
    }

    /// The nodes' own resolver.
    pub fn upstream(self) -> &'static str {
        self.primary(RESOLVER)
    }

    pub(super) fn all<T>(self, [v4, v6]: [T; 2]) -> Vec<T> {
        match self {
            Self::Ipv4 => vec![v4],
            Self::Ipv6 => vec![v6],
            Self::Dual => vec![v4, v6],
        }
    }

    pub(super) fn primary(self, pair: Pair) -> &'static str {
        self.all(pair)[0]
    }

    /// As Kubernetes's flags take it.
    pub(super) fn list(self, pair: Pair) -> String {
        self.all(pair).join(",")
    }
}

pub(super) struct Host {
    pub name: &'static str,
    pub address: Pair,
    pub pods: Pair,
}

pub(super) const FIRST: Host = Host {
    name: NAME,
    address: [NODE_IP, "2001:db8::10"],
    pods: ["203.0.113.0/25", "2001:db8:1:1::/64"],
};

pub(super) const SECOND: Host = Host {
    name: SECOND_NAME,
    address: ["192.0.2.11", "2001:db8::11"],
    pods: ["203.0.113.128/25", "2001:db8:1:2::/64"],
};
