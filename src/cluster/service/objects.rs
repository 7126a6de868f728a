//! The fields that are kept of a Service and its slices, and the view that is built from them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};

use super::routing::{Placement, Routing};
use super::{ServiceEndpoint, ServiceState, ServiceView};
use crate::cluster::follow::{Change, WatchState};

const DNS_PORT: i32 = 53;
const DNS_PORT_NAME: &str = "dns";

#[derive(Default)]
pub struct Objects {
    pub service_watch: WatchState,
    pub slice_watch: WatchState,
    is_listed: bool,
    spec: Option<Spec>,
    slices: BTreeMap<String, ServiceSlice>,
}

pub struct Spec {
    ips: Vec<IpAddr>,
    is_external_name: bool,
    is_local: bool,
    has_affinity: bool,
    dns_port: Option<Port>,
}

pub struct ServiceSlice {
    name: String,
    ports: Vec<Port>,
    endpoints: Vec<SliceEndpoint>,
}

struct SliceEndpoint {
    ip: IpAddr,
    is_ready: bool,
    placement: Placement,
}

impl SliceEndpoint {
    fn new(endpoint: Endpoint) -> Option<Self> {
        let hints = endpoint.hints.unwrap_or_default();
        Some(Self {
            // The API gives only the first address a meaning, and defines an unset `ready` as true.
            ip: endpoint.addresses.first()?.parse().ok()?,
            is_ready: endpoint.conditions.and_then(|it| it.ready) != Some(false),
            placement: Placement {
                node: endpoint.node_name,
                zone: endpoint.zone,
                for_nodes: hints.for_nodes.into_iter().flatten().map(|it| it.name).collect(),
                for_zones: hints.for_zones.into_iter().flatten().map(|it| it.name).collect(),
            },
        })
    }
}

/// A slice's port has the name of the Service's port that leads to it.
struct Port {
    name: String,
    number: u16,
}

impl Port {
    fn new(name: Option<String>, number: i32) -> Option<Self> {
        Some(Self { name: name.unwrap_or_default(), number: number.try_into().ok()? })
    }
}

impl From<Service> for Spec {
    fn from(service: Service) -> Self {
        let spec = service.spec.unwrap_or_default();
        // A headless Service has "None" here.
        let ips = spec.cluster_ips.unwrap_or_else(|| Vec::from_iter(spec.cluster_ip));
        Self {
            ips: ips.iter().filter_map(|ip| ip.parse().ok()).collect(),
            is_external_name: spec.type_.as_deref() == Some("ExternalName"),
            is_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
            has_affinity: spec.session_affinity.as_deref() == Some("ClientIP"),
            dns_port: dns_port(spec.ports.unwrap_or_default()),
        }
    }
}

fn dns_port(mut ports: Vec<ServicePort>) -> Option<Port> {
    ports.retain(|port| port.protocol.as_deref() == Some("UDP"));
    let port = (ports.iter().find(|port| port.port == DNS_PORT))
        .or_else(|| ports.iter().find(|port| port.name.as_deref() == Some(DNS_PORT_NAME)))
        .or(ports.first().filter(|_| ports.len() == 1))?;
    Port::new(port.name.clone(), port.port)
}

impl From<EndpointSlice> for ServiceSlice {
    fn from(slice: EndpointSlice) -> Self {
        let mut ports = slice.ports.unwrap_or_default();
        ports.retain(|port| port.protocol.as_deref() == Some("UDP"));
        Self {
            name: slice.metadata.name.unwrap_or_default(),
            ports: ports.into_iter().filter_map(|port| Port::new(port.name, port.port?)).collect(),
            endpoints: slice.endpoints.into_iter().filter_map(SliceEndpoint::new).collect(),
        }
    }
}

impl Objects {
    pub fn apply_spec(&mut self, change: Change<Spec>) {
        self.is_listed = true;
        self.spec = match change {
            Change::Listed(mut specs) => specs.pop(),
            Change::Applied(spec) => Some(spec),
            Change::Deleted(_) => None,
        };
    }

