//! A running cluster, and a copy of `deploy/` to edit and apply as its operator would.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testbed::node::image::Store;
use testbed::node::pod::Pod;
use testbed::node::{self, Node, POD_PATIENCE, PodNetwork, Setup, Stack};
use testbed::process::{command, run};
use testbed::wait::wait_for;

use crate::manifests::Checkout;

pub const IMAGE: &str = "localhost/sidecar-dns:test";
pub const LOCAL_IP: &str = "169.254.20.11";
/// The chart's default where the cluster has only IPv6.
const LOCAL_IP_V6: &str = "fd00:90de:d95::2";

pub const DAC_OVERRIDE: u64 = 1 << 1;
pub const NET_BIND_SERVICE: u64 = 1 << 10;
pub const NET_ADMIN: u64 = 1 << 12;
/// NET_ADMIN, NET_RAW, SYS_ADMIN and BPF.
pub const FOR_ATTACHING: u64 = NET_ADMIN | 1 << 13 | 1 << 21 | 1 << 39;

const COREFILE: &str = "\
.:53 {
    errors
    health
    ready
    kubernetes cluster.local in-addr.arpa ip6.arpa {
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
    }
    prometheus :9153
    forward . /etc/resolv.conf
    cache 30
    loop
    reload
}
";

/// Builds the real Dockerfile. Later calls find every layer in the cache.
/// With `QUICK_IMAGE` set, it takes the tests' own binary and saves the release build.
pub fn build_image() -> Store {
    let store = Store::open(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("images"));
    match std::env::var_os("QUICK_IMAGE") {
        Some(_) => store.build_around(env!("CARGO_BIN_EXE_sidecar-dns").as_ref(), IMAGE),
        None => store.build_product(env!("CARGO_MANIFEST_DIR").as_ref(), IMAGE),
    }
    store
}

pub fn signal(pid: u32, name: &str) {
    run(command("busybox").args(["kill", name, &pid.to_string()]));
}

pub struct World {
    pub node: Node,
    pub checkout: Checkout,
}

impl World {
    pub fn start(cluster_name: &str) -> Self {
        Self::start_on(cluster_name, PodNetwork::Routed)
    }

    pub fn start_on(cluster_name: &str, network: PodNetwork) -> Self {
        Self::start_with(cluster_name, Setup { network, ..Setup::default() })
    }

    /// CoreDNS and the pods `ordinary` and `node-local` start on the first node. `node.add_second` adds another.
    pub fn start_with(cluster_name: &str, setup: Setup) -> Self {
        let store = build_image();
        let (coredns, client) = ("localhost/coredns:test", "localhost/client:test");
        store.build_from_programs(coredns, &["coredns"], &["coredns"]);
        store.build_from_programs(client, &["busybox", "kubectl"], &["busybox", "sleep", "inf"]);
        let node = Node::start_with(cluster_name, setup, &store, &[IMAGE, coredns, client]);
        drop(store);
        let world = Self { node, checkout: Checkout::new() };
        world.checkout.set("newName: ", "localhost/sidecar-dns");
        world.checkout.set("newTag: ", "test");
        world.checkout.set("CLUSTER_NAME=", cluster_name);
        let cluster_dns = setup.stack.cluster_dns();
        let local_ip = world.local_ip();
        world.checkout.set("CLUSTER_DNS=", cluster_dns[0]);
        world.checkout.set("LOCAL_IP=", local_ip);

        world.set_coredns_extra("");
        let objects = include_str!("cluster.yaml")
            .replace("$CLUSTER_DNS", &json!(cluster_dns[0]).to_string())
            .replace("[$ALL_DNS]", &json!(cluster_dns).to_string())
            .replace("$LOCAL_IP", &json!(local_ip).to_string());
        world.checkout.files.write("cluster.yaml", objects);
        world.kubectl("apply -f cluster.yaml --server-side --field-manager kops");
        world.wait_for_rollout("deployment/coredns", "kube-dns");
        world.kubectl("wait --for condition=Ready --timeout 120s pod/ordinary pod/node-local");
        world
    }

