//! Two nodes on dual stack, with CoreDNS on the first. The second has crun, and k3d's `/var/run`.

use std::fs;
use std::path::Path;

use serde_json::json;
use testbed::node::{
    self, CLUSTER_DNS, NAME, Runtime, SECOND_NAME, SecondSetup, Setup, Stack, VarRun,
};
use testbed::process::{command, run};

use super::modes::{APP, Client, Modes, assert_kernel_answers};
use super::plugin;
use super::world::{DAC_OVERRIDE, FOR_ATTACHING, World};

const CLIENTS: [Client; 2] =
    [Client { node: NAME, pod: "ordinary" }, Client { node: SECOND_NAME, pod: "far" }];

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc crun host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl helm coredns dig"]
fn each_mode_serves_both_and_a_rollout_loses_no_query() {
    node::isolated(|| {
        let setup = Setup { stack: Stack::Dual, ..Setup::default() };
        let mut world = World::start_with("prod.example.com", setup);
        world.node.add_second(SecondSetup { runtime: Runtime::Crun, var_run: VarRun::Separate });
        world.add_client("far", json!({ "nodeName": SECOND_NAME }));
        let modes = Modes::new(&world, &CLIENTS);
        modes.transparent("");
        later_pods_are_served(&world);
        crun_runs_and_confines_our_pod(&world);

        let pods = || CLIENTS.map(|it| world.pod_on(it.node, APP));
        let old = pods();
        modes.transparent("cache.ttl=20");
        assert!(pods().iter().all(|new| !old.contains(new)));
        assert_eq!(world.node.pods("k8s-app=kube-dns")[0]["spec"]["nodeName"], NAME);
        plugin::both_nodes_are_covered(&world);
        modes.the_others();
    });
}

/// Their namespaces reach our container by mount propagation, from either layout of `/var/run`.
fn later_pods_are_served(world: &World) {
    assert!(world.node.on(SECOND_NAME, || !Path::new("/run/netns").exists()));
    for (node, pod) in [(NAME, "later"), (SECOND_NAME, "later-far")] {
        world.add_client(pod, json!({ "nodeName": node }));
        assert_kernel_answers(world, Client { node, pod }, CLUSTER_DNS);
    }
}

fn crun_runs_and_confines_our_pod(world: &World) {
    let pod = world.pod_on(SECOND_NAME, APP);
    let pid = world.node.pid(&pod, "sidecar-dns").expect("a running server");
    let list = ["--root", "/run/containerd/crun/k8s.io", "list"];
    let containers = world.node.on(SECOND_NAME, || run(command("crun").args(list)));
    assert!(containers.contains(&format!(" {pid} ")), "no {pid} in {containers}");
    world.assert_pod_confined(&pod, DAC_OVERRIDE | FOR_ATTACHING);
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    assert!(status.contains("CapPrm:\t0000000000000000\n"), "{status}");
}
