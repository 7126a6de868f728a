//! `setup-node`: puts the DaemonSet's addresses and packet rules on the node, or takes them off.

use std::net::IpAddr;

use super::privilege::{self, CapabilitySet};
use super::{Error, Output};
use crate::logging;
use crate::node::Setup;

#[derive(clap::Args)]
pub(super) struct SetupNode {
    /// Addresses for the dummy interface "sidecar-dns", or for "lo" if the kernel has no dummies
    #[arg(value_name = "ADDR", required_unless_present = "intercept", value_parser = parse_address)]
    addresses: Vec<IpAddr>,

    /// The kube-dns Service's address, which ADDR falls back to unless a server with --intercept holds it; once for each family
    #[arg(long, value_name = "IP", value_parser = parse_address)]
    intercept: Vec<IpAddr>,

    /// Keep running, and put back any address or rule that is removed
    #[arg(long, conflicts_with = "undo")]
    watch: bool,

    /// Remove the addresses and rules, and the interface once it has no address
    #[arg(long)]
    undo: bool,
}

pub(super) fn parse_address(text: &str) -> Result<IpAddr, &'static str> {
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
    pub fn run(self) -> Result<Output, Error> {
        privilege::raise(CapabilitySet::NET_ADMIN);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let _context = runtime.enter();
        let mut setup = Setup::new(self.addresses, &self.intercept)?;
        let mut text = String::new();
        let mut report = |line| text += &format!("{line}\n");
        if self.watch {
            logging::start(logging::Format::Text);
            let result = runtime.block_on(setup.watch());
            logging::flush();
            result?;
        } else if self.undo {
            runtime.block_on(setup.remove(&mut report))?;
        } else {
            runtime.block_on(setup.prepare())?.iter().for_each(|text| eprintln!("warning: {text}"));
            runtime.block_on(setup.install(&mut report))?;
        }
        Ok(text.into())
    }
}
