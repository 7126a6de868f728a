//! A node under Cilium, with two replicas of CoreDNS, our server, and pods that ask.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use serde_json::{Value, json};
use testbed::cluster::Cluster;
use testbed::dns::{self, Message};
use testbed::namespace::add_address;
use testbed::node::pod::Pod;
use testbed::node::{CLUSTER_DNS, PODS, kube_proxy, network};
use testbed::pods::{client, query, receive_within, send, status};
use testbed::process::{Process, Signal};
use testbed::sidecar::Sidecar;
use testbed::wait::wait_for;

use super::agent::{self, Agent, Services};

/// The address of every name, outside the cluster.
pub const WEBSITE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 80);
/// Also outside. No name leads there, so no policy of these tests allows it.
const UNNAMED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 81);
const WEB_PORT: u16 = 80;
/// The namespace of our pod and its twin.
pub const SHOP: &str = "shop";
/// Its TTL is 3.
pub const SHORT: &str = "short.example.com";
/// Its reply takes longer than the wait before a retry.
pub const SLOW: &str = "slow.example.com";
/// How long Cilium may take to follow a change.
pub const CILIUM_PATIENCE: Duration = Duration::from_secs(120);
/// A packet that has had no reply by then was dropped.
pub const REPLY_PATIENCE: Duration = Duration::from_secs(2);

const COREFILE: &str = r#"
slow.example.com {
    erratic {
        delay 1 700ms
    }
}
. {
    log . "asked {name}"
    template IN A short.example.com {
        answer "{{ .Name }} 3 IN A 192.0.2.80"
    }
    template IN A {
        answer "{{ .Name }} 3600 IN A 192.0.2.80"
    }
    template ANY ANY {
        authority ". 30 IN SOA ns.example.com. admin.example.com. 1 60 60 60 30"
    }
}"#;

/// Runs outside the guest.
pub fn prepare(cluster: &Cluster) {
    agent::prepare(cluster);
    for address in [WEBSITE, UNNAMED] {
        add_address(&address.to_string());
    }
    let website = TcpListener::bind((Ipv4Addr::UNSPECIFIED, WEB_PORT)).unwrap();
    std::thread::spawn(move || website.incoming().for_each(drop));
    cluster.call("POST", "/api/v1/namespaces", &json!({ "metadata": { "name": SHOP } }));
}

pub struct Replica {
    pod: Pod,
    address: Ipv4Addr,
    coredns: Process,
}

impl Replica {
    fn start(cluster: &Cluster, pod: Pod, address: Ipv4Addr) -> Self {
        let corefile = cluster.files.write("coredns.conf", COREFILE);
        let coredns = Process::spawn(pod.command("coredns").arg("-conf").arg(corefile));
        coredns.wait_for_log("CoreDNS-");
        Self { pod, address, coredns }
    }

    pub fn hang(&self) {
        self.coredns.signal(Signal::STOP);
    }

    /// As after a failed liveness probe. The queries that it had not read are lost.
    pub fn restart(&mut self, cluster: &Cluster) {
        self.coredns.kill();
        *self = Self::start(cluster, self.pod.clone(), self.address);
    }
}

pub struct Node {
    pub server: Sidecar,
    pub pod: Pod,
    /// It has the same labels and policies as `pod`, but not our program.
    pub twin: Pod,
    /// In the namespace `default`, with our program.
    pub neighbour: Pod,
    pub replicas: [Replica; 2],
    pub agent: Agent,
    pub cluster: Cluster,
    _kube_proxy: Option<Process>,
}

impl Node {
    pub fn start(services: Services) -> Self {
        let cluster = Cluster::start(Default::default());
        let kube_proxy =
            (services == Services::KubeProxy).then(|| kube_proxy(&cluster, "iptables", PODS));
        let agent = Agent::start(&cluster, services);
        let replicas = ["coredns-1", "coredns-2"].map(|name| {
            let (pod, address) = agent.add_pod(&cluster, "kube-system", name, "kube-dns");
            Replica::start(&cluster, pod, address)
        });
        add_service(&cluster, &replicas);
        let [pod, twin, neighbour] = [(SHOP, "pod"), (SHOP, "twin"), ("default", "neighbour")]
            .map(|(namespace, name)| agent.add_pod(&cluster, namespace, name, "client").0);
        let twin = twin.unlisted();
        for pod in [&pod, &twin, &neighbour] {
            wait_for("the Service", CILIUM_PATIENCE, || {
                network::lookup(pod, CLUSTER_DNS, &new_name())
            });
        }

        // With longer TTLs, no case passes only because an entry has expired meanwhile.
        let longer_ttls = |shipped: String| shipped.replace("9984 30", "9984 3600");
        let server = crate::sidecar().shipped_with(&cluster, longer_ttls).start();
        wait_for("the program in all pods but the twin", CILIUM_PATIENCE, || {
            (status(&server)["interfaces"].as_array()?.len() == 4).then_some(())
        });
        Self { server, pod, twin, neighbour, replicas, agent, cluster, _kube_proxy: kube_proxy }
    }

    pub fn both(&self) -> [&Pod; 2] {
        [&self.pod, &self.twin]
    }

