//! Maps addresses to pods, for `log` and the metrics. The table is empty unless the transparent cache is on to fill it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

static BY_ADDRESS: RwLock<BTreeMap<IpAddr, PodName>> = RwLock::new(BTreeMap::new());

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for PodName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

pub fn of(address: IpAddr) -> Option<PodName> {
    BY_ADDRESS.read().get(&address).cloned()
}

pub fn add(pod: &PodName, addresses: &[IpAddr]) {
    BY_ADDRESS.write().extend(addresses.iter().map(|&address| (address, pod.clone())));
}

/// Removes a pod's addresses, except any that a later pod has taken over.
pub fn remove(pod: &PodName, addresses: &[IpAddr]) {
    let mut by_address = BY_ADDRESS.write();
    for address in addresses {
        if by_address.get(address) == Some(pod) {
            by_address.remove(address);
        }
    }
}
