//! Which endpoints Kubernetes may choose for a node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::ServiceView;

/// The Service's settings that limit the choice of endpoint. By default, none does.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Routing {
    /// `internalTrafficPolicy: Local`.
    pub is_local: bool,
    /// `sessionAffinity: ClientIP`.
    pub has_affinity: bool,
    pub placements: BTreeMap<SocketAddr, Placement>,
}

/// Where an endpoint runs, and the nodes and zones in its topology hints.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Placement {
    pub node: Option<String>,
    pub zone: Option<String>,
    pub for_nodes: BTreeSet<String>,
    pub for_zones: BTreeSet<String>,
}

impl ServiceView {
    /// Under socket load balancing, the network has chosen the replica `asked` for this node. These are the other
    /// ready endpoints that it could equally have chosen.
    pub fn alternatives(&self, asked: SocketAddr) -> Vec<SocketAddr> {
        let Routing { is_local, has_affinity, placements } = &self.routing;
        let known = self.endpoints.iter().find(|it| it.address == asked);
        let Some(endpoint) = known.filter(|_| !has_affinity) else { return Vec::new() };
        let unknown = Placement::default();
        let place = |address: &SocketAddr| placements.get(address).unwrap_or(&unknown);
        let chosen = place(&asked);
        let ready = self.endpoints.iter().filter(|it| it.is_ready).map(|it| it.address);
        let mut others: Vec<_> =
            ready.filter(|it| *it != asked && it.is_ipv4() == asked.is_ipv4()).collect();

        if *is_local {
            // This policy overrides hints.
            others.retain(|it| chosen.node.is_some() && place(it).node == chosen.node);
        } else if endpoint.is_ready || !(chosen.for_nodes.is_empty() && chosen.for_zones.is_empty())
        {
            others.retain(|it| {
                place(it).for_nodes.is_superset(&chosen.for_nodes)
                    && place(it).for_zones.is_superset(&chosen.for_zones)
            });
        } else {
            // An endpoint loses its hints with its readiness. They most likely named its own node or zone.
            prefer(&mut others, |it| chosen.node.iter().any(|n| place(it).for_nodes.contains(n)));
            prefer(&mut others, |it| chosen.zone.iter().any(|z| place(it).for_zones.contains(z)));
        }
        others
    }
}

/// Keeps all if none is preferred, as kube-proxy does.
fn prefer(endpoints: &mut Vec<SocketAddr>, is_preferred: impl Fn(&SocketAddr) -> bool) {
    if endpoints.iter().any(&is_preferred) {
        endpoints.retain(is_preferred);
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Service;
    use k8s_openapi::api::discovery::v1::EndpointSlice;
    use serde_json::{Value, from_value, json};

    use super::super::objects::Objects;
    use super::*;
    use crate::cluster::Change;

    /// The endpoints are numbered from 1. An IPv6 endpoint comes after them.
    fn alternatives(mut spec: Value, mut endpoints: Value, asked: u8) -> Vec<u8> {
        let ports = json!([{ "port": 53, "protocol": "UDP" }]);
        (spec["clusterIP"], spec["ports"]) = (json!("198.51.100.10"), ports.clone());
        let list = endpoints.as_array_mut().unwrap();
        for (host, endpoint) in (1..).zip(list.iter_mut()) {
            endpoint["addresses"] = json!([format!("192.0.2.{host}")]);
        }
        list.push(json!({ "addresses": ["2001:db8::1"], "nodeName": "a" }));
        let slice = json!({ "addressType": "IPv4", "ports": ports, "endpoints": endpoints });
        let service = from_value::<Service>(json!({ "spec": spec })).unwrap();
        let mut objects = Objects::default();
        objects.apply_spec(Change::Applied(service.into()));
        objects.apply_slices(Change::Applied(from_value::<EndpointSlice>(slice).unwrap().into()));
        let found = objects.view().alternatives(([192, 0, 2, asked], 53).into());
        let host = |it: &SocketAddr| it.ip().to_string().rsplit('.').next()?.parse().ok();
        found.iter().map(|it| host(it).expect("an IPv4 address")).collect()
    }

    fn hinted(zones: &[&str], nodes: &[&str]) -> Value {
        let names = |all: &[&str]| Value::from_iter(all.iter().map(|it| json!({ "name": it })));
        json!({ "hints": { "forZones": names(zones), "forNodes": names(nodes) } })
    }

    #[test]
    fn any_other_ready_endpoint_of_the_family_will_do() {
        let endpoints = json!([{}, {}, { "conditions": { "ready": false } }]);
        for (asked, expected) in [(1, &[2][..]), (3, &[1, 2]), (9, &[])] {
            assert_eq!(alternatives(json!({}), endpoints.clone(), asked), expected);
        }
        assert!(alternatives(json!({ "sessionAffinity": "ClientIP" }), endpoints, 1).is_empty());
    }

    #[test]
    fn a_local_policy_keeps_to_the_node() {
        let on = |node| json!({ "nodeName": node });
        let endpoints = json!([on("a"), on("b"), on("a"), {}, {}]);
        for (asked, expected) in [(1, &[3][..]), (2, &[]), (4, &[])] {
            let spec = json!({ "internalTrafficPolicy": "Local" });
            assert_eq!(alternatives(spec, endpoints.clone(), asked), expected);
        }
    }

    #[test]
    fn hints_must_cover_those_of_the_chosen_endpoint() {
        let endpoints = json!([
            hinted(&["x"], &[]),
            hinted(&["x", "y"], &[]),
            hinted(&["y"], &[]),
            hinted(&["x"], &["a"]),
            hinted(&["x"], &["a", "b"]),
        ]);
        for (asked, expected) in [(1, &[2, 4, 5][..]), (2, &[]), (3, &[2]), (4, &[5]), (5, &[])] {
            assert_eq!(alternatives(json!({}), endpoints.clone(), asked), expected);
        }
    }

    #[test]
    fn an_endpoint_that_lost_its_hints_is_replaced_nearby() {
        let gone = |zone| json!({ "zone": zone, "conditions": { "ready": false } });
        let endpoints = json!([gone("x"), gone("z"), hinted(&["x"], &[]), hinted(&["y"], &[])]);
        assert_eq!(alternatives(json!({}), endpoints.clone(), 1), [3]);
        assert_eq!(alternatives(json!({}), endpoints, 2), [3, 4]);
    }
}
