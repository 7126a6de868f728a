//! A node whose CoreDNS runs the Corefile of its ConfigMap, and a server with the shipped Corefile and rights.

use std::cell::Cell;
use std::fs;
use std::net::UdpSocket;

use serde_json::{Value, json};
use testbed::cluster::Cluster;
use testbed::dns::{self, Message, RecordType, ResponseCode};
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{Network, ProxyMode, SERVICE_NAME, dns_address, lookup};
use testbed::node::pod::Pod;
use testbed::pods::{KUBE_DNS, ask, client, shipped_file};
use testbed::process::{Process, run};
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_for, wait_until};

pub const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/coredns";
/// The option with which an edit is waited out in 4 s.
pub const QUICK: &str = "settle 1s";
pub const RELOAD: &str = "reload 2s 1s";

/// CoreDNS's Corefile, with `directives` on line 2. Its TTL is longer than any wait, so only an event can end a denial.
pub fn corefile(directives: &str) -> String {
    format!(
        ".:53 {{
            {directives}
            kubernetes cluster.local {{
                pods insecure
                ttl 600
            }}
            log . \"asked {{name}}\"
            {RELOAD}
        }}\n"
    )
}

pub struct World {
    pub coredns: Process,
    pub network: Network,
    names: Cell<u32>,
}

impl World {
    pub fn start() -> Self {
        let mut network = Network::start(ProxyMode::Nftables);
        network.kill_coredns();
        let (cluster, text) = (&network.cluster, corefile(""));
        let manifests = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/transparent");
        run(cluster.kubectl().args(["apply", "-k", manifests]));
        let config_map = json!({ "metadata": { "name": "coredns" }, "data": { "Corefile": text } });
        cluster.call("POST", "/api/v1/namespaces/kube-system/configmaps", &config_map);
        // With `kubeconfig`, a Corefile is not plain.
        let account = "/var/run/secrets/kubernetes.io/serviceaccount";
        fs::create_dir_all(account).unwrap();
        fs::write(format!("{account}/token"), cluster.admin().token).unwrap();
        fs::write(format!("{account}/ca.crt"), cluster.admin().authority).unwrap();
        Self { coredns: start_coredns(&network, &text), network, names: Cell::default() }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.network.cluster
    }

    /// Changes only the ConfigMap.
    pub fn edit(&self, text: &str) {
        self.cluster().call("PATCH", CONFIG_MAP, &json!({ "data": { "Corefile": text } }));
    }

    pub fn restart_coredns(&mut self, text: &str) {
        self.coredns.kill();
        self.coredns = start_coredns(&self.network, text);
    }

    /// Does as the kubelet, and leaves the rest to `reload`.
    pub fn mount(&self, text: &str) {
        self.cluster().files.replace("Corefile", text);
    }

    /// It serves pods, and a socket of its own. `option` is for `search_shortcut`.
    pub fn serve(&self, option: &str) -> Sidecar {
        let own = "cluster.local:$PORT {
            bind $IP
            prometheus $HTTP
            cache 600 {
                denial 9984 5
                serve_stale 1h verify
            }
            service_watch
            import shortcut=
            forward . service://kube-system/kube-dns
        }\n";
        let text = (shipped_file("transparent/Corefile") + own)
            .replace("kube-system/coredns\n", &format!("kube-system/coredns\n{option}\n"))
            .replace("9984 30", "9984 600")
            .replace(":{$HTTP_PORT}", "$HTTP");
        let cluster = self.cluster();
        let user = json!({ "token": cluster.token("kube-system", "sidecar-dns-node") });
        let server = crate::sidecar()
            .file("Corefile", &text)
            .file("kubeconfig", &cluster.kubeconfig(user))
            .env("KUBECONFIG", "kubeconfig")
            .env("CLUSTER_DOMAIN", "cluster.local")
            .intercept(&[KUBE_DNS])
            .start();
        wait_until("the program", || {
            server.json(&["status"])["kernel_cache"]["pods"].as_u64() >= Some(3)
        });
        server
    }

    /// One on the node that asks our socket, and a pod.
    pub fn clients(&self, server: &Sidecar) -> [Client; 2] {
        [Client::of_socket(server), Client::of_pod(&self.network.routed, CLUSTER_DNS)]
    }

    /// A name below `parent` that nobody has asked.
    pub fn new_name(&self, parent: &str) -> String {
        format!("host{}.{parent}.cluster.local", self.names.replace(self.names.get() + 1))
    }

    pub fn was_asked(&self, name: &str) -> bool {
        // CoreDNS logs after it replies.
        self.coredns.wait_until_idle();
        self.coredns.log().contains(&format!("asked {}.", name.to_lowercase()))
    }

    /// Whether a new name below `parent` is denied without CoreDNS.
    pub fn is_cut_short(&self, client: &Client, parent: &str) -> bool {
        let name = self.new_name(parent);
        client.ask(&name).metadata.response_code == ResponseCode::NXDomain && !self.was_asked(&name)
    }

    #[track_caller]
    pub fn wait_for_shortcut(&self, clients: &[Client], parent: &str) {
        for client in clients {
            wait_until(&format!("the shortcut below {parent}"), || {
                self.is_cut_short(client, parent)
            });
        }
    }
}

