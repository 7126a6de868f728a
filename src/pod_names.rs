//! Which pod has an address, for `log` and the metrics. The pods' cache fills the table, so it is empty without that.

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

/// An address that a later pod has been given stays that pod's.
pub fn remove(pod: &PodName, addresses: &[IpAddr]) {
    BY_ADDRESS.write().retain(|address, name| name != pod || !addresses.contains(address));
}
