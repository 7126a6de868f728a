//! The fields that are kept of an EndpointSlice.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use crate::cluster::SERVICE_LABEL;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use serde::{Deserialize, Serialize};

pub const KOPS_LABEL: &str = "discovery.kops.k8s.io/internal-name";

/// These fields are part of the state file's format.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub namespace: String,
    pub name: String,
    pub service: Option<String>,
    /// The kOps label's value.
    pub label: Option<String>,
    /// The first port.
    pub port: Option<u16>,
    pub ready: BTreeSet<IpAddr>,
    /// Not ready, but still serving while they terminate.
    pub terminating: BTreeSet<IpAddr>,
    /// Why the slice is left out.
    pub fault: Option<String>,
}

impl Slice {
    pub fn has_addresses(&self) -> bool {
        !(self.ready.is_empty() && self.terminating.is_empty())
    }
}

impl fmt::Display for Slice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "EndpointSlice {}/{}", self.namespace, self.name)
    }
}

/// The addresses to serve for one name: the ready ones, or with none, those that terminate.
pub fn usable<'a>(slices: &[&'a Slice]) -> Vec<(IpAddr, &'a Slice)> {
    let any_ready = slices.iter().any(|slice| !slice.ready.is_empty());
    let mut addresses = Vec::new();
    for &slice in slices {
        let chosen = if any_ready { &slice.ready } else { &slice.terminating };
        addresses.extend(chosen.iter().map(|&address| (address, slice)));
    }
    addresses.sort_by_key(|&(address, _)| address);
    addresses.dedup_by_key(|&mut (address, _)| address);
    addresses
}

impl From<EndpointSlice> for Slice {
    fn from(object: EndpointSlice) -> Self {
        let mut labels = object.metadata.labels.unwrap_or_default();
        let empty = Self {
            namespace: object.metadata.namespace.unwrap_or_default(),
            name: object.metadata.name.unwrap_or_default(),
            service: labels.remove(SERVICE_LABEL),
            label: labels.remove(KOPS_LABEL),
            port: object.ports.iter().flatten().find_map(|port| port.port?.try_into().ok()),
            ..Self::default()
        };
        if object.address_type == "FQDN" {
            return Self { fault: Some("it holds host names, not addresses".into()), ..empty };
        }
        let (mut ready, mut terminating) = (BTreeSet::new(), BTreeSet::new());
        for Endpoint { addresses, conditions, .. } in object.endpoints {
            let conditions = conditions.unwrap_or_default();
            for text in addresses {
                let Ok(address) = text.parse::<IpAddr>() else {
                    return Self { fault: Some(format!("{text:?} is not an IP address")), ..empty };
                };
                // The API defines unset `ready` and `serving` as true, and `terminating` as false.
                if conditions.ready != Some(false) {
                    ready.insert(address.to_canonical());
                } else if conditions.serving != Some(false) && conditions.terminating == Some(true)
                {
                    terminating.insert(address.to_canonical());
                }
            }
        }
        Self { ready, terminating, ..empty }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn slice(endpoints: Value) -> Slice {
        let object = json!({ "metadata": {}, "endpoints": endpoints, "ports": null });
        serde_json::from_value::<EndpointSlice>(object).unwrap().into()
    }

    #[test]
    fn conditions_sort_the_endpoints() {
        for (conditions, ready, terminating) in [
            (json!({}), 1, 0),
            (json!({ "ready": true, "terminating": true }), 1, 0),
            (json!({ "ready": false }), 0, 0),
            (json!({ "ready": false, "serving": true }), 0, 0),
            (json!({ "ready": false, "serving": true, "terminating": true }), 0, 1),
            (json!({ "ready": false, "serving": false, "terminating": true }), 0, 0),
        ] {
            let slice = slice(json!([{ "addresses": ["192.0.2.1"], "conditions": conditions }]));
            let counts = (slice.ready.len(), slice.terminating.len());
            assert_eq!(counts, (ready, terminating), "{conditions}");
        }
    }

    #[test]
    fn one_bad_address_spoils_the_slice() {
        let slice = slice(json!([{ "addresses": ["192.0.2.1", "192.0.2.010"] }]));
        assert!(!slice.has_addresses());
        assert_eq!(slice.fault.unwrap(), "\"192.0.2.010\" is not an IP address");
    }

    #[test]
    fn null_endpoints_are_none() {
        assert_eq!(slice(Value::Null), Slice::default());
    }
}
