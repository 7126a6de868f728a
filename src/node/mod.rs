//! The node's network: the server's addresses, and the rules by which they fall back to the cluster's DNS.

mod addresses;
pub mod cni;
mod error;
mod monitor;
pub mod netlink;
mod nftables;
mod preflight;
pub mod probe;
mod rules;
mod setup;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

pub use error::Error;
pub use monitor::AddressMonitor;
pub use rules::{Clients, LEASE_TIME};
pub use setup::Setup;

pub const DNS_PORT: u16 = 53;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Family {
    V4,
    V6,
}

impl Family {
    fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    fn address_bytes(self) -> u8 {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// The name of an interface that has this address.
pub fn interface_with(address: IpAddr) -> Option<String> {
    let interfaces = if_addrs::get_if_addrs().ok()?;
    interfaces.into_iter().find(|each| each.ip() == address).map(|each| each.name)
}

/// The addresses at which pods can ask a socket that is bound to `bound`.
pub fn reachable_by_pods(bound: SocketAddr) -> Vec<SocketAddr> {
    let ips = match bound.ip() {
        ip if !ip.is_unspecified() => vec![ip],
        _ => if_addrs::get_if_addrs().unwrap_or_default().iter().map(|each| each.ip()).collect(),
    };
    // A link-local IPv6 address is valid on one interface only.
    let is_routed = |ip: &IpAddr| {
        !ip.is_loopback() && !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
    };
    ips.into_iter().filter(is_routed).map(|ip| SocketAddr::new(ip, bound.port())).collect()
}
