//! What many nodes ask of a real API server, from its audit log: at a start, idle, and after a crash.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use testbed::cluster::{AuditLog, Cluster};
use testbed::scratch::Scratch;
use testbed::sidecar::{Sidecar, Site};
use testbed::wait::wait_for;

const USER: &str = "node";
/// Half the mean life of a watch. From then on, nodes that started together count as in steady state.
const WARM_UP: Duration = Duration::from_secs(225);
/// Covers the list that checks a resumed watch.
const AFTERMATH: Duration = Duration::from_secs(150);
const LARGE_CLUSTER: f64 = 5000.0;

#[derive(clap::Args)]
pub struct Options {
    /// How many servers to run
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=500))]
    nodes: u32,
    /// For how long idle requests are counted, in seconds
    #[arg(long, default_value_t = 900, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    idle: u64,
}

/// Gives a Markdown table. It needs namespaces of its own.
pub fn run(options: &Options, binary: &Path) -> String {
    let files = Scratch::default();
    let audit = AuditLog::of_user(USER);
    let mut cluster = Cluster::start(audit.options());
    let binding = json!({
        "metadata": { "name": USER },
        "roleRef": { "kind": "ClusterRole", "name": "cluster-admin" },
        "subjects": [{ "kind": "User", "name": USER }],
    });
    cluster.call("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding);
    let identity = cluster.authority.client(USER);
    let kubeconfig = cluster.kubeconfig(json!({
        "client-certificate": files.write("crt", identity.certificate),
        "client-key": files.write("key", identity.key),
    }));
    let kubeconfig = files.write("kubeconfig", kubeconfig);

    let mut table = String::from(
        "| When | Lists a node | Watches a node | Discoveries a node | Seconds | \
         Mean a second, 5,000 nodes | Busiest second, 5,000 nodes |\n|---|--:|--:|--:|--:|--:|--:|\n",
    );
    let mut seen = 0;
    let mut new_requests = || {
        let new = Vec::from_iter(audit.requests().into_iter().skip(seen));
        seen += new.len();
        new
    };
    let block = format!("endpoints k8s.local {{\nkubeconfig {}\n}}", kubeconfig.display());
    let nodes: Vec<_> = (0..options.nodes).map(|_| Site::new(binary).start_block(&block)).collect();
    await_sync(&nodes);
    table += &row("Start", &new_requests(), options.nodes, None);

    eprintln!("Idle for {} s", WARM_UP.as_secs() + options.idle);
    sleep(WARM_UP);
    new_requests();
    sleep(Duration::from_secs(options.idle));
    table += &row("Idle", &new_requests(), options.nodes, Some(options.idle));

    eprintln!("Killing the API server, and starting it again");
    cluster.kill_apiserver();
    cluster.start_apiserver();
    sleep(AFTERMATH);
    await_sync(&nodes);
    table + &row("After a restart", &new_requests(), options.nodes, Some(AFTERMATH.as_secs()))
}

fn await_sync(nodes: &[Sidecar]) {
    for node in nodes {
        wait_for("every node to be in sync", Duration::from_secs(60), || {
            (node.metric("sidecar_dns_source_synced", &["endpoints"]) == 1.0).then_some(())
        });
    }
}

/// Without `seconds` there are no rates, since they would be those of our own starting of nodes.
fn row(title: &str, requests: &[Value], nodes: u32, seconds: Option<u64>) -> String {
    let each = |count: usize| count as f64 / f64::from(nodes);
    let [lists, watches, gets] = ["list", "watch", "get"]
        .map(|verb| each(requests.iter().filter(|request| request["verb"] == verb).count()));
    let mut by_second = BTreeMap::<_, usize>::new();
    for request in requests {
        let time = request["requestReceivedTimestamp"].as_str().expect("a time");
        *by_second.entry(time.split('.').next()).or_default() += 1;
    }
    let rates = seconds.map_or(" | |".into(), |seconds| {
        let mean = each(requests.len()) * LARGE_CLUSTER / seconds as f64;
        let busiest = each(by_second.into_values().max().unwrap_or(0)) * LARGE_CLUSTER;
        format!("{seconds} | {mean:.0} | {busiest:.0}")
    });
    format!("| {title} | {lists:.1} | {watches:.1} | {gets:.1} | {rates} |\n")
}
