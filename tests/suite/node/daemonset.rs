//! The DaemonSet through an upgrade, an outage and its removal.

use std::fs;
use std::path::Path;
use std::process::Command;

use testbed::node::{self, CLUSTER_DNS, POD_PATIENCE};
use testbed::process::{Process, Signal, command, run};
use testbed::wait::{wait_for, wait_until};

use super::on_call;
use super::world::{LOCAL_IP, World, signal};

const APP: &str = "sidecar-dns-node";

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl coredns dig dnsperf"]
fn survives_upgrades_and_an_outage_and_can_be_removed() {
    node::isolated(|| {
        // The hosts file lacks the name, so each new container must get it some other way in time.
        let mut world = World::start("demo.k8s.local");
        world.deploy_daemonset();
        wait_for_our_name(&world);
        on_call::a_noisy_pod_is_named(&world);
        on_call::a_wrong_upstream_stops_the_rollout(&world);
        let figures = upgrades_lose_no_query(&world) + &full_caches_fit_the_memory_limit(&world);
        fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/daemonset.txt"), figures).unwrap();
        restarts_without_the_api_server(&mut world);
        removal_takes_the_address_off(&world);
    });
}

fn wait_for_our_name(world: &World) {
    let cluster = &world.node.cluster;
    let address = cluster.options.address.to_string();
    world.wait_for_answer("node-local", LOCAL_IP, &cluster.host(), &address);
}

fn upgrades_lose_no_query(world: &World) -> String {
    let service = "kube-dns.kube-system.svc.cluster.local";
    world.wait_for_answer("node-local", LOCAL_IP, service, CLUSTER_DNS);
    let names = [&world.node.cluster.host(), service, "www.example.com"];
    let queries =
        world.checkout.files.write("queries", names.map(|name| format!("{name} A\n")).concat());

    let mut load = Process::spawn(dnsperf(world, &queries).args(["-l", "240", "-S", "1"]));
    let progress = |load: &Process| load.log().lines().count();
    load.wait_for_log("Sending queries");

    for _ in 0..3 {
        let old = world.pod(APP);
        world.kubectl("-n kube-system rollout restart daemonset/sidecar-dns-node");
        world.wait_for_rollout("daemonset/sidecar-dns-node", APP);
        assert_ne!(world.pod(APP), old);
    }
    // A line comes each second, and a query counts as lost only after its five.
    let upgraded = progress(&load);
    wait_until("the last queries to time out", || progress(&load) > upgraded + 6);
    assert_eq!(load.exit_status(), None, "the load ended before the upgrades did");
    load.signal(Signal::INT);
    load.wait_for_exit();

    let report = load.log();
    let completed = field(&report, "Queries completed:")[0];
    assert_eq!(field(&report, "Queries lost:")[0], "0", "{report}");
    assert_eq!(field(&report, "Response codes:")[..2], ["NOERROR", completed], "{report}");
    let rate: f64 = field(&report, "Queries per second:")[0].parse().unwrap();
    assert!(rate >= 2000.0, "{report}");
    format!("three upgrades: {completed} queries at {rate:.0} a second, none lost\n")
}

/// 3,000 queries a second, none sent twice, from many sockets so that every pod gets a share.
fn dnsperf(world: &World, queries: &Path) -> Command {
    let mut dnsperf = world.beside("node-local", "dnsperf");
    dnsperf.args(["-s", LOCAL_IP, "-Q", "3000", "-c", "32", "-t", "5", "-d"]).arg(queries);
    dnsperf
}

/// The words after `name` on its line.
fn field<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    let line = text.lines().find_map(|line| line.trim().strip_prefix(name));
    line.unwrap_or_else(|| panic!("no {name} in {text}")).split_whitespace().collect()
}

/// Also gives the figures behind the manifests' requests and limits.
fn full_caches_fit_the_memory_limit(world: &World) -> String {
    let pod = world.pod(APP);
    let pid = world.node.pid(&pod, "sidecar-dns").expect("a running container");
    let cpu_nanoseconds = || -> u64 {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let stats =
            threads.filter_map(|task| fs::read_to_string(task.path().join("schedstat")).ok());
        stats.map(|stat| field(&stat, "")[0].parse::<u64>().unwrap()).sum()
    };
    let measure = |work: &str, count: u64, name: &dyn Fn(u64) -> String| {
        let queries: String = (0..count).map(|index| name(index) + " A\n").collect();
        let before = cpu_nanoseconds();
        let report =
            run(dnsperf(world, &world.checkout.files.write("queries", queries)).args(["-n", "1"]));
        assert_eq!(world.node.pid(&pod, "sidecar-dns"), Some(pid), "the container was killed");
        assert!(!report.contains("SERVFAIL"), "{report}");
        let microseconds = (cpu_nanoseconds() - before) / count / 1000;
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let peak = field(&status, "VmHWM:")[0];
        format!("{work}: {microseconds} µs of CPU a query, at most {peak} KiB resident\n")
    };
    // Enough denials and enough addresses to fill each of the two caches.
    let new_name = |index| match index % 4 {
        0 => format!("n{index}.default.svc.cluster.local"),
        1 => format!("{}-{}-0-1.default.pod.cluster.local", index >> 8, index & 255),
        2 => format!("n{index}.example.org"),
        _ => format!("n{index}.www.example.com"),
    };
    measure("local names", 9_000, &|_| world.node.cluster.host())
        + &measure("new names", 48_000, &new_name)
}

fn restarts_without_the_api_server(world: &mut World) {
    let pod = world.pod(APP);
    let old = world.node.pid(&pod, "sidecar-dns").expect("a running container");
    world.node.cluster.kill_apiserver();
    signal(old, "-KILL");
    wait_for("a new container", POD_PATIENCE, || {
        world.node.pid(&pod, "sidecar-dns").filter(|&new| new != old)
    });
    wait_for_our_name(world);
    world.wait_for_answer("node-local", LOCAL_IP, "www.example.com", "192.0.2.80");
    world.node.cluster.start_apiserver();
}

fn removal_takes_the_address_off(world: &World) {
    let is_on_node = || !run(command("ip").args(["address", "show", "to", LOCAL_IP])).is_empty();
    world.kubectl("delete -k deploy/daemonset");
    // Its watcher would put the address back.
    world.wait_for_no_pod(APP);
    assert!(is_on_node());
    world.run_on_node(&format!("setup-node --undo {LOCAL_IP}"));
    assert!(!is_on_node());
}
