//! Notices when an address that the server listens on leaves its interface. The socket stays bound, and nothing else
//! would tell that it gets no more queries.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tracing::{debug, error, info};

use super::netlink::ChangeSignal;

#[derive(Debug, Default, Clone, Copy)]
pub struct AddressState {
    pub is_missing: bool,
    pub losses: u64,
}

#[derive(Default)]
pub struct AddressMonitor {
    addresses: Mutex<BTreeMap<IpAddr, AddressState>>,
    subscribed: OnceLock<()>,
}

impl AddressMonitor {
    /// Follows these addresses in place of the earlier ones, on the current runtime.
    pub fn follow(self: &Arc<Self>, addresses: impl Iterator<Item = IpAddr>) {
        let earlier = self.states();
        let wanted: BTreeMap<_, _> = addresses
            .filter(|address| !address.is_unspecified() && !address.is_loopback())
            .map(|address| (address, earlier.get(&address).copied().unwrap_or_default()))
            .collect();
        let is_empty = wanted.is_empty();
        *self.addresses.lock() = wanted;
        if is_empty {
            return;
        }
        let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        self.subscribed.get_or_init(|| match ChangeSignal::subscribe(groups) {
            Ok(changes) => drop(tokio::spawn(self.clone().check_at_each(changes))),
            Err(cause) => debug!("cannot follow changes of addresses: {cause}"),
        });
        self.check();
    }

    pub fn states(&self) -> BTreeMap<IpAddr, AddressState> {
        self.addresses.lock().clone()
    }

    async fn check_at_each(self: Arc<Self>, changes: ChangeSignal) {
        while changes.next().await.is_ok() {
            self.check();
        }
    }

    fn check(&self) {
        let Ok(interfaces) = if_addrs::get_if_addrs() else { return };
        for (address, state) in self.addresses.lock().iter_mut() {
            let is_missing = interfaces.iter().all(|each| each.ip() != address.to_canonical());
            match (state.is_missing, is_missing) {
                (false, true) => {
                    state.losses += 1;
                    error!(
                        "no interface has {address}, so its queries may not reach us; \
                         `sidecar-dns setup-node --watch` puts an address back"
                    );
                }
                (true, false) => info!("{address} is back on an interface"),
                _ => {}
            }
            state.is_missing = is_missing;
        }
    }
}
