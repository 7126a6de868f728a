//! Two pods meet the same troubles at the same time. The chart serves one, which must never do worse than its twin.

mod client;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use testbed::dns::{self, RecordType};
use testbed::namespace::bind_mount;
use testbed::node::network::{SERVICE_NAME, dns_address, lookup};
use testbed::node::pod::Pod;
use testbed::node::{self, CLUSTER_DNS, POD_PATIENCE};
use testbed::process::{command, raise_descriptor_limit, run};
use testbed::wait::{wait_for, wait_until};

use self::client::{Client, Kind, Tally};
use super::helm::Release;
use super::world::{World, signal};

const APP: &str = "names-node";
const SERVED: &str = "ordinary";
/// The clients name their server, so this pod's own resolver does not matter.
const TWIN: &str = "node-local";
/// Served too, but in another Kubernetes namespace.
const NEIGHBOUR: &str = "neighbour";
/// The server sees only the network namespaces in this folder.
const NETNS_DIR: &str = "/run/served";
const REPLICAS: usize = 2;
const ALL_NAMES: &[Kind] = &[Kind::Repeated, Kind::NewInCluster, Kind::NewOutside];

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl helm coredns dig"]
fn a_pod_never_does_worse_than_its_twin_without_us() {
    node::isolated(|| {
        let world = World::start("prod.example.com");
        raise_descriptor_limit();
        let twins = Twins::install(&world);
        a_policy_ends_only_its_own_namespace_s_entries(&twins);
        a_replica_hangs(&twins);
        coredns_is_rolled_out(&twins);
        coredns_is_down(&twins);
        coredns_is_overloaded(&twins);
        we_are_upgraded(&twins);
    });
}

fn a_policy_ends_only_its_own_namespace_s_entries(twins: &Twins) {
    let is_held = |name| twins.control(&format!("explain {name} --json"))[0]["held"] != json!([]);
    let learn = |pod: &Pod, name| {
        wait_until("an entry", || lookup(pod, CLUSTER_DNS, name).is_some() && is_held(name));
    };
    // The neighbour's is older, so it would be the first to expire.
    let (theirs, own) = ("theirs.www.example.com", "own.www.example.com");
    learn(&twins.world.client(NEIGHBOUR), theirs);
    learn(&twins.served, own);
    let policy = json!({ "metadata": { "name": "new" }, "spec": { "podSelector": {} } });
    let policies = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
    twins.world.node.cluster.call("POST", policies, &policy);
    wait_until("the entry to end", || !is_held(own));
    assert!(is_held(theirs));
    learn(&twins.served, own);

    // The chart grants the rights, and the absence of Cilium is not worth a line.
    let log = twins.world.kubectl(&format!("-n kube-system logs {}", twins.world.pod(APP)));
    assert!(!log.contains("cannot watch network policies"), "{log}");
}

fn a_replica_hangs(twins: &Twins) {
    let replica = twins.replicas()[0];
    let [served, twin] = twins.compare("a hung replica", ALL_NAMES, |client| {
        signal(replica, "-STOP");
        twins.wait_for_ready_replicas(REPLICAS - 1);
        client.wait_for_queries(100);
        // It now answers the queries that it has queued, too late.
        signal(replica, "-CONT");
    });
    assert!(2 * served.failed < twin.failed, "retries should help: {served:?}, {twin:?}");
}

fn coredns_is_rolled_out(twins: &Twins) {
    twins.compare("a rollout of CoreDNS", ALL_NAMES, |_| twins.world.restart_coredns());
}

fn coredns_is_down(twins: &Twins) {
    let (replicas, query) = (twins.replicas(), dns::query(SERVICE_NAME, RecordType::A));
    let ttl = |pod: &Pod| {
        let (server, limit) = (dns_address(CLUSTER_DNS), Duration::from_millis(500));
        let reply = pod.run(|| dns::try_udp(server, &dns::encode(&query), limit)).ok()?;
        Some(dns::decode(&reply).answers.first()?.ttl)
    };
    twins.compare("an outage", ALL_NAMES, |client| {
        replicas.iter().for_each(|&it| signal(it, "-STOP"));
        twins.wait_for_ready_replicas(0);
        wait_until("an expired answer", || ttl(&twins.served) == Some(0));
        assert_eq!(ttl(&twins.twin), None);
        client.wait_for_queries(100);
        replicas.iter().for_each(|&it| signal(it, "-CONT"));
    });
    wait_until("a fresh answer", || ttl(&twins.served) > Some(0));
}

/// Each pod gets the same share of a CoreDNS that is also throttled, so one pod's retries cannot harm the other.
fn coredns_is_overloaded(twins: &Twins) {
    let nft = |rules: &str| run(command("nft").arg(rules));
    nft("table ip overload { chain forward { type filter hook forward priority 0; }; }");
    let pods = [SERVED, TWIN];
    let addresses =
        pods.map(|it| twins.world.kubectl(&format!("get pod {it} -o jsonpath={{.status.podIP}}")));
    for (name, address) in ["served", "twin"].iter().zip(addresses) {
        nft(&format!("add counter ip overload {name}"));
        nft(&format!(
            "add rule ip overload forward ip saddr {address} udp dport 53 counter name {name} limit rate over 30/second drop"
        ));
    }
    let replicas = twins.replicas();
    let [served, twin] = twins.compare("an overload", &[Kind::NewInCluster], |_| {
        for _ in 0..30 {
            for name in ["-STOP", "-CONT"] {
                replicas.iter().for_each(|&it| signal(it, name));
                sleep(Duration::from_millis(200));
            }
        }
    });
    let sent = |name: &str| {
        let listing =
            run(command("nft").args(["--json", "list", "counter", "ip", "overload", name]));
        let listing: Value = listing.parse().unwrap();
        listing["nftables"][1]["counter"]["packets"].as_u64().expect("a count") as usize
    };
    assert_eq!(sent("twin"), twin.asked);
    // A tenth more, and the pod's bucket of retries.
    let most = served.asked + served.asked / 10 + 20;
    assert!(sent("served") <= most, "{} queries for {served:?}", sent("served"));
    nft("delete table ip overload");
}

