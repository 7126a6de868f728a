//! Cilium's agent on a node with no kubelet and no operator. It changes the whole machine, so it runs only in a guest.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use testbed::cluster::Cluster;
use testbed::node::network::ip;
use testbed::node::pod::Pod;
use testbed::node::{NAME, NODE_IP, PODS};
use testbed::pods::identify;
use testbed::process::{Process, command, find_program, run};
use testbed::wait::wait_for;
use testbed::{http, vm};

use super::compiler::{self, SOURCES};

const START_LIMIT: Duration = Duration::from_secs(900);
const HEALTH: SocketAddr = on_loopback(9879);
const METRICS: SocketAddr = on_loopback(9962);

/// As Cilium's chart sets them, where the agent's own defaults differ.
const AS_IN_THE_CHART: &str = "--identity-allocation-mode=crd --dnsproxy-enable-transparent-mode
    --enable-well-known-identities=false --preallocate-bpf-maps=false --monitor-aggregation=medium";
/// One node needs no tunnel, and DNS rules need no Envoy. The rest only makes the start shorter.
const LEAN: &str = "--routing-mode=native --disable-envoy-version-check --enable-ipv6=false
    --enable-health-checking=false --enable-endpoint-health-checking=false --enable-gops=false
    --enable-monitor=false --enable-drift-checker=false --enable-dynamic-config=false --trace-sock=false
    --bpf-events-trace-enabled=false --bpf-events-policy-verdict-enabled=false --endpoint-regen-interval=0";

const fn on_loopback(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), port)
}

/// What sends a Service's packets to its endpoints.
#[derive(Clone, Copy, PartialEq)]
pub enum Services {
    KubeProxy,
    /// Cilium changes a socket's peer, so a query has a replica's address when it leaves the pod.
    SocketLoadBalancing,
}

/// Cilium's source tree, where its build leaves the agent as `daemon/cilium-agent`.
fn source() -> PathBuf {
    let agent = find_program("cilium-agent").expect("cilium-agent is on PATH");
    let agent = agent.canonicalize().expect("follow the link to cilium-agent");
    let source = agent.ancestors().nth(2).filter(|it| it.join("bpf/bpf_lxc.c").exists());
    source
        .unwrap_or_else(|| panic!("{agent:?} is not in Cilium's source; see docs/testing.md"))
        .into()
}

/// Runs outside the guest, and creates the objects that the operator and the kubelet would.
pub fn prepare(cluster: &Cluster) {
    compiler::serve(cluster);
    let kinds = source().join("pkg/k8s/apis/cilium.io/client/crds");
    run(cluster.kubectl().args(["create", "--validate=false", "--recursive", "-f"]).arg(kinds));
    let node = json!({
        "metadata": { "name": NAME },
        "spec": { "podCIDR": PODS },
        "status": { "addresses": [{ "type": "InternalIP", "address": NODE_IP }] },
    });
    cluster.call("POST", "/api/v1/nodes", &node);
}

pub struct Agent {
    _process: Process,
}

impl Agent {
    pub fn start(cluster: &Cluster, services: Services) -> Self {
        assert!(vm::is_guest(), "the agent would change this machine");
        fs::create_dir_all(SOURCES).unwrap();
        run(command("cp").arg("-r").arg(source().join("bpf")).arg(SOURCES));
        let (compiler, path) = (compiler::install(cluster), std::env::var("PATH").unwrap());

        let mut agent = command("cilium-agent");
        agent.env("PATH", format!("{}:{path}", compiler.display()));
        agent.env("K8S_NODE_NAME", NAME);
        agent.args([AS_IN_THE_CHART, LEAN].into_iter().flat_map(str::split_whitespace));
        agent.args([
            "--ipam=kubernetes",
            &format!("--lib-dir={SOURCES}"),
            &format!("--ipv4-native-routing-cidr={PODS}"),
            &format!("--kube-proxy-replacement={}", services == Services::SocketLoadBalancing),
            &format!("--agent-health-port={}", HEALTH.port()),
            &format!("--prometheus-serve-addr={METRICS}"),
        ]);
        let mut process =
            Process::spawn(agent.arg("--k8s-kubeconfig-path").arg(cluster.admin_kubeconfig()));
        wait_for("Cilium's agent", START_LIMIT, || {
            assert_eq!(process.exit_status(), None, "cilium-agent exited");
            http::try_get(HEALTH, "/healthz").ok().filter(|it| it.status == 200)
        });
        Self { _process: process }
    }

    /// Does what the kubelet and the runtime would. The pod's label `k8s-app` is `app`.
    pub fn add_pod(
        &self,
        cluster: &Cluster,
        namespace: &str,
        name: &str,
        app: &str,
    ) -> (Pod, Ipv4Addr) {
        let objects = format!("/api/v1/namespaces/{namespace}");
        let account = json!({ "metadata": { "name": name } });
        cluster.call("POST", &format!("{objects}/serviceaccounts"), &account);
        let pod = json!({
            "metadata": { "name": name, "labels": { "k8s-app": app } },
            "spec": { "nodeName": NAME, "serviceAccountName": name, "containers": [{ "name": "a", "image": "none" }] },
        });
        cluster.call("POST", &format!("{objects}/pods"), &pod);

        ip(&format!("netns add {name}"));
        let network = json!({ "cniVersion": "1.0.0", "name": "cilium", "type": "cilium-cni" });
        let network = cluster.files.write("cilium.conf", network.to_string());
        let call = |verb: &str| {
            let mut plugin = command("cilium-cni");
            plugin.stdin(File::open(&network).unwrap()).envs([
                ("CNI_COMMAND", verb),
                // Cilium names an interface after the first five characters of the ID.
                ("CNI_CONTAINERID", &format!("{name:0<64}")),
                ("CNI_NETNS", &format!("/run/netns/{name}")),
                ("CNI_IFNAME", "eth0"),
                ("CNI_PATH", "/opt/cni/bin"),
                ("CNI_ARGS", &format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}")),
            ]);
            plugin.output().unwrap()
        };
        // The plugin gives up if the agent takes long to compile the first pod's program, and the kubelet tries again.
        let mut result = call("ADD");
        if !result.status.success() {
            call("DEL");
            result = call("ADD");
        }
        assert!(result.status.success(), "cilium-cni: {result:?}");
        let result: Value = serde_json::from_slice(&result.stdout).unwrap();
        let address = result["ips"][0]["address"].as_str().expect("an address");
        let address: Ipv4Addr = address.trim_end_matches("/32").parse().unwrap();

        let status =
            json!({ "status": { "phase": "Running", "podIP": address, "hostIP": NODE_IP } });
        cluster.call("PATCH", &format!("{objects}/pods/{name}/status"), &status);
        identify(cluster, namespace, name);
        (Pod::named(name), address)
    }

    /// The packets that a policy has dropped so far.
    pub fn policy_drops(&self) -> u64 {
        http::metric(METRICS, "cilium_drop_count_total", &[r#"reason="Policy denied""#]) as u64
    }
}
