//! What turns an API server into a node that runs pods and routes Services.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::addresses::{self, FIRST, Host, Stack};
use super::network::ip;
use super::{NAME, NODE_IP, PAUSE_IMAGE, PodNetwork, Setup, UPSTREAM, cgroup};
use crate::cluster::Cluster;
use crate::namespace::{add_address, cover};
use crate::process::{Process, command, find_program, run};
use crate::scratch::Scratch;
use crate::wait::wait_until;

pub const PODS: &str = addresses::PODS[0];
const SOCKET: &str = "/run/containerd/containerd.sock";

/// The kubelet insists on these machine-wide settings. It is shown plain files that hold them.
const TUNABLES: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// The OCI runtime that containerd starts pods with.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Runtime {
    #[default]
    Runc,
    Crun,
}

impl Runtime {
    pub fn name(self) -> &'static str {
        match self {
            Self::Runc => "runc",
            Self::Crun => "crun",
        }
    }
}

/// Hides the machine's state folders, and makes an uplink.
pub fn prepare() {
    ["/run", "/var/lib", "/var/log"].into_iter().for_each(mount_tmpfs);
    for (name, value) in TUNABLES {
        cover(&format!("/proc/sys/{name}"), value);
    }
    cgroup::enter();
    share_mounts();
    add_uplink();
}

pub fn mount_tmpfs(folder: &str) {
    run(command("mount").args(["-t", "tmpfs", "tmpfs", folder]));
}

/// As systemd does, so that a container sees the namespaces of later pods. The mounts were private
/// until now, so nothing reaches the machine's own.
pub fn share_mounts() {
    run(command("mount").args(["--make-rshared", "/"]));
}

/// Gives the first node's uplink the cluster's IP families.
pub fn set_uplink_families(stack: Stack) {
    if stack != Stack::Ipv4 {
        ip(&format!("address add {} dev uplink nodad", FIRST.address[1]));
        ip("-6 route add default dev uplink");
    }
    if stack == Stack::Ipv6 {
        ip("-4 address flush dev uplink");
    }
}

/// It leads nowhere.
pub fn add_uplink() {
    for arguments in [
        "link add uplink up type bridge",
        &format!("address add {NODE_IP} dev uplink"),
        "route add default dev uplink",
    ] {
        run(command("ip").args(arguments.split(' ')));
    }
}

/// The resolver of the node's network: it knows `www.example.com` and the names below it, and denies the rest.
pub fn upstream(files: &Scratch) -> Process {
    upstream_at(files, UPSTREAM)
}

pub fn upstream_at(files: &Scratch, address: &str) -> Process {
    add_address(address);
    let corefile = format!(
        r#"
        . {{
            bind {address}
            template IN A www.example.com {{
                answer "{{{{ .Name }}}} 60 IN A 192.0.2.80"
            }}
            template ANY ANY {{
                rcode NXDOMAIN
                authority ". 60 IN SOA ns.example.com. admin.example.com. 1 60 60 60 60"
            }}
        }}
        "#
    );
    Process::spawn(command("coredns").arg("-conf").arg(files.write("upstream.conf", corefile)))
}

pub fn containerd(files: &Scratch, host: &Host, setup: Setup, runtime: Runtime) -> Process {
    let plugin = find_program("host-local").expect("the CNI plugins are on PATH");
    let plugins = plugin.parent().expect("a folder");
    let ranges = setup.stack.all(host.pods.map(|subnet| json!([{ "subnet": subnet }])));
    let routes = setup.stack.all(["0.0.0.0/0", "::/0"].map(|all| json!({ "dst": all })));
    let ipam = json!({ "type": "host-local", "ranges": ranges, "routes": routes });
    let plugin = match setup.network {
        PodNetwork::Routed => json!({ "type": "ptp", "ipam": ipam }),
        PodNetwork::Bridge => json!({ "type": "bridge", "isGateway": true, "ipam": ipam }),
    };
    let network = json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": [plugin] });
    files.write("cni/pods.conflist", network.to_string());
    let networks = files.path("cni");
    let runtime = runtime.name();
    let config = format!(
        r#"
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni.bin_dir = {plugins:?}
        cni.conf_dir = {networks:?}
        [plugins."io.containerd.grpc.v1.cri".containerd]
        snapshotter = "native"
        default_runtime_name = "{runtime}"
        runtimes.{runtime}.runtime_type = "io.containerd.runc.v2"
        runtimes.{runtime}.options = {{ BinaryName = "{runtime}", Root = "/run/containerd/{runtime}" }}
        "#
    );
    let config = files.write("containerd.toml", config);
    let containerd = Process::spawn(cgroup::confined("containerd").arg("--config").arg(config));
    wait_until("containerd's socket", || Path::new(SOCKET).exists());
    containerd
}