fn we_are_upgraded(twins: &Twins) {
    let old = twins.world.pod(APP);
    twins.compare("our upgrade", ALL_NAMES, |_| {
        twins.release.roll_out("upgrade names deploy/chart --reuse-values --set retries=false");
    });
    assert_ne!(twins.world.pod(APP), old);
    assert!(twins.control("status --json")["kernel_cache"]["replies"].as_u64() > Some(0));
}

struct Twins<'a> {
    world: &'a World,
    release: Release<'a>,
    served: Pod,
    twin: Pod,
}

impl<'a> Twins<'a> {
    fn install(world: &'a World) -> Self {
        world.kubectl(&format!("-n kube-system scale deployment/coredns --replicas {REPLICAS}"));
        world.kubectl("-n kube-public wait --for create --timeout 120s serviceaccount/default");
        let containers = json!([{ "name": "client", "image": "localhost/client:test" }]);
        let pod =
            json!({ "metadata": { "name": NEIGHBOUR }, "spec": { "containers": containers } });
        world.node.cluster.call("POST", "/api/v1/namespaces/kube-public/pods", &pod);
        world.kubectl(&format!(
            "-n kube-public wait --for condition=Ready --timeout 120s pod/{NEIGHBOUR}"
        ));
        fs::create_dir(NETNS_DIR).unwrap();
        [SERVED, NEIGHBOUR].into_iter().for_each(|pod| show_to_server(world, pod));

        let release = Release { world, namespace: "kube-system", app: APP, pod: SERVED };
        release.roll_out(&format!(
            "install names deploy/chart --set mode=transparent,netnsDir={NETNS_DIR} \
             --set image.repository=localhost/sidecar-dns,image.tag=test"
        ));
        let twins = Self { world, release, served: world.client(SERVED), twin: world.client(TWIN) };
        assert_eq!(twins.control("status --json")["kernel_cache"]["pods"], 2);
        twins.wait_until_all_is_well();
        twins
    }

    /// Runs a subcommand in our pod.
    fn control(&self, line: &str) -> Value {
        let pod = self.world.pod(APP);
        self.world
            .kubectl(&format!("-n kube-system exec {pod} -- /sidecar-dns {line}"))
            .parse()
            .unwrap()
    }

    /// The processes of CoreDNS.
    fn replicas(&self) -> Vec<u32> {
        let pid = |pod: &Value| self.world.node.pid(pod["metadata"]["name"].as_str()?, "coredns");
        let pods = self.world.node.pods("k8s-app=kube-dns");
        pods.iter().map(|it| pid(it).expect("a running replica")).collect()
    }

    fn wait_for_ready_replicas(&self, count: usize) {
        let path = "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices?labelSelector=kubernetes.io/service-name=kube-dns";
        wait_for(&format!("{count} ready replicas"), POD_PATIENCE, || {
            let list = self.world.node.cluster.call("GET", path, &Value::Null);
            let slices = list["items"].as_array()?.iter();
            let endpoints = slices.filter_map(|it| it["endpoints"].as_array()).flatten();
            (endpoints.filter(|it| it["conditions"]["ready"] == true).count() == count)
                .then_some(())
        });
    }

    fn wait_until_all_is_well(&self) {
        self.wait_for_ready_replicas(REPLICAS);
        for pod in [&self.served, &self.twin] {
            wait_until("answers", || {
                (0..10).all(|_| lookup(pod, CLUSTER_DNS, SERVICE_NAME).is_some())
            });
        }
    }

    /// Both pods ask from before the trouble until after it. Gives the served pod's tally, and then its twin's.
    #[track_caller]
    fn compare(
        &self,
        what: &str,
        kinds: &'static [Kind],
        trouble: impl FnOnce(&Client),
    ) -> [Tally; 2] {
        let clients = [&self.served, &self.twin].map(|pod| Client::start(pod, kinds));
        clients[0].wait_for_queries(50);
        trouble(&clients[0]);
        self.wait_for_ready_replicas(REPLICAS);
        clients[0].wait_for_queries(50);
        clients.iter().for_each(Client::stop);
        let [served, twin] = clients.map(Client::finish);
        let figures = format!("{what}: {served:?} with us, and {twin:?} without");
        println!("{figures}");

        assert_eq!((served.wrong, served.second_replies), (0, 0), "{figures}");
        // The network picks a replica at random. This allows four standard deviations of the difference, and so
        // no failure at all if the twin had none.
        let chance = 4.0 * (2.0 * twin.failed as f64).sqrt() / twin.asked as f64;
        assert!(served.failure_rate() <= twin.failure_rate() + chance, "{figures}");
        [served, twin]
    }
}

/// Under containerd's name for it, by which the CNI results know it.
fn show_to_server(world: &World, pod: &str) {
    let pid = world.node.pid(pod, "client").expect("a running client");
    let inode = |path: &Path| fs::metadata(path).ok().map(|it| it.ino());
    let wanted = inode(format!("/proc/{pid}/ns/net").as_ref());
    let mut files = fs::read_dir("/run/netns").unwrap().flatten();
    let file = files.find(|it| inode(&it.path()) == wanted).expect("the pod's namespace");
    let target = Path::new(NETNS_DIR).join(file.file_name());
    fs::write(&target, "").unwrap();
    bind_mount(&file.path(), target);
}