    pub fn local_ip(&self) -> &'static str {
        if self.node.setup.stack == Stack::Ipv6 { LOCAL_IP_V6 } else { LOCAL_IP }
    }

    /// Runs kubectl beside the copy of `deploy/`.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.checkout.run(self.node.cluster.kubectl(), arguments)
    }

    pub fn helm(&self) -> Command {
        let mut helm = self.checkout.helm();
        helm.env("KUBECONFIG", self.node.cluster.admin_kubeconfig());
        helm.env("KUBECACHEDIR", self.checkout.files.path("kubectl-cache"));
        helm
    }

    /// Gives CoreDNS's ConfigMap its usual block and `extra`.
    pub fn set_coredns_extra(&self, extra: &str) {
        let config = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": { "name": "coredns", "namespace": "kube-system" },
            "data": { "Corefile": format!("{COREFILE}{extra}") },
        });
        self.checkout.files.write("coredns.json", config.to_string());
        self.kubectl("apply -f coredns.json --server-side --field-manager kops");
    }

    /// Quicker than waiting for CoreDNS to reload and for its cache to expire.
    pub fn restart_coredns(&self) {
        self.kubectl("-n kube-system rollout restart deployment/coredns");
        self.wait_for_rollout("deployment/coredns", "kube-dns");
    }

    /// Waits until the new pods are ready and the old ones are gone. None may have crashed.
    #[track_caller]
    pub fn wait_for_rollout(&self, workload: &str, app: &str) {
        self.kubectl(&format!("-n kube-system rollout status --timeout 120s {workload}"));
        self.wait_for_old_pods_to_go(app);
    }

    #[track_caller]
    pub fn wait_for_old_pods_to_go(&self, app: &str) {
        let pods = wait_for("the old pods to go", POD_PATIENCE, || {
            let pods = self.node.pods(&format!("k8s-app={app}"));
            pods.iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null()).then_some(pods)
        });
        for pod in pods {
            for container in pod["status"]["containerStatuses"].as_array().expect("containers") {
                assert_eq!(container["restartCount"], 0, "{container}");
            }
        }
    }

    #[track_caller]
    pub fn wait_for_no_pod(&self, app: &str) {
        let pods = || self.node.pods(&format!("k8s-app={app}"));
        wait_for("the pods to go", POD_PATIENCE, || pods().is_empty().then_some(()));
    }

    pub fn deploy_daemonset(&self) {
        self.kubectl("apply -k deploy/daemonset");
        self.wait_for_rollout("daemonset/sidecar-dns-node", "sidecar-dns-node");
    }

    /// Runs our binary in a pod with the node's network, as the manual does, and waits for its success.
    pub fn run_on_node(&self, arguments: &str) {
        let created = self.kubectl(&format!(
            "-n kube-system debug node/{} --profile netadmin --image {IMAGE} \
             -- /sidecar-dns {arguments}",
            node::NAME
        ));
        let mut words = created.split_whitespace();
        let pod = words.find(|word| word.starts_with("node-debugger-")).expect("a pod's name");
        let succeeded = "--for jsonpath={.status.phase}=Succeeded --timeout 120s";
        self.kubectl(&format!("-n kube-system wait {succeeded} pod/{pod}"));
    }

    /// Asks the kernel how our container in an app's pod runs. `capabilities` is a bit mask.
    #[track_caller]
    pub fn assert_confined(&self, app: &str, capabilities: u64) {
        self.assert_pod_confined(&self.pod(app), capabilities);
    }

    #[track_caller]
    pub fn assert_pod_confined(&self, pod: &str, capabilities: u64) {
        let pid = self.node.pid(pod, "sidecar-dns").expect("a running container");
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let bounding = format!("CapBnd:\t{capabilities:016x}\n");
        for expected in ["Uid:\t65532\t", "NoNewPrivs:\t1\n", "Seccomp:\t2\n", &bounding] {
            assert!(status.contains(expected), "no {expected:?} in {status}");
        }
        let mounts = fs::read_to_string(format!("/proc/{pid}/mounts")).unwrap();
        for target in ["/", "/node/etc"] {
            let mut rows = mounts.lines().map(|row| row.split(' ').collect::<Vec<_>>());
            assert!(rows.any(|row| row[1] == target && row[3].starts_with("ro,")), "{mounts}");
        }
        let from_the_node = fs::read_dir(format!("/proc/{pid}/root/node/etc")).unwrap();
        assert_eq!(Vec::from_iter(from_the_node.map(|it| it.unwrap().file_name())), ["hosts"]);
        let resolvers = fs::read_to_string(format!("/proc/{pid}/root/etc/resolv.conf")).unwrap();
        assert_eq!(resolvers.trim(), format!("nameserver {}", self.node.setup.stack.upstream()));
    }

    /// The name of one of an app's pods.
    pub fn pod(&self, app: &str) -> String {
        let pods = self.node.pods(&format!("k8s-app={app}"));
        pods[0]["metadata"]["name"].as_str().expect("a name").to_owned()
    }

    /// The name of an app's pod on one node.
    #[track_caller]
    pub fn pod_on(&self, node: &str, app: &str) -> String {
        let pods = self.node.pods(&format!("k8s-app={app}"));
        let pod = pods.iter().find(|pod| pod["spec"]["nodeName"] == node);
        pod.expect("a pod on that node")["metadata"]["name"].as_str().expect("a name").to_owned()
    }

    /// Starts a client pod in `default`, and waits for it. `spec` has more fields, such as `nodeName`.
    pub fn add_client(&self, name: &str, mut spec: Value) {
        spec["containers"] = json!([{ "name": "client", "image": "localhost/client:test" }]);
        let pod = json!({ "metadata": { "name": name }, "spec": spec });
        self.node.cluster.call("POST", "/api/v1/namespaces/default/pods", &pod);
        self.kubectl(&format!("wait --for condition=Ready --timeout 120s pod/{name}"));
    }

    /// Writes the node's hosts file as kOps does, with or without an entry for the API server.
    pub fn write_hosts(&self, address: Option<&str>) {
        let entry = address.map(|address| format!("{address}\t{}\n", self.node.cluster.host()));
        self.node.write_hosts(&format!(
            "127.0.0.1 localhost\n\n# Begin host entries managed by kops - do not edit\n\
             {}# End host entries managed by kops\n",
            entry.unwrap_or_default()
        ));
    }

    /// Fetches the issuer's discovery document, and then the keys that it points to, from within a
    /// pod. The client is kubectl: Go's resolver and TLS, with the pod's own token and authority.
    pub fn discover(&self, pod: &str) -> Result<(), String> {
        let issuer = format!("https://{}", self.node.cluster.host());
        let get = |path: &str| {
            let account = "/var/run/secrets/kubernetes.io/serviceaccount";
            let script = format!(
                "kubectl --server {issuer} --certificate-authority {account}/ca.crt \
                 --token $(busybox cat {account}/token) --request-timeout 10s get --raw {path}"
            );
            let mut exec = self.node.cluster.kubectl();
            let output = exec.args(["exec", pod, "--", "busybox", "sh", "-c", &script]).output();
            let output = output.expect("run kubectl");
            serde_json::from_slice::<Value>(&output.stdout)
                .map_err(|_| String::from_utf8_lossy(&output.stderr).into_owned())
        };
        let document = get("/.well-known/openid-configuration")?;
        assert_eq!(document["issuer"], issuer);
        let keys = document["jwks_uri"].as_str().and_then(|uri| uri.strip_prefix(&issuer));
        assert!(get(keys.expect("keys at the issuer"))?["keys"][0].is_object());
        Ok(())
    }

    #[track_caller]
    pub fn assert_no_such_host(&self, pod: &str) {
        let error = self.discover(pod).expect_err("discovery should fail");
        assert!(error.contains("no such host"), "{error}");
    }

    /// A client pod's network. It is known by its process, so it does not outlast a restart.
    pub fn client(&self, pod: &str) -> Pod {
        Pod::of_process(self.node.pid(pod, "client").expect("a running client"))
    }

    /// Runs one of this machine's programs in a client pod's network. It needs no API server.
    pub fn beside(&self, pod: &str, program: &str) -> Command {
        let pid = self.node.pid(pod, "client").expect("a running client");
        let mut nsenter = command("nsenter");
        nsenter.args(["--net", "--target", &pid.to_string(), program]);
        nsenter
    }

    /// Waits for a pod to get just this address from `server`, over UDP and then over TCP.
    #[track_caller]
    pub fn wait_for_answer(&self, pod: &str, server: &str, name: &str, address: &str) {
        for transport in ["+notcp", "+tcp"] {
            let mut dig = self.beside(pod, "dig");
            dig.args(["-t", if address.contains(':') { "AAAA" } else { "A" }]);
            dig.args([&format!("@{server}"), name, transport, "+short", "+tries=1", "+time=1"]);
            wait_for(&format!("{name} to be {address} ({transport})"), POD_PATIENCE, || {
                (dig.output().expect("run dig").stdout.trim_ascii() == address.as_bytes())
                    .then_some(())
            });
        }
    }
}