    pub fn apply_slices(&mut self, change: Change<ServiceSlice>) {
        match change {
            Change::Listed(slices) => {
                self.slices = slices.into_iter().map(|slice| (slice.name.clone(), slice)).collect();
            }
            Change::Applied(slice) => _ = self.slices.insert(slice.name.clone(), slice),
            Change::Deleted(slice) => _ = self.slices.remove(&slice.name),
        }
    }

    pub fn view(&self) -> ServiceView {
        let mut view = ServiceView { state: self.state(), ..ServiceView::default() };
        if let Some(Spec { ips, dns_port: Some(port), is_local, has_affinity, .. }) = &self.spec {
            view.addresses = ips.iter().map(|&ip| SocketAddr::new(ip, port.number)).collect();
            let endpoints = self.endpoints(&port.name);
            view.endpoints = (endpoints.iter())
                .map(|(&address, it)| ServiceEndpoint { address, is_ready: it.is_ready })
                .collect();
            view.routing = Routing {
                is_local: *is_local,
                has_affinity: *has_affinity,
                placements: endpoints.iter().map(|(&at, it)| (at, it.placement.clone())).collect(),
            };
        }
        view
    }

    /// An endpoint that moves between slices is in both for a while. It is ready if either says so.
    fn endpoints(&self, port_name: &str) -> BTreeMap<SocketAddr, &SliceEndpoint> {
        let mut all = BTreeMap::new();
        for slice in self.slices.values() {
            let Some(port) = slice.ports.iter().find(|port| port.name == port_name) else {
                continue;
            };
            for endpoint in &slice.endpoints {
                let kept = all.entry(SocketAddr::new(endpoint.ip, port.number)).or_insert(endpoint);
                if endpoint.is_ready {
                    *kept = endpoint;
                }
            }
        }
        all
    }

    fn state(&self) -> ServiceState {
        use WatchState::{Failing, Watching};
        let trouble = |cause: &str| ServiceState::Trouble(cause.replace(char::is_control, " "));
        match (&self.service_watch, &self.spec, &self.slice_watch) {
            (Failing(cause), ..) => trouble(cause),
            (_, None, _) if self.is_listed => ServiceState::NoSuchService,
            (_, Some(spec), _) if spec.is_external_name => {
                trouble("it is an ExternalName, so it has no cluster IP")
            }
            (_, Some(spec), _) if spec.ips.is_empty() => {
                trouble("it is headless, so it has no cluster IP")
            }
            (_, Some(spec), _) if spec.dns_port.is_none() => {
                trouble("it has no UDP port that is 53, is named `dns`, or is the only one")
            }
            // The Service is settled first, so that trouble with slices never hides that it is absent.
            (Watching, _, Failing(cause)) => trouble(cause),
            (Watching, _, Watching) => ServiceState::Synced,
            _ => ServiceState::Waiting,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn view(spec: Value) -> ServiceView {
        let service: Service = serde_json::from_value(json!({ "spec": spec })).unwrap();
        let mut objects = Objects::default();
        objects.apply_spec(Change::Applied(service.into()));
        objects.view()
    }

    #[test]
    fn the_dns_port_is_53_or_named_so_or_alone() {
        let udp = |name, port| json!({ "name": name, "port": port, "protocol": "UDP" });
        let tcp = json!({ "name": "dns-tcp", "port": 53, "protocol": "TCP" });
        for (ports, expected) in [
            (json!([udp("dns", 54), udp("a", 53)]), Some(53)),
            (json!([tcp, udp("a", 55), udp("dns", 54)]), Some(54)),
            (json!([tcp, udp("a", 55)]), Some(55)),
            (json!([udp("a", 55), udp("b", 56)]), None),
            (json!([tcp]), None),
        ] {
            let view = view(json!({ "clusterIP": "192.0.2.10", "ports": ports }));
            assert_eq!(view.addresses.first().map(SocketAddr::port), expected, "{ports}");
            assert_eq!(matches!(view.state, ServiceState::Trouble(_)), expected.is_none());
        }
    }

    #[test]
    fn an_external_name_is_not_called_headless() {
        let state = view(json!({ "type": "ExternalName" })).state;
        assert_eq!(state.to_string(), "it is an ExternalName, so it has no cluster IP");
    }
}
