//! The caches that a node can have. Each is started from a thread in the node's namespace.

use std::net::Ipv4Addr;

use testbed::namespace::add_address;
use testbed::process::{Process, command, run};
use testbed::scratch::Scratch;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::{PATIENCE, wait_for};

use super::{Cluster, KUBE_DNS, coredns};

/// The second Service for CoreDNS that NodeLocal DNSCache's manifest adds.
pub const KUBE_DNS_UPSTREAM: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 11);
const NODE_LOCAL_IP: Ipv4Addr = Ipv4Addr::new(169, 254, 20, 10);

/// Among a node's files, the folders in which the container runtime lists its pods.
pub const NAMESPACES: &str = "netns";
pub const CNI_RESULTS: &str = "results";

const COREFILE: &str = include_str!("../../../deploy/transparent/Corefile");
const API_NAMES: &str = include_str!("../../../deploy/transparent/api-names.conf");
const SETTINGS: &str = include_str!("../../../deploy/settings/kustomization.yaml");

#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    None,
    NodeLocal,
    Ours,
    /// The same settings, but a line in CoreDNS's Corefile keeps `search_shortcut` off.
    OursWithoutShortcut,
    /// With `--observe-only`.
    OursObserving,
}

impl Cache {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "No cache",
            Self::NodeLocal => "NodeLocal DNSCache",
            Self::Ours => "sidecar-dns",
            Self::OursWithoutShortcut => "sidecar-dns, shortcut off",
            Self::OursObserving => "sidecar-dns, observing",
        }
    }
}

/// The variables that the kustomizations give to the server.
fn settings() -> impl Iterator<Item = (&'static str, &'static str)> {
    SETTINGS.lines().filter_map(|line| line.trim().strip_prefix("- ")?.split_once('='))
}

/// A local name, if the server's hosts file has it.
pub fn api_name(label: &str) -> String {
    let (_, cluster) = settings().find(|it| it.0 == "CLUSTER_NAME").expect("a cluster's name");
    format!("{label}.internal.{cluster}")
}

/// With the files of deploy/transparent. Its hosts file is `hosts`, in the site's folder.
pub fn start_ours(cluster: &Cluster, cache: Cache, node: Ipv4Addr, files: &Scratch) -> Sidecar {
    let site = Site { http: (Ipv4Addr::LOCALHOST, 9254).into(), ..Site::new(&cluster.sidecar) };
    let config_map = format!("kube-system/{}", coredns::config_map(cache));
    let adapt = |text: &str| {
        let text = text.replace("/node/etc/hosts", "hosts").replace("/tmp/", "");
        text.replace("kube-system/coredns", &config_map)
    };
    site.files.write("Corefile", adapt(COREFILE));
    site.files.write("api-names.conf", adapt(API_NAMES));
    site.files.write("hosts", "");
    let mut serve = site.serve_command();
    serve.args(["--intercept", "kube-system/kube-dns", "--netns-dir"]).arg(files.path(NAMESPACES));
    serve.arg("--cni-results").arg(files.path(CNI_RESULTS));
    serve.args((cache == Cache::OursObserving).then_some("--observe-only"));
    serve.envs(settings()).envs(cluster.environment());
    serve.env("NODE_IP", node.to_string()).env_remove("KUBECONFIG");
    let server = Sidecar { process: Process::spawn(&mut serve), site };
    wait_for("the server to be ready", 3 * PATIENCE, || {
        let is_ready = server.control(&["status"]).status.success()
            && server.metric("sidecar_dns_service_watch_synced", &[]) == 1.0;
        is_ready.then_some(())
    });
    server
}

/// With the settings of its manifest: it holds the `kube-dns` address, asks CoreDNS over TCP for
/// the cluster's zones, and asks the node's resolver for all other names.
pub fn start_node_local(files: &Scratch) -> Process {
    let addresses = [NODE_LOCAL_IP, KUBE_DNS].map(|it| it.to_string());
    addresses.iter().for_each(|it| add_address(it));
    let (listed, spaced) = (addresses.join(","), addresses.join(" "));
    let block = |zone: &str, cache: &str, forward: &str| {
        let common = format!("errors\nreload\nloop\nbind {spaced}\nprometheus :9253");
        format!("{zone}:53 {{\n{common}\ncache {cache}\nforward . {forward}\n}}\n")
    };
    let coredns = format!("{KUBE_DNS_UPSTREAM} {{\nforce_tcp\n}}");
    let blocks = [
        block("cluster.local", "{\nsuccess 9984 30\ndenial 9984 5\n}", &coredns),
        block("in-addr.arpa", "30", &coredns),
        block("ip6.arpa", "30", &coredns),
        block(".", "30", "/etc/resolv.conf"),
    ];
    files.write("Corefile.base", blocks.concat());
    // Its own rules do the same, but need iptables, and come only after a minute.
    run(command("nft").arg(format!(
        "table ip node_local {{
            chain prerouting {{ type filter hook prerouting priority raw; ip daddr {{ {listed} }} notrack; }}
            chain output {{ type filter hook output priority raw; ip saddr {{ {listed} }} notrack; }}
        }}"
    )));
    let mut serve = command("node-cache");
    serve.args(["-localip", &listed, "-setupinterface=false", "-setupiptables=false"]);
    serve.args(["-basecorefile", "Corefile.base", "-conf", "Corefile"]);
    let process = Process::spawn(serve.current_dir(files.root()));
    process.wait_for_log("CoreDNS-");
    process
}