fn start_coredns(network: &Network, text: &str) -> Process {
    let (files, api) = (&network.cluster.files, network.cluster.address());
    files.write("Corefile", text);
    let mut coredns = Pod::named("coredns").command("coredns");
    coredns.current_dir(files.root());
    coredns.env("KUBERNETES_SERVICE_HOST", api.ip().to_string());
    coredns.env("KUBERNETES_SERVICE_PORT", api.port().to_string());
    let coredns = Process::spawn(&mut coredns);
    // Its TCP listener comes first, and it denies nothing before it has listed the Services.
    coredns.wait_for_log("CoreDNS-");
    wait_until("CoreDNS", || {
        lookup(&Pod::of_process(std::process::id()), CLUSTER_DNS, SERVICE_NAME)
            .is_some_and(|it| !it.is_empty())
    });
    coredns
}

pub struct Client {
    socket: UdpSocket,
    place: Pod,
}

impl Client {
    pub fn of_socket(server: &Sidecar) -> Self {
        Self {
            socket: dns::udp_socket(server.site.dns, PATIENCE).unwrap(),
            place: Pod::of_process(std::process::id()),
        }
    }

    pub fn of_pod(pod: &Pod, server: &str) -> Self {
        Self { socket: client(pod, server), place: pod.clone() }
    }

    #[track_caller]
    pub fn exchange(&self, query: &Message) -> Message {
        ask(&self.socket, query)
    }

    #[track_caller]
    pub fn ask(&self, name: &str) -> Message {
        self.exchange(&dns::query(name, RecordType::A))
    }

    /// What this client gets without us, since TCP always reaches CoreDNS.
    pub fn exchange_with_coredns(&self, query: &Message) -> Message {
        self.place.run(|| dns::tcp(dns_address(CLUSTER_DNS), query))
    }

    pub fn ask_coredns(&self, name: &str) -> Message {
        self.exchange_with_coredns(&dns::query(name, RecordType::A))
    }

    pub fn agrees_with_coredns(&self, name: &str) -> bool {
        let outcome = |reply: Message| (reply.metadata.response_code, dns::answers(&reply));
        outcome(self.ask(name)) == outcome(self.ask_coredns(name))
    }
}

#[track_caller]
pub fn wait_until_on(server: &Sidecar) {
    wait_for("the shortcut", 3 * PATIENCE, || {
        (server.json(&["status"])["search_shortcut"]["on"] == true).then_some(())
    });
}

/// Gives the cause, once its reason has `text`.
#[track_caller]
pub fn wait_until_off(server: &Sidecar, text: &str) -> Value {
    wait_for(&format!("the shortcut to be off for {text}"), PATIENCE, || {
        let cause = server.json(&["status"])["search_shortcut"]["cause"].take();
        cause["reason"].as_str()?.contains(text).then_some(cause)
    })
}

/// It is headless if `address` is `None`.
pub fn add_service(cluster: &Cluster, namespace: &str, name: &str, address: &str) {
    let namespaces = json!({ "metadata": { "name": namespace } }).to_string();
    let created = cluster.admin().request("POST", "/api/v1/namespaces", &namespaces).unwrap();
    assert!([201, 409].contains(&created.status), "{created:?}");
    let ports = json!([{ "name": "http", "port": 80, "protocol": "TCP" }]);
    let service =
        json!({ "metadata": { "name": name }, "spec": { "clusterIP": address, "ports": ports } });
    cluster.call("POST", &format!("/api/v1/namespaces/{namespace}/services"), &service);
}
