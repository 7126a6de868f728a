//! `deploy/takeover` from its install to its removal, under pods that were there before it.

use std::fs;
use std::time::Instant;

use testbed::node::network::{SERVICE_NAME, dns_address, ip, lookup};
use testbed::node::pod::Pod;
use testbed::node::{self, CLUSTER_DNS, POD_PATIENCE, PodNetwork};
use testbed::pods::node_state;
use testbed::steady::{SteadyClient, assert_no_failure, assert_only_kills_failed};
use testbed::wait::{wait_for, wait_until};

use super::world::{DAC_OVERRIDE, FOR_ATTACHING, LOCAL_IP, NET_BIND_SERVICE, World, signal};

const APP: &str = "sidecar-dns-node";

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl coredns dig"]
fn costs_running_pods_nothing_from_the_install_to_the_removal() {
    node::isolated(|| {
        fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "1").unwrap();
        let world = World::start_on("demo.k8s.local", PodNetwork::Bridge);
        world.wait_for_answer("ordinary", CLUSTER_DNS, SERVICE_NAME, CLUSTER_DNS);
        wait_until("the pods' links to settle", || ip("address show tentative").is_empty());
        let (before, pods) = (node_state(), Pods::of(&world));

        install(&world, &pods);
        upgrade(&world, &pods);
        let figures = kills(&world, &pods) + &hang(&world, &pods);
        fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/takeover.txt"), figures).unwrap();

        let clients = pods.ask_steadily(SERVICE_NAME);
        the_address_is_put_back(&world);
        a_bad_corefile_crash_loops(&world);
        back_to_the_daemonset_and_forth(&world, &pods);
        world.kubectl("delete -k deploy/takeover");
        world.wait_for_no_pod(APP);
        assert_no_failure(clients, "a crash loop, a rollback and the removal");

        let client = SteadyClient::start(&pods.ordinary, &[dns_address(CLUSTER_DNS)], SERVICE_NAME);
        world.run_on_node(&format!("setup-node --undo {LOCAL_IP} --intercept {CLUSTER_DNS}"));
        client.assert_no_failure("the undoing");
        assert_eq!(node_state(), before);
    });
}

/// They are known by their processes, so a restart of either would fail the test.
struct Pods {
    ordinary: Pod,
    node_local: Pod,
    api_name: String,
}

impl Pods {
    fn of(world: &World) -> Self {
        let api_name = world.node.cluster.host();
        Self {
            ordinary: world.client("ordinary"),
            node_local: world.client("node-local"),
            api_name,
        }
    }

    fn with_resolvers(&self) -> [(&Pod, &'static str); 2] {
        [(&self.ordinary, CLUSTER_DNS), (&self.node_local, LOCAL_IP)]
    }

    fn ask_steadily(&self, name: &str) -> [SteadyClient; 2] {
        self.with_resolvers()
            .map(|(pod, server)| SteadyClient::start(pod, &[dns_address(server)], name))
    }

    /// CoreDNS does not know the name.
    #[track_caller]
    fn wait_for_api_name(&self) {
        for (pod, server) in self.with_resolvers() {
            wait_for("the API name", POD_PATIENCE, || lookup(pod, server, &self.api_name)?.pop());
        }
    }
}

fn apply(world: &World) {
    world.kubectl("apply -k deploy/takeover");
    world.wait_for_rollout("daemonset/sidecar-dns-node", APP);
}

fn server_pid(world: &World) -> u32 {
    world.node.pid(&world.pod(APP), "sidecar-dns").expect("a running server")
}

/// A process has no sockets by the time that it is a zombie with no other thread.
fn wait_for_death(pid: u32) {
    wait_for("the server to die", POD_PATIENCE, || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok();
        status
            .is_none_or(|it| it.contains("(zombie)") && it.contains("Threads:\t1\n"))
            .then_some(())
    });
}

fn install(world: &World, pods: &Pods) {
    world.assert_no_such_host("ordinary");
    let client = SteadyClient::start(&pods.ordinary, &[dns_address(CLUSTER_DNS)], SERVICE_NAME);
    apply(world);
    client.assert_no_failure("the install");
    for pod in ["ordinary", "node-local"] {
        assert_eq!(world.discover(pod), Ok(()), "{pod}");
    }
    world.assert_confined(APP, DAC_OVERRIDE | NET_BIND_SERVICE | FOR_ATTACHING);
    let status = fs::read_to_string(format!("/proc/{}/status", server_pid(world))).unwrap();
    assert!(status.contains(&format!("CapPrm:\t{NET_BIND_SERVICE:016x}\n")), "{status}");
}

