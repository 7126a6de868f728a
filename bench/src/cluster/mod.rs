//! A real API server with several nodes, each of which has another cache, and a CoreDNS of its own.
//!
//! All nodes use the same addresses behind NAT, so each runs its cache with the shipped settings.

mod caches;
mod coredns;
mod network;
mod node;
pub mod outside;

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

pub use caches::{Cache, api_name};
pub use node::Node;
use serde_json::{Value, json};
use testbed::cluster::{Cluster as ApiServer, Options};
use testbed::namespace::{bind_mount, cover};
use testbed::process::{command, raise_descriptor_limit, run};
use testbed::scratch::Scratch;

pub const KUBE_DNS: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 10);
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces";

pub struct Cluster {
    /// The version of the `coredns` on PATH.
    pub coredns: coredns::Version,
    /// Makes each CoreDNS that starts from now on log its queries.
    pub logs_queries: bool,
    sidecar: PathBuf,
    replicas: u8,
    api: ApiServer,
    _files: Scratch,
}

impl Cluster {
    /// It needs namespaces of its own. `kube-dns` has one replica.
    pub fn start(sidecar: &Path) -> Self {
        raise_descriptor_limit();
        run(command("mount").args(["-t", "tmpfs", "tmpfs", "/run"]));
        cover("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n");
        cover("/etc/nsswitch.conf", "hosts: files dns\n");
        outside::start_resolver();
        // Each pod mounts its own over this one, which `cover` does not allow.
        let files = Scratch::default();
        run(command("umount").arg("/etc/resolv.conf"));
        let resolvers = files.write("resolv.conf", format!("nameserver {}\n", outside::RESOLVER));
        bind_mount(&resolvers, "/etc/resolv.conf");

        let api = ApiServer::start(Options::default());
        write_service_account(&api);
        let mut cluster = Self {
            coredns: coredns::Version::on_path(),
            logs_queries: false,
            sidecar: sidecar.to_owned(),
            replicas: 0,
            api,
            _files: files,
        };
        let spec = json!({ "clusterIP": KUBE_DNS, "ports": ports() });
        cluster.create("kube-system", "services", "kube-dns", json!({ "spec": spec }));
        cluster.add_slice("kube-system", "kube-dns", &[]);
        cluster.set_replicas(1);
        for cache in [Cache::Ours, Cache::OursWithoutShortcut] {
            cluster.add_corefile(coredns::config_map(cache), &coredns::corefile(&cluster, cache));
        }
        cluster
    }

    /// It is dated long ago, since `search_shortcut` stays off for minutes after an edit.
    fn add_corefile(&self, name: &str, corefile: &str) {
        let data = json!({ "data": { "Corefile": corefile } });
        let mut made = self.create("kube-system", "configmaps", name, data);
        let writer = &mut made["metadata"]["managedFields"][0];
        writer["time"] = "2020-01-01T00:00:00Z".into();
        // The API server ignores a change of the time alone.
        writer["manager"] = "kubeadm".into();
        self.api.call("PUT", &format!("/api/v1/namespaces/kube-system/configmaps/{name}"), &made);
    }

    /// For the nodes that start from now on.
    pub fn set_replicas(&mut self, count: u8) {
        self.replicas = count;
        let addresses = Vec::from_iter((0..count).map(coredns::address));
        let path = format!("{SLICES}/kube-system/endpointslices/kube-dns");
        self.api.call("PATCH", &path, &json!({ "endpoints": endpoints(&addresses) }));
    }

    pub fn add_namespace(&self, name: &str) {
        self.api.call("POST", "/api/v1/namespaces", &json!({ "metadata": { "name": name } }));
    }

    pub fn add_service(&self, namespace: &str, name: &str) -> Ipv4Addr {
        let made =
            self.create(namespace, "services", name, json!({ "spec": { "ports": ports() } }));
        made["spec"]["clusterIP"].as_str().and_then(|it| it.parse().ok()).expect("a cluster IP")
    }

    pub fn add_headless_service(&self, namespace: &str, name: &str, addresses: &[Ipv4Addr]) {
        let spec = json!({ "clusterIP": "None", "ports": ports() });
        self.create(namespace, "services", name, json!({ "spec": spec }));
        self.add_slice(namespace, name, addresses);
        // CoreDNS 1.8 reads these instead.
        let addresses = Vec::from_iter(addresses.iter().map(|it| json!({ "ip": it })));
        let subsets = json!({ "subsets": [{ "addresses": addresses, "ports": ports() }] });
        self.create(namespace, "endpoints", name, subsets);
    }

    fn add_slice(&self, namespace: &str, service: &str, addresses: &[Ipv4Addr]) {
        let slice = json!({
            "metadata": { "name": service, "labels": { "kubernetes.io/service-name": service } },
            "addressType": "IPv4",
            "endpoints": endpoints(addresses),
            "ports": ports(),
        });
        self.api.call("POST", &format!("{SLICES}/{namespace}/endpointslices"), &slice);
    }

    fn create(&self, namespace: &str, resource: &str, name: &str, mut object: Value) -> Value {
        object["metadata"] = json!({ "name": name });
        self.api.call("POST", &format!("/api/v1/namespaces/{namespace}/{resource}"), &object)
    }

    /// What the kubelet tells each container.
    fn environment(&self) -> [(&'static str, String); 2] {
        let api = self.api.address();
        [
            ("KUBERNETES_SERVICE_HOST", api.ip().to_string()),
            ("KUBERNETES_SERVICE_PORT", api.port().to_string()),
        ]
    }
}

/// Where CoreDNS and sidecar-dns look for it in a pod. /run is the benchmark's own.
fn write_service_account(api: &ApiServer) {
    let (folder, admin) = (Path::new("/run/secrets/kubernetes.io/serviceaccount"), api.admin());
    fs::create_dir_all(folder).expect("make a folder");
    for (name, text) in
        [("token", &*admin.token), ("ca.crt", &admin.authority), ("namespace", "kube-system")]
    {
        fs::write(folder.join(name), text).expect("write a credential");
    }
}

fn ports() -> Value {
    json!([
        { "name": "dns", "port": 53, "protocol": "UDP" },
        { "name": "dns-tcp", "port": 53, "protocol": "TCP" },
    ])
}

fn endpoints(addresses: &[Ipv4Addr]) -> Value {
    let endpoint = |it| json!({ "addresses": [it], "conditions": { "ready": true } });
    addresses.iter().map(endpoint).collect()
}
