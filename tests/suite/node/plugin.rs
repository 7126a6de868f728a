//! Steps of other tests: `kubectl sidecar-dns`.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use testbed::node::network::{SERVICE_NAME, dns_address};
use testbed::node::{self, CLUSTER_DNS, POD_PATIENCE};
use testbed::process::run;
use testbed::steady::SteadyClient;
use testbed::wait::wait_for;

use super::world::{LOCAL_IP, World};

/// Gives the exit code, and all that was printed.
pub fn attempt(world: &World, line: &str) -> (Option<i32>, String) {
    let deploy = world.checkout.files.path("deploy");
    let mut kubectl = world.node.cluster.kubectl();
    kubectl.env("PATH", format!("{}:{}", deploy.display(), std::env::var("PATH").unwrap()));
    let output = kubectl.arg("sidecar-dns").args(line.split(' ')).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
pub fn plugin(world: &World, line: &str) -> String {
    let (code, text) = attempt(world, line);
    assert_eq!(code, Some(0), "{line}: {text}");
    text
}

#[track_caller]
pub fn json(world: &World, line: &str) -> Value {
    let text = plugin(world, &format!("{line} --json"));
    text.parse().unwrap_or_else(|_| panic!("{line}: {text}"))
}

#[track_caller]
pub fn assert_fails(world: &World, line: &str, cause: &str) {
    let (code, text) = attempt(world, line);
    assert!(code == Some(1) && text.contains(cause), "{line}: {code:?} {text}");
}

/// For the transparent cache, while the pod `ordinary` asks steadily.
pub fn one_pod_is_shown_and_flushed(world: &World) {
    let status = plugin(world, "status");
    let row = status.lines().nth(1).unwrap();
    assert!(row.starts_with(node::NAME) && row.ends_with(" ok"), "{status}");
    assert!(plugin(world, "status --pod default/ordinary").contains("KERNEL CACHE"));

    let explain = "explain www.example.com --pod default/ordinary";
    let lookup = json(world, explain);
    let conf = world.kubectl("exec ordinary -- busybox cat /etc/resolv.conf");
    let search = conf.lines().find_map(|it| it.strip_prefix("search ")).unwrap().split(' ');
    let resolver = &lookup["resolver"];
    assert_eq!(json!([resolver["search"], resolver["ndots"]]), json!([Vec::from_iter(search), 5]));
    assert_eq!([&resolver["origin"], &resolver["nameserver"]], ["runtime", CLUSTER_DNS]);

    let last_step = || json(world, explain)["steps"].as_array_mut().unwrap().pop().unwrap();
    let step = wait_for("the pod's entry", POD_PATIENCE, || {
        run(world.beside("ordinary", "dig").args([&format!("@{CLUSTER_DNS}"), "www.example.com"]));
        Some(last_step()).filter(|it| it["source"] == "entry")
    });
    assert!(step["answer"][0].as_str().unwrap().ends_with(" IN A 192.0.2.80"), "{step}");
    plugin(world, "flush example.com --pod default/ordinary");
    assert_eq!(last_step()["source"], "cluster");

    let top = json(world, "top --for 1 --pod default/ordinary");
    let clients = top["clients"].as_array().unwrap().iter().map(|it| it["pod"].clone());
    assert_eq!(Value::from_iter(clients), json!(["default/ordinary"]));
    let name = SERVICE_NAME.trim_end_matches('.');
    assert!(plugin(world, "tail --for 0.2 --pod default/ordinary").contains(name));
    assert!(!plugin(world, "tail --for 0.2 --pod default/node-local").contains(name));

    assert_fails(world, "explain web --pod default/absent", "cannot find the pod default/absent");
    assert_fails(world, "explain web --pod default/node-local", "asks 169.254.20.11");
    assert_fails(world, "status -n default", "no pod has a container named sidecar-dns");
}

/// While a node has an old server, and a new one that crashes.
pub fn a_stuck_upgrade_shows_and_hinders_nothing(world: &World) {
    assert_fails(world, "status", "4 servers: 3 ready");
    assert!(plugin(world, "explain kubernetes --pod default/ordinary").contains("ndots:5"));
    assert!(plugin(world, "top --for 1").contains("default/ordinary"));
}

/// For the DaemonSet without the kernel cache.
pub fn the_shared_cache_is_shown(world: &World) {
    run(world.beside("node-local", "dig").args([&format!("@{LOCAL_IP}"), "www.example.com"]));
    let explained = plugin(world, "explain www.example.com. --pod default/node-local");
    assert!(explained.contains("A: NOERROR, from the server's cache"), "{explained}");
    assert_fails(world, "explain web --pod default/ordinary", &format!("asks {CLUSTER_DNS}"));
    assert_fails(world, "flush --pod default/node-local", "no pod has entries of its own");
}

pub fn the_stub_is_found(world: &World) {
    assert!(plugin(world, "status").ends_with("2 servers: 2 ready, 0 with trouble\n"));
    let explained = plugin(world, &format!("explain {}", world.node.cluster.host()));
    assert!(explained.contains("A: NOERROR, local"), "{explained}");
    assert_fails(world, "tail --pod default/ordinary", "the stub's only client is CoreDNS");
}

/// For the transparent cache on two nodes, which have the pods `ordinary` and `far`.
pub fn both_nodes_are_covered(world: &World) {
    let ask =
        |pod| SteadyClient::start(&world.client(pod), &[dns_address(CLUSTER_DNS)], SERVICE_NAME);
    let clients = ["ordinary", "far"].map(ask);
    let status = json(world, "status");
    let nodes =
        BTreeSet::from_iter(status.as_array().unwrap().iter().map(|it| it["node"].as_str()));
    assert_eq!(nodes, [Some(node::NAME), Some(node::SECOND_NAME)].into());

    let top = json(world, "top --for 1");
    let rows = top["clients"].as_array().unwrap();
    let queries_of = |pod: &str| -> u64 {
        rows.iter().filter(|it| it["pod"] == pod).filter_map(|it| it["queries"].as_u64()).sum()
    };
    let (near, far) = (queries_of("default/ordinary"), queries_of("default/far"));
    assert!(
        near > 0 && far > 0 && top["names"][0]["queries"].as_u64() >= Some(near + far),
        "{top}"
    );

    let address = world.kubectl("get pod far -o jsonpath={.status.podIP}");
    wait_for("the entry of the pod on the second node", POD_PATIENCE, || {
        let explained = plugin(world, &format!("explain {SERVICE_NAME} --pod default/far"));
        explained.contains(&format!("entry   NOERROR for {address}, ")).then_some(())
    });
    assert_eq!(plugin(world, "flush").matches("cache entries removed").count(), 2);
    assert_eq!(attempt(world, "tail").0, Some(2));
    clients.into_iter().for_each(|it| _ = it.assert_no_failure("the plugin's commands"));
}
