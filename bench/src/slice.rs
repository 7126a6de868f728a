//! The EndpointSlice that the benchmark and the soak write.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

pub const SERVICE: &str = "default/bench";
pub const COLLECTION: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
pub const PATH: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/bench";

pub fn with(addresses: impl IntoIterator<Item = Ipv4Addr>) -> Value {
    let endpoint = |address: Ipv4Addr| json!({ "addresses": [address.to_string()] });
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": { "name": "bench", "labels": { "kubernetes.io/service-name": "bench" } },
        "addressType": "IPv4",
        "endpoints": addresses.into_iter().map(endpoint).collect::<Vec<_>>(),
    })
}