    /// How many queries for `name` have reached a replica since it started.
    pub fn queries_for(&self, name: &str) -> usize {
        let count = |Replica { coredns, .. }: &Replica| {
            // CoreDNS logs after it replies.
            coredns.wait_until_idle();
            coredns.log().matches(&format!("asked {name}.")).count()
        };
        self.replicas.iter().map(count).sum()
    }

    /// Returns once Cilium drops what the policy does not allow these pods. None of them looks a name up meanwhile.
    pub fn apply(&self, policy: &Policy, pods: &[&Pod]) {
        assert!(pods.iter().all(|pod| connects(pod, UNNAMED)), "blocked without a policy");
        let drops = self.agent.policy_drops();
        self.cluster.call("POST", &policy.collection, &policy.object);
        for pod in pods {
            wait_for("the policy", CILIUM_PATIENCE, || (!connects(pod, UNNAMED)).then_some(()));
        }
        assert!(self.agent.policy_drops() > drops, "Cilium counts no drop by the policy");
    }

    pub fn remove(&self, policy: &Policy, pods: &[&Pod]) {
        self.cluster.call("DELETE", &policy.collection, &Value::Null);
        for pod in pods {
            wait_for("the policy to end", CILIUM_PATIENCE, || connects(pod, UNNAMED).then_some(()));
        }
    }
}

fn add_service(cluster: &Cluster, replicas: &[Replica; 2]) {
    let ports = json!([{ "name": "dns", "port": 53, "protocol": "UDP" }]);
    let spec = json!({ "clusterIP": CLUSTER_DNS, "ports": ports });
    let service = json!({ "metadata": { "name": "kube-dns" }, "spec": spec });
    cluster.call("POST", "/api/v1/namespaces/kube-system/services", &service);
    let endpoint =
        |it: &Replica| json!({ "addresses": [it.address], "conditions": { "ready": true } });
    let slice = json!({
        "metadata": { "name": "kube-dns", "labels": { "kubernetes.io/service-name": "kube-dns" } },
        "addressType": "IPv4",
        "endpoints": replicas.each_ref().map(endpoint),
        "ports": ports,
    });
    cluster.call("POST", "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices", &slice);
}

/// It selects all pods of one namespace.
pub struct Policy {
    collection: String,
    object: Value,
}

impl Policy {
    fn plain(egress: Value) -> Self {
        let spec = json!({ "podSelector": {}, "policyTypes": ["Egress"], "egress": egress });
        Self {
            collection: format!("/apis/networking.k8s.io/v1/namespaces/{SHOP}/networkpolicies"),
            object: json!({ "metadata": { "name": "egress" }, "spec": spec }),
        }
    }

    pub fn nothing() -> Self {
        Self::plain(json!([]))
    }

    /// A NetworkPolicy that allows CoreDNS's pods, and so not the Service's address as such.
    pub fn only_coredns() -> Self {
        let coredns = json!({ "namespaceSelector": {}, "podSelector": { "matchLabels": { "k8s-app": "kube-dns" } } });
        Self::plain(json!([{ "to": [coredns], "ports": [{ "port": 53, "protocol": "UDP" }] }]))
    }

    /// Sends queries through Cilium's DNS proxy, which refuses names outside the cluster and `example.com`.
    /// A pod may connect to the addresses that the proxy has seen it get for `website`.
    pub fn by_name(namespace: &str, website: &str) -> Self {
        let coredns =
            json!({ "k8s:io.kubernetes.pod.namespace": "kube-system", "k8s-app": "kube-dns" });
        let names =
            ["*.example.com", "*.*.svc.cluster.local"].map(|it| json!({ "matchPattern": it }));
        let port =
            json!({ "ports": [{ "port": "53", "protocol": "UDP" }], "rules": { "dns": names } });
        let egress = json!([
            { "toEndpoints": [{ "matchLabels": coredns }], "toPorts": [port] },
            { "toFQDNs": [{ "matchName": website }] },
        ]);
        Self {
            collection: format!("/apis/cilium.io/v2/namespaces/{namespace}/ciliumnetworkpolicies"),
            object: json!({
                "apiVersion": "cilium.io/v2",
                "kind": "CiliumNetworkPolicy",
                "metadata": { "name": "egress" },
                "spec": { "endpointSelector": {}, "egress": egress },
            }),
        }
    }
}

/// One in the cluster's domain that nobody has asked for.
pub fn new_name() -> String {
    format!("n{}.default.svc.cluster.local", rand::random::<u64>())
}

/// Sends one query from a new socket, as a resolver does.
pub fn start_lookup(pod: &Pod, name: &str) -> UdpSocket {
    let socket = client(pod, CLUSTER_DNS);
    send(&socket, &query(name));
    socket
}

pub fn lookup(pod: &Pod, name: &str) -> Option<Message> {
    receive_within(&start_lookup(pod, name), REPLY_PATIENCE)
}

#[track_caller]
pub fn assert_resolves(pod: &Pod, name: &str) {
    let reply = lookup(pod, name).unwrap_or_else(|| panic!("no reply for {name}"));
    assert_eq!(dns::answers(&reply), [WEBSITE.to_string()], "{name}");
}

pub fn connects(pod: &Pod, address: Ipv4Addr) -> bool {
    let address = SocketAddr::from((address, WEB_PORT));
    pod.run(move || TcpStream::connect_timeout(&address, REPLY_PATIENCE).is_ok())
}