pub fn ctr() -> Command {
    let mut ctr = command("ctr");
    ctr.args(["--address", SOCKET, "--namespace", "k8s.io"]);
    ctr
}

pub fn import(archive: &Path) {
    run(ctr().args(["images", "import", "--snapshotter=native"]).arg(archive));
}

/// A node's kubelet and kube-proxy.
pub fn agents(cluster: &Cluster, host: &Host, stack: Stack) -> [Process; 2] {
    let (files, name) = (&cluster.files, host.name);
    let resolvers = format!("nameserver {}\n", stack.upstream());
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "cgroupsPerQOS": false,
        "clusterDNS": [stack.cluster_dns()[0]],
        "clusterDomain": "cluster.local",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        // Twenty restarts would otherwise take over an hour.
        "crashLoopBackOff": { "maxContainerRestartPeriod": "1s" },
        "featureGates": { "KubeletCrashLoopBackOffMax": true },
        "enforceNodeAllocatable": [],
        "evictionHard": { "memory.available": "1Mi" },
        "failCgroupV1": false,
        "failSwapOn": false,
        "makeIPTablesUtilChains": false,
        "oomScoreAdj": 0,
        "protectKernelDefaults": true,
        "resolvConf": files.write(&format!("{name}/resolv.conf"), resolvers),
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    });
    let config = files.write(&format!("{name}/kubelet.json"), kubelet.to_string());
    let kubelet = Process::spawn(cgroup::confined("kubelet").current_dir(files.root()).args([
        "--kubeconfig=admin.kubeconfig",
        &format!("--config={}", config.display()),
        &format!("--hostname-override={name}"),
        &format!("--node-ip={}", stack.list(host.address)),
    ]));
    [kubelet, kube_proxy_on(name, cluster, "nftables", &stack.list(addresses::PODS))]
}

pub fn scheduler(cluster: &Cluster) -> Process {
    Process::spawn(command("kube-scheduler").current_dir(cluster.files.root()).args([
        "--kubeconfig=admin.kubeconfig",
        "--leader-elect=false",
        "--secure-port=0",
    ]))
}

pub fn kube_proxy(cluster: &Cluster, mode: &str, pod_ranges: &str) -> Process {
    kube_proxy_on(NAME, cluster, mode, pod_ranges)
}

fn kube_proxy_on(node: &str, cluster: &Cluster, mode: &str, pod_ranges: &str) -> Process {
    Process::spawn(command("kube-proxy").current_dir(cluster.files.root()).args([
        "--kubeconfig=admin.kubeconfig",
        &format!("--proxy-mode={mode}"),
        &format!("--hostname-override={node}"),
        &format!("--cluster-cidr={pod_ranges}"),
        // Zeros leave the machine's settings alone.
        "--oom-score-adj=0",
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    ]))
}

pub fn controller_manager(cluster: &Cluster) -> Process {
    Process::spawn(command("kube-controller-manager").current_dir(cluster.files.root()).args([
        "--kubeconfig=admin.kubeconfig",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=200",
        "--root-ca-file=ca.crt",
        "--service-account-private-key-file=service-account.key",
    ]))
}
