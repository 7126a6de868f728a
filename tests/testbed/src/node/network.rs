//! A node without a kubelet: real kube-proxy and CoreDNS on both IP families, with network
//! namespaces for pods. It is enough for packet rules, and is ready in seconds.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};

use super::pod::Pod;
use super::{CLUSTER_DNS, NAME, NODE_IP, POD_PATIENCE, UPSTREAM, addresses, daemons};
use crate::cluster::{Cluster, Options};
use crate::dns::{self, RecordType};
use crate::namespace::{cover, make_namespace_folder_private};
use crate::process::{Process, command, run};
use crate::scratch::Scratch;
use crate::wait::wait_for;

pub const CLUSTER_DNS_V6: &str = "2001:db8:5::a";
/// A second Service for CoreDNS, as NodeLocal DNSCache's `kube-dns-upstream` is.
pub const UPSTREAM_SERVICE: &str = "198.51.100.20";
/// A name that CoreDNS answers with [`CLUSTER_DNS`].
pub const SERVICE_NAME: &str = "kube-dns.kube-system.svc.cluster.local";

const NODE_IP_V6: &str = addresses::FIRST.address[1];
const PODS_V6: &str = addresses::PODS[1];
const BRIDGE: Subnet = Subnet { v4: 0, v6: "2001:db8:1:1" };
const ROUTED: Subnet = Subnet { v4: 128, v6: "2001:db8:1:2" };
const GATEWAY: u8 = 1;
const COREDNS: u8 = 53;

#[derive(Debug, Clone, Copy)]
pub enum ProxyMode {
    Iptables,
    Nftables,
    /// Only in a [`crate::vm`], since it needs dummy interfaces and IPVS.
    Ipvs,
}

/// Half of the pods' IPv4 range, and a /64.
struct Subnet {
    v4: u8,
    v6: &'static str,
}

impl Subnet {
    fn addresses(&self, host: u8) -> [String; 2] {
        [format!("203.0.113.{}", self.v4 + host), format!("{}::{host}", self.v6)]
    }

    /// The arguments of `ip` that give an interface a host's addresses.
    fn assign(&self, host: u8, interface: &str) -> [String; 2] {
        let [v4, v6] = self.addresses(host);
        [
            format!("address add {v4}/25 dev {interface}"),
            format!("address add {v6}/64 dev {interface} nodad"),
        ]
    }
}

/// The calling test's namespace is the node. It has strict reverse-path filtering.
pub struct Network {
    /// On one bridge with CoreDNS.
    pub bridged: Pod,
    /// Behind a veth of its own.
    pub routed: Pod,
    coredns: Option<Process>,
    _kube_proxy: Process,
    _upstream: Process,
    pub cluster: Cluster,
}

impl Network {
    /// Call within [`crate::namespace::isolated`].
    pub fn start(mode: ProxyMode) -> Self {
        prepare_node();
        ip("link add pods up type bridge");
        // Or the bridge would change its address with its ports.
        ip("link set pods address 02:00:00:00:00:01");
        BRIDGE.assign(GATEWAY, "pods").iter().for_each(|arguments| drop(ip(arguments)));
        for (name, host) in [("coredns", COREDNS), ("bridged", 2)] {
            add_pod(name, &BRIDGE, host);
            ip(&format!("link set veth-{name} master pods"));
        }
        add_pod("routed", &ROUTED, 2);
        ROUTED.assign(GATEWAY, "veth-routed").iter().for_each(|arguments| drop(ip(arguments)));

        let cluster = Cluster::start(Self::cluster_options());
        let addresses =
            [NODE_IP, NODE_IP_V6].map(|ip| json!({ "type": "InternalIP", "address": ip }));
        let node = json!({ "metadata": { "name": NAME }, "status": { "addresses": addresses } });
        cluster.call("POST", "/api/v1/nodes", &node);
        add_service(&cluster, "kube-dns", [CLUSTER_DNS, CLUSTER_DNS_V6]);
        add_service(&cluster, "kube-dns-upstream", [UPSTREAM_SERVICE, "2001:db8:5::14"]);

        let mode = format!("{mode:?}").to_lowercase();
        let pod_ranges = format!("{},{PODS_V6}", daemons::PODS);
        let mut network = Self {
            bridged: Pod::named("bridged"),
            routed: Pod::named("routed"),
            coredns: None,
            _kube_proxy: daemons::kube_proxy(&cluster, &mode, &pod_ranges),
            _upstream: daemons::upstream(&cluster.files),
            cluster,
        };
        network.start_coredns();
        network
    }

    pub fn cluster_options() -> Options {
        let ranges = "--service-cluster-ip-range=198.51.100.0/24,2001:db8:5::/112";
        Options { flags: vec![ranges.into()], ..Options::default() }
    }

    /// Returns once both pods get its answers through kube-proxy.
    pub fn start_coredns(&mut self) {
        self.coredns = Some(self.spawn_coredns("coredns", "", "cache 30"));
        for pod in [&self.bridged, &self.routed] {
            for server in [CLUSTER_DNS, CLUSTER_DNS_V6, UPSTREAM_SERVICE] {
                wait_for(&format!("CoreDNS at {server}"), POD_PATIENCE, || {
                    (lookup(pod, server, SERVICE_NAME)? == [CLUSTER_DNS]).then_some(())
                });
            }
        }
    }

