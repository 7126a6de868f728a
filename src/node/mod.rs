//! The node's network: our addresses, and the rules that bring pods' queries to us.

mod addresses;
mod error;
mod monitor;
pub mod netlink;
mod nftables;
mod preflight;
pub mod probe;
mod routing;
mod rules;
mod setup;
mod watch;

use std::fmt;
use std::net::IpAddr;

pub use error::Error;
pub use monitor::AddressMonitor;
pub use setup::{Plan, Setup};
pub use watch::watch;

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