/// The API name would fail if even one query fell back to CoreDNS.
fn upgrade(world: &World, pods: &Pods) {
    // Over TCP, only `LOCAL_IP` knows it.
    let ask = |(pod, _)| SteadyClient::start(pod, &[dns_address(LOCAL_IP)], &pods.api_name);
    let (old, clients) = (world.pod(APP), pods.with_resolvers().map(ask));
    world.kubectl("-n kube-system rollout restart daemonset/sidecar-dns-node");
    world.wait_for_rollout("daemonset/sidecar-dns-node", APP);
    assert_ne!(world.pod(APP), old);
    assert_no_failure(clients, "an upgrade");
}

fn kills(world: &World, pods: &Pods) -> String {
    let clients = pods.ask_steadily(SERVICE_NAME);
    let kill = |_| {
        let (pid, start) = (server_pid(world), Instant::now());
        signal(pid, "-KILL");
        wait_for_death(pid);
        let span = start..Instant::now();
        pods.wait_for_api_name();
        clients[0].wait_for_answers(100);
        span
    };
    let kills: Vec<_> = (0..5).map(kill).collect();
    assert_only_kills_failed(clients, &kills)
}

fn hang(world: &World, pods: &Pods) -> String {
    // Until its startup probe has passed, a container has no liveness probe.
    let ready = "--for condition=Ready --timeout 120s";
    world.kubectl(&format!("-n kube-system wait {ready} pod/{}", world.pod(APP)));
    let (pid, start) = (server_pid(world), Instant::now());
    signal(pid, "-STOP");
    wait_for_death(pid);
    let elapsed = start.elapsed();
    assert_eq!(lookup(&pods.ordinary, CLUSTER_DNS, SERVICE_NAME).unwrap(), [CLUSTER_DNS]);
    pods.wait_for_api_name();
    format!("a stopped server was killed after {elapsed:.1?}\n")
}

fn the_address_is_put_back(world: &World) {
    let holder = || ip(&format!("-brief address show to {LOCAL_IP}"));
    let interface = holder().split_whitespace().next().unwrap().to_owned();
    ip(&format!("address delete {LOCAL_IP}/32 dev {interface}"));
    wait_until("the watcher's log line", || {
        let log = world.kubectl(&format!("-n kube-system logs {} -c watch-node", world.pod(APP)));
        log.contains(&format!("put back {LOCAL_IP}"))
    });
    assert!(holder().contains(LOCAL_IP));
}

fn a_bad_corefile_crash_loops(world: &World) {
    let old = world.pod(APP);
    let shipped = world.checkout.edit("takeover/Corefile", |text| text.replace("health", "helth"));
    world.kubectl("apply -k deploy/takeover");
    let crashes = || {
        let pods = world.node.pods(&format!("k8s-app={APP}"));
        let new = pods.iter().find(|pod| pod["metadata"]["name"] != *old)?;
        let mut containers = new["status"]["containerStatuses"].as_array()?.iter();
        containers.find(|each| each["name"] == "sidecar-dns")?["restartCount"].as_u64()
    };
    let wait_for_more_than =
        |count| wait_for("a crash", POD_PATIENCE, || crashes().filter(|&crashes| crashes > count));
    wait_for_more_than(0);
    // Until now the old pod has served. From now on the crashing one is alone.
    world.kubectl(&format!("-n kube-system delete pod {old}"));
    wait_for_more_than(wait_for_more_than(0) + 1);
    world.checkout.edit("takeover/Corefile", |_| shipped);
}

fn back_to_the_daemonset_and_forth(world: &World, pods: &Pods) {
    world.deploy_daemonset();
    world.run_on_node(&format!("setup-node --undo --intercept {CLUSTER_DNS}"));
    let addresses = pods.with_resolvers().map(|(pod, server)| lookup(pod, server, &pods.api_name));
    assert_eq!(addresses.map(|found| found.unwrap().len()), [0, 1]);
    apply(world);
    pods.wait_for_api_name();
}