    /// `options` are for its `kubernetes`, and `directives` for its block.
    pub fn spawn_coredns(&self, pod: &str, options: &str, directives: &str) -> Process {
        let corefile = format!(
            ". {{
                kubernetes cluster.local in-addr.arpa ip6.arpa {{
                    kubeconfig {} testbed
                    fallthrough in-addr.arpa ip6.arpa
                    {options}
                }}
                rewrite name alias.example.net {SERVICE_NAME}
                forward . {UPSTREAM}
                {directives}
            }}",
            self.cluster.admin_kubeconfig().display()
        );
        let corefile = self.cluster.files.write(&format!("{pod}.conf"), corefile);
        Process::spawn(Pod::named(pod).command("coredns").arg("-conf").arg(corefile))
    }

    /// A pod on the bridge, at 203.0.113.HOST.
    pub fn add_pod(&self, name: &str, host: u8) -> Pod {
        add_pod(name, &BRIDGE, host);
        ip(&format!("link set veth-{name} master pods"));
        Pod::named(name)
    }

    /// Makes these pods on the bridge the endpoints of `kube-dns`.
    pub fn set_replicas(&self, hosts: &[u8]) {
        for (index, family) in ["ipv4", "ipv6"].into_iter().enumerate() {
            let endpoints: Vec<_> = hosts
                .iter()
                .map(|&it| json!({ "addresses": [BRIDGE.addresses(it)[index]] }))
                .collect();
            let path = format!(
                "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices/kube-dns-{family}"
            );
            self.cluster.call("PATCH", &path, &json!({ "endpoints": endpoints }));
        }
    }

    pub fn kill_coredns(&mut self) {
        self.coredns.take().expect("a running CoreDNS");
    }
}

pub fn dns_address(ip: &str) -> SocketAddr {
    SocketAddr::new(ip.parse().expect("an IP address"), 53)
}

/// A name's IPv4 addresses as a pod gets them over UDP, if a reply comes within a second.
pub fn lookup(pod: &Pod, server: &str, name: &str) -> Option<Vec<String>> {
    let (server, query) = (dns_address(server), dns::encode(&dns::query(name, RecordType::A)));
    let reply = pod.run(move || dns::try_udp(server, &query, Duration::from_secs(1))).ok()?;
    Some(dns::answers(&dns::decode(&reply)))
}

#[track_caller]
pub fn ip(arguments: &str) -> String {
    run(command("ip").args(arguments.split(' ')))
}

/// Runs each line as the arguments of `ip`, in one process. No line may have an option such as `-netns`.
#[track_caller]
pub fn ip_batch(lines: &str) {
    let files = Scratch::default();
    run(command("ip").arg("-batch").arg(files.write("batch", lines)));
}

/// Runs each line as the arguments of `ip`, in a process of its own.
pub fn ip_each(lines: &str) {
    lines.lines().for_each(|arguments| drop(ip(arguments.trim())));
}

fn prepare_node() {
    make_namespace_folder_private();
    for (setting, value) in [
        ("ipv4/ip_forward", "1"),
        ("ipv4/conf/all/rp_filter", "1"),
        ("ipv6/conf/all/forwarding", "1"),
        ("ipv6/conf/default/accept_dad", "0"),
        ("bridge/bridge-nf-call-iptables", "1"),
        ("bridge/bridge-nf-call-ip6tables", "1"),
    ] {
        fs::write(format!("/proc/sys/net/{setting}"), value)
            .unwrap_or_else(|error| panic!("set {setting}: {error}"));
    }
    daemons::add_uplink();
    ip(&format!("address add {NODE_IP_V6} dev uplink nodad"));
    ip("-6 route add default dev uplink");
    cover("/etc/resolv.conf", &format!("nameserver {UPSTREAM}\n"));
}

/// The node's end of its veth is `veth-NAME`.
fn add_pod(name: &str, subnet: &Subnet, host: u8) {
    ip_batch(&format!(
        "netns add {name}\nlink add veth-{name} up type veth peer eth0 netns {name}"
    ));
    let links = ["lo", "eth0"].map(|link| format!("link set {link} up"));
    let routes =
        subnet.addresses(GATEWAY).map(|gateway| format!("route add default via {gateway}"));
    let in_the_pod = [links, subnet.assign(host, "eth0"), routes].as_flattened().join("\n");
    Pod::named(name).run(|| ip_batch(&in_the_pod));
}

/// A Service for CoreDNS, with the slices that a controller would make.
fn add_service(cluster: &Cluster, name: &str, addresses: [&str; 2]) {
    let ports = json!([
        { "name": "dns", "port": 53, "protocol": "UDP" },
        { "name": "dns-tcp", "port": 53, "protocol": "TCP" },
    ]);
    let spec = json!({ "clusterIPs": addresses, "clusterIP": addresses[0], "ipFamilyPolicy": "RequireDualStack", "ports": ports });
    let create = |group: &str, resource: &str, object: Value| {
        cluster.call("POST", &format!("/{group}/namespaces/kube-system/{resource}"), &object);
    };
    create("api/v1", "services", json!({ "metadata": { "name": name }, "spec": spec }));
    for (family, address) in ["IPv4", "IPv6"].into_iter().zip(BRIDGE.addresses(COREDNS)) {
        let labels = json!({ "kubernetes.io/service-name": name });
        let slice = json!({
            "metadata": { "name": format!("{name}-{}", family.to_lowercase()), "labels": labels },
            "addressType": family,
            "endpoints": [{ "addresses": [address] }],
            "ports": ports,
        });
        create("apis/discovery.k8s.io/v1", "endpointslices", slice);
    }
}
