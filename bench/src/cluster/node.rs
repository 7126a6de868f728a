//! A node with its cache, its pods, and the replicas of CoreDNS that only it asks.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testbed::node::pod::Pod;
use testbed::process::{Process, command, run};
use testbed::scratch::Scratch;
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_for};

use super::caches::{self, CNI_RESULTS, KUBE_DNS_UPSTREAM, NAMESPACES};
use super::coredns::{self, Replica};
use super::network::Namespace;
use super::{Cache, Cluster, KUBE_DNS};

/// The last byte of the next node's address.
static NEXT_HOST: AtomicU8 = AtomicU8::new(100);
const PODS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

pub struct Node {
    pub cache: Cache,
    pub replicas: Vec<Replica>,
    ours: Option<Sidecar>,
    _node_local: Option<Process>,
    host: u8,
    next_pod: AtomicU16,
    namespace: Namespace,
    files: Scratch,
}

impl Node {
    /// Returns once CoreDNS and the cache are ready.
    pub fn start(cluster: &Cluster, cache: Cache) -> Self {
        let (host, files) = (NEXT_HOST.fetch_add(1, Relaxed), Scratch::default());
        let address = Ipv4Addr::new(192, 0, 2, host);
        let namespace = Namespace::add(&format!("n{host}"), address);
        for folder in [NAMESPACES, CNI_RESULTS] {
            fs::create_dir(files.path(folder)).expect("make a folder");
        }
        let (replicas, ours, _node_local) = namespace.inside.run(|| {
            route_services(cluster.replicas);
            let replicas = Vec::from_iter((0..cluster.replicas).map(|index| {
                let pod = Namespace::add(&format!("n{host}-dns{index}"), coredns::address(index));
                Replica::start(cluster, cache, pod)
            }));
            let ours = (!matches!(cache, Cache::None | Cache::NodeLocal))
                .then(|| caches::start_ours(cluster, cache, address, &files));
            (replicas, ours, (cache == Cache::NodeLocal).then(|| caches::start_node_local(&files)))
        });
        Self { cache, replicas, ours, _node_local, host, next_pod: 1.into(), namespace, files }
    }

    /// A new server turns `search_shortcut` on only after 30 s, so start several nodes before waiting.
    pub fn wait_for_shortcut(&self) {
        let Some(server) = &self.ours else { return };
        let start = Instant::now();
        loop {
            let state = server.json(&["status"])["search_shortcut"].take();
            let line = state["cause"]["text"].as_str().unwrap_or_default();
            match self.cache {
                Cache::OursWithoutShortcut if line.contains("rewrite") => return,
                Cache::Ours | Cache::OursObserving if state["on"] == true => return,
                _ => assert!(start.elapsed() < 3 * PATIENCE, "{}: {state}", self.cache.name()),
            }
            sleep(Duration::from_secs(1));
        }
    }

    /// Returns as a network plugin does: the server may not have seen the pod yet.
    pub fn add_pod(&self, namespace: &str) -> Namespace {
        let index = self.next_pod.fetch_add(1, Relaxed);
        let name = format!("n{}-pod{index}", self.host);
        let link = self.files.path(&format!("{NAMESPACES}/{name}"));
        symlink(Namespace::path(&name), link).expect("link a namespace");
        let address = Ipv4Addr::from_bits(PODS.to_bits() + u32::from(index));
        let pod = self.inside().run(|| Namespace::add(&name, address));
        let result = json!({
            "netns": Namespace::path(&name),
            "cniArgs": [["K8S_POD_NAMESPACE", namespace], ["K8S_POD_NAME", name]],
            "result": { "ips": [{ "address": format!("{address}/32") }] },
        });
        self.files.write(&format!("{CNI_RESULTS}/{name}"), result.to_string());
        pod
    }

    /// Adds the node's first pods, one for each item, and waits until the server, if any, has seen them.
    pub fn add_pods<'a>(&self, namespaces: impl IntoIterator<Item = &'a str>) -> Vec<Namespace> {
        let pods = Vec::from_iter(namespaces.into_iter().map(|it| self.add_pod(it)));
        if self.ours.is_some() {
            wait_for("the program in every pod", 3 * PATIENCE, || {
                (self.kernel_cache()["pods"] == pods.len()).then_some(())
            });
        }
        pods
    }

    pub fn inside(&self) -> &Pod {
        &self.namespace.inside
    }

    #[track_caller]
    pub fn server(&self) -> &Sidecar {
        self.ours.as_ref().expect("a node with sidecar-dns")
    }

    /// That part of `status --json`.
    pub fn kernel_cache(&self) -> Value {
        self.server().json(&["status"])["kernel_cache"].take()
    }

    /// The queries that the server says it would have saved so far.
    pub fn forecast(&self) -> f64 {
        let metric = |it: &Sidecar| it.metric("sidecar_dns_namespace_avoidable_queries_total", &[]);
        let server = self.ours.as_ref().filter(|_| self.cache == Cache::OursObserving);
        server.map_or(0.0, |it| self.inside().run(|| metric(it)))
    }

    pub fn queries_at_coredns(&self) -> f64 {
        self.replicas.iter().map(Replica::queries).sum()
    }
}

/// As kube-proxy would: each new flow goes to a replica that is chosen at random.
fn route_services(replicas: u8) {
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").expect("turn forwarding on");
    let choices = (0..replicas).map(|index| format!("{index} : {}", coredns::address(index)));
    let rule = format!(
        "ip daddr {{ {KUBE_DNS}, {KUBE_DNS_UPSTREAM} }} dnat to numgen random mod {replicas} map {{ {} }};",
        Vec::from_iter(choices).join(", ")
    );
    run(command("nft").arg(format!(
        "table ip proxy {{
            chain prerouting {{ type nat hook prerouting priority -100; {rule} }}
            chain output {{ type nat hook output priority -100; {rule} }}
            chain postrouting {{ type nat hook postrouting priority 100; oifname eth0 masquerade; }}
        }}"
    )));
}
