//! The settings `KERNEL_CACHE` and `SEARCH_SHORTCUT`, in both DaemonSet modes.

use std::fs;

use testbed::http;
use testbed::node::network::{SERVICE_NAME, lookup};
use testbed::node::{self, CLUSTER_DNS};
use testbed::wait::wait_until;

use super::world::{DAC_OVERRIDE, FOR_ATTACHING, LOCAL_IP, NET_BIND_SERVICE, World, signal};

const APP: &str = "sidecar-dns-node";

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl coredns dig"]
fn pods_are_answered_in_the_kernel() {
    node::isolated(|| {
        let world = World::start("demo.k8s.local");
        world.checkout.set("KERNEL_CACHE=", "veth*");
        world.checkout.set("SEARCH_SHORTCUT=", "search_shortcut");
        for (mode, server, user) in
            [("daemonset", LOCAL_IP, "node-local"), ("takeover", CLUSTER_DNS, "ordinary")]
        {
            world.kubectl(&format!("apply -k deploy/{mode}"));
            world.wait_for_rollout("daemonset/sidecar-dns-node", APP);
            world.assert_confined(APP, DAC_OVERRIDE | NET_BIND_SERVICE | FOR_ATTACHING);
            let pid = world.node.pid(&world.pod(APP), "sidecar-dns").expect("a running server");
            for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
                // A thread may end meanwhile.
                if let Ok(status) = fs::read_to_string(thread.unwrap().path().join("status")) {
                    assert!(
                        status.contains(&format!("CapPrm:\t{NET_BIND_SERVICE:016x}")),
                        "{status}"
                    );
                }
            }

            // This pod's interface comes after the capabilities have gone.
            world.kubectl(&format!(
                r#"run {mode} --image localhost/client:test --override-type json
                   --overrides [{{"op":"replace","path":"/spec/containers/0/name","value":"client"}}]"#
            ));
            world.kubectl(&format!("wait --for condition=Ready --timeout 120s pod/{mode}"));
            for pod in ["ordinary", mode] {
                is_answered_while_the_server_is_stopped(&world, pod, server, pid);
            }
            assert_eq!(world.discover(user), Ok(()));
            search_names_are_denied_on_the_node(&world, server);
        }
    });
}

fn metric(name: &str) -> f64 {
    http::metric(([127, 0, 0, 1], 9254).into(), name, &[])
}

fn is_answered_while_the_server_is_stopped(world: &World, pod: &str, server: &str, pid: u32) {
    let (pod, cluster) = (world.client(pod), &world.node.cluster);
    let replies = || metric("sidecar_dns_kernel_cache_replies_total");
    let api = (cluster.host(), cluster.options.address.to_string());
    for (name, address) in [api, (SERVICE_NAME.into(), CLUSTER_DNS.into())] {
        let is_answered = || lookup(&pod, server, &name).is_some_and(|got| got == [&*address]);
        // The Service's TTL is a few seconds, so its entry may end at any step.
        wait_until("an answer from the kernel", || {
            let before = replies();
            if !is_answered() || replies() == before {
                return false;
            }
            signal(pid, "-STOP");
            wait_until("the server to stop", || {
                let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
                let mut states =
                    threads.flat_map(|it| fs::read_to_string(it.path().join("status")));
                states.all(|status| status.contains("(stopped)"))
            });
            let was_answered = is_answered();
            signal(pid, "-CONT");
            was_answered
        });
    }
}

fn search_names_are_denied_on_the_node(world: &World, server: &str) {
    let (pod, mut count) = (world.client("ordinary"), 0);
    wait_until("a denial by the shortcut", || {
        count += 1;
        let name = format!("n{count}.example.com.default.svc.cluster.local");
        assert_eq!(lookup(&pod, server, &name), Some(Vec::new()));
        metric("sidecar_dns_search_shortcut_denials_total") > 0.0
    });
}
