//! `setup-node`: puts the DaemonSet's address on the node, or takes it off.

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;

use super::netlink::{Link, Netlink};
use super::privilege::{self, CapabilitySet};
use super::{Failure, Output};

const INTERFACE: &str = "sidecar-dns";
const LOOPBACK: &str = "lo";

#[derive(clap::Args)]
pub(super) struct SetupNode {
    /// Addresses for the dummy interface "sidecar-dns", or for "lo" if the kernel has no dummies
    #[arg(value_name = "ADDR", required = true, value_parser = parse_address)]
    addresses: Vec<IpAddr>,

    /// Remove the addresses, and the interface once it has none
    #[arg(long)]
    undo: bool,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot {action}: this needs root, or the NET_ADMIN capability")]
    NotPermitted { action: String },
    #[error("cannot {action}: {cause}")]
    Failed { action: String, cause: io::Error },
}

fn cannot<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Error {
    move |cause| {
        let (action, cause) = (action.into(), cause.into());
        match Errno::from_io_error(&cause) {
            Some(Errno::PERM) => Error::NotPermitted { action },
            _ => Error::Failed { action, cause },
        }
    }
}

fn parse_address(text: &str) -> Result<IpAddr, &'static str> {
    let address: IpAddr = text.parse().map_err(|_| "not an IP address without port or prefix")?;
    let address = address.to_canonical();
    let is_broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    if address.is_unspecified() || address.is_loopback() || address.is_multicast() || is_broadcast {
        return Err("pods cannot reach a server there; choose one such as 169.254.20.11");
    }
    if matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()) {
        return Err("IPv6 does not route link-local addresses; choose one in fd00::/8");
    }
    Ok(address)
}

impl SetupNode {
    /// Both directions may be repeated: every new pod runs this beside the old one.
    pub fn run(self) -> Result<Output, Failure> {
        privilege::raise(CapabilitySet::NET_ADMIN);
        let netlink = Netlink::open().map_err(cannot("open a netlink socket"))?;
        let report = if self.undo { self.remove(&netlink) } else { self.add(&netlink) };
        Ok(report?.into())
    }

    fn add(&self, netlink: &Netlink) -> Result<String, Error> {
        let mut report = String::new();
        let name = match netlink.create_link(INTERFACE, "dummy") {
            Ok(()) | Err(Errno::EXIST) => INTERFACE,
            Err(Errno::OPNOTSUPP) => LOOPBACK,
            Err(cause) => return Err(cannot(format!("create the interface {INTERFACE}"))(cause)),
        };
        let link = netlink.find_link(name).map_err(cannot(format!("find {name}")))?;
        netlink.set_up(link).map_err(cannot(format!("bring {name} up")))?;
        for &address in &self.addresses {
            match netlink.add_address(link, address) {
                Ok(()) => report += &format!("added {address} to {name}\n"),
                Err(Errno::EXIST) => report += &format!("{address} is on {name} already\n"),
                Err(cause) => return Err(cannot(format!("add {address} to {name}"))(cause)),
            }
        }
        Ok(report)
    }

    fn remove(&self, netlink: &Netlink) -> Result<String, Error> {
        let mut report = String::new();
        for &address in &self.addresses {
            let mut found = false;
            for name in [INTERFACE, LOOPBACK] {
                let link = netlink.find_link(name);
                match link.and_then(|link| netlink.remove_address(link, address)) {
                    Ok(()) => report += &format!("removed {address} from {name}\n"),
                    Err(Errno::NODEV | Errno::ADDRNOTAVAIL) => continue,
                    Err(cause) => return Err(cannot(format!("remove {address}"))(cause)),
                }
                found = true;
            }
            if !found {
                report += &format!("{address} is on neither {INTERFACE} nor {LOOPBACK}\n");
            }
        }
        if let Some(link) = unused_interface(netlink)? {
            netlink.delete_link(link).map_err(cannot(format!("delete {INTERFACE}")))?;
            report += &format!("deleted the interface {INTERFACE}\n");
        }
        Ok(report)
    }
}

fn unused_interface(netlink: &Netlink) -> Result<Option<Link>, Error> {
    let addresses = if_addrs::get_if_addrs().map_err(cannot("list the node's addresses"))?;
    // The kernel gives every interface an IPv6 link-local address of its own accord.
    let is_automatic = |address| matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    let in_use = addresses.iter().any(|each| each.name == INTERFACE && !is_automatic(each.ip()));
    Ok(netlink.find_link(INTERFACE).ok().filter(|_| !in_use))
}
