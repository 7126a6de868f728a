//! What turns an API server into a node that runs pods and routes Services.

use std::process::Command;

use serde_json::json;

use super::{CLUSTER_DNS, NAME, NODE_IP, PAUSE_IMAGE, PodNetwork, UPSTREAM, cgroup};
use crate::cluster::Cluster;
use crate::namespace::{add_address, cover};
use crate::process::{Process, command, find_program, run};
use crate::scratch::Scratch;
use crate::wait::wait_until;

pub const PODS: &str = "203.0.113.0/24";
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

/// Hides the machine's state folders, and makes an uplink.
pub fn prepare() {
    for folder in ["/run", "/var/lib", "/var/log"] {
        run(command("mount").args(["-t", "tmpfs", "tmpfs", folder]));
    }
    // As on a node, so that a container sees the namespaces of later pods.
    run(command("mount").args(["--make-shared", "/run"]));
    for (name, value) in TUNABLES {
        cover(&format!("/proc/sys/{name}"), value);
    }
    cgroup::enter();
    add_uplink();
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
    add_address(UPSTREAM);
    let corefile = format!(
        r#"
        . {{
            bind {UPSTREAM}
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

pub fn containerd(files: &Scratch, network: PodNetwork) -> Process {
    let plugin = find_program("host-local").expect("the CNI plugins are on PATH");
    let plugins = plugin.parent().expect("a folder");
    let ipam = json!({ "type": "host-local", "subnet": PODS, "routes": [{ "dst": "0.0.0.0/0" }] });
    let plugin = match network {
        PodNetwork::Routed => json!({ "type": "ptp", "ipam": ipam }),
        PodNetwork::Bridge => json!({ "type": "bridge", "isGateway": true, "ipam": ipam }),
    };
    let network = json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": [plugin] });
    files.write("cni/pods.conflist", network.to_string());
    let networks = files.path("cni");
    let config = format!(
        r#"
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        containerd.snapshotter = "native"
        cni.bin_dir = {plugins:?}
        cni.conf_dir = {networks:?}
        "#
    );
    let config = files.write("containerd.toml", config);
    let containerd = Process::spawn(cgroup::confined("containerd").arg("--config").arg(config));
    wait_until("containerd's socket", || std::path::Path::new(SOCKET).exists());
    containerd
}

pub fn ctr() -> Command {
    let mut ctr = command("ctr");
    ctr.args(["--address", SOCKET, "--namespace", "k8s.io"]);
    ctr
}

pub fn kubernetes(cluster: &Cluster) -> [Process; 4] {
    let files = &cluster.files;
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "cgroupsPerQOS": false,
        "clusterDNS": [CLUSTER_DNS],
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
        "resolvConf": files.write("resolv.conf", format!("nameserver {UPSTREAM}\n")),
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    });
    files.write("kubelet.json", kubelet.to_string());

    let start = |mut command: Command, flags: &str| {
        command.current_dir(files.root()).arg("--kubeconfig=admin.kubeconfig");
        Process::spawn(command.args(flags.split_whitespace()))
    };
    [
        start(
            cgroup::confined("kubelet"),
            &format!("--config=kubelet.json --hostname-override={NAME} --node-ip={NODE_IP}"),
        ),
        start(command("kube-scheduler"), "--leader-elect=false --secure-port=0"),
        controller_manager(cluster),
        kube_proxy(cluster, "nftables", PODS),
    ]
}

pub fn kube_proxy(cluster: &Cluster, mode: &str, pod_ranges: &str) -> Process {
    Process::spawn(command("kube-proxy").current_dir(cluster.files.root()).args([
        "--kubeconfig=admin.kubeconfig",
        &format!("--proxy-mode={mode}"),
        &format!("--hostname-override={NAME}"),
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
