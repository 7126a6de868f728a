//! `mode=transparent` from `helm install` to `helm uninstall`, while a pod under a policy asks throughout.

use std::fs;
use std::net::TcpListener;

use serde_json::{Value, json};
use testbed::node::network::{SERVICE_NAME, dns_address, ip, lookup};
use testbed::node::{self, CLUSTER_DNS, POD_PATIENCE};
use testbed::steady::SteadyClient;
use testbed::wait::{wait_for, wait_until};

use super::full_node;
use super::helm::{Release, block_in};
use super::plugin;
use super::world::{DAC_OVERRIDE, FOR_ATTACHING, World, signal};
use testbed::pods::nft;
use testbed::pods::node_state;

const APP: &str = "names-node";
const OTHER_DNS: &str = "198.51.100.53";
const IMAGES: &str =
    "image.repository=localhost/sidecar-dns,image.tag=test,test.image=localhost/client:test";

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap busybox containerd runc host-local nft nsenter etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl helm coredns dig"]
fn a_pod_under_a_policy_loses_nothing_from_the_install_to_the_removal() {
    node::isolated(|| {
        let world = World::start("prod.example.com");
        world.wait_for_answer("ordinary", CLUSTER_DNS, SERVICE_NAME, CLUSTER_DNS);
        allow_dns_only_to_coredns(&world);
        wait_until("the pods' links to settle", || ip("address show tentative").is_empty());
        let (before, pod) = (node_state(), world.client("ordinary"));
        let client = SteadyClient::start(&pod, &[dns_address(CLUSTER_DNS)], SERVICE_NAME);
        let release =
            Release { world: &world, namespace: "kube-system", app: APP, pod: "ordinary" };

        let refusal = refused(&world, "names", "mode=takeover,clusterDNS=198.51.100.11");
        assert!(refusal.contains("but kube-system/kube-dns has 198.51.100.10"), "{refusal}");
        a_cache_that_serves_no_pod_fails_its_test(&release);
        release.roll_out(&format!("upgrade names deploy/chart --set mode=transparent,{IMAGES}"));
        start_a_test_pod_that_asks_elsewhere(&release);
        // kubespray's node cache needs our HTTP port on its own address.
        drop(TcpListener::bind("127.0.0.2:9254").unwrap());
        assert!(release.helm("test names --timeout 120s").contains("Succeeded"));
        wait_until("replies from the kernel", || kernel_replies() > 100.0);
        plugin::one_pod_is_shown_and_flushed(&world);
        world.kubectl(
            "-n kube-system wait --for jsonpath={.status.phase}=Failed --timeout 120s pod/astray",
        );
        let log = world.kubectl("-n kube-system logs astray");
        assert!(
            log.contains(&format!("Pods ask {OTHER_DNS}, but the cache is for {CLUSTER_DNS}.")),
            "{log}"
        );
        world.kubectl("-n kube-system delete pod/astray service/other-dns");
        assert!(refused(&world, "second", "mode=transparent").contains("already runs sidecar-dns"));

        let upgrade = "upgrade names deploy/chart --reuse-values --set clusterName=prod.example.com,stub.enabled=true";
        let notes = release.roll_out(upgrade);
        let stub =
            world.kubectl("-n kube-system get service names-stub -o jsonpath={.spec.clusterIP}");
        assert!(block_in(&notes).contains(&format!("forward . {stub}\n")), "{notes}");
        world.assert_confined(APP, DAC_OVERRIDE | FOR_ATTACHING);
        // The node's server gives a new pod the API name, but CoreDNS has no block for the stub.
        release.assert_test_fails("names-stub-test", "does not forward");
        assert_eq!(world.discover("ordinary"), Ok(()));
        full_node::an_upgrade_evicts_nothing(&release);

        for name in ["-KILL", "-STOP"] {
            let pid = server_pid(&world);
            signal(pid, name);
            client.wait_for_answers(2000);
            if name == "-STOP" {
                signal(pid, "-CONT");
            }
            wait_for("the API name", POD_PATIENCE, || {
                lookup(&pod, CLUSTER_DNS, &world.node.cluster.host())?.pop()
            });
        }
        let status = fs::read_to_string(format!("/proc/{}/status", server_pid(&world))).unwrap();
        assert!(status.contains("CapPrm:\t0000000000000000\n"), "{status}");
        release.a_bad_corefile_does_not_reach_the_old_pod();
        plugin::a_stuck_upgrade_shows_and_hinders_nothing(&world);

        release.uninstall();
        client.assert_no_failure("the release's life");
        world.wait_for_no_pod("names-stub");
        wait_until("the node to be as it was", || node_state() == before);

        // The same with kustomize, as a plain cache.
        world.checkout.set("CLUSTER_NAME=", "");
        world.kubectl("apply -k deploy/transparent");
        world.wait_for_rollout("daemonset/sidecar-dns-node", "sidecar-dns-node");
        wait_until("a reply from the kernel", || {
            lookup(&pod, CLUSTER_DNS, SERVICE_NAME).is_some() && kernel_replies() > 0.0
        });
    });
}

fn a_cache_that_serves_no_pod_fails_its_test(release: &Release<'_>) {
    let (world, template) = (release.world, "chart/templates/daemonset.yaml");
    let shipped = world.checkout.edit(template, |it| it.replace(r#""SYS_ADMIN" "#, ""));
    release.roll_out(&format!("install names deploy/chart --set mode=transparent,{IMAGES}"));
    release.assert_test_fails("names-node-test", "its query left the pod");
    plugin::assert_fails(world, "explain web --pod default/ordinary", "the kernel cache is off");
    world.checkout.edit(template, |_| shipped);

    release.roll_out("upgrade names deploy/chart --reuse-values --set netnsDir=/run/no-pods");
    release.assert_test_fails("names-node-test", "its query left the pod");
    plugin::assert_fails(world, "flush --pod default/ordinary", "does not serve the pod");
}

/// Starts the release's test pod as `astray`, as a kubelet with another `clusterDNS` would.
fn start_a_test_pod_that_asks_elsewhere(release: &Release<'_>) {
    let world = release.world;
    world.kubectl(&format!(
        "-n kube-system expose service kube-dns --name other-dns --cluster-ip {OTHER_DNS}"
    ));
    let mut pod: Value = serde_saphyr::from_str(&release.helm("get hooks names")).unwrap();
    pod["metadata"]["name"] = json!("astray");
    pod["spec"]["dnsPolicy"] = json!("None");
    pod["spec"]["dnsConfig"] = json!({ "nameservers": [OTHER_DNS] });
    world.checkout.files.write("astray.json", pod.to_string());
    world.kubectl("create -f astray.json");
}

/// Stands in for the usual NetworkPolicy: the pod's queries may reach CoreDNS's pod, and not the node.
fn allow_dns_only_to_coredns(world: &World) {
    let pod = world.kubectl("get pod ordinary -o jsonpath={.status.podIP}");
    let coredns =
        world.node.pods("k8s-app=kube-dns")[0]["status"]["podIP"].to_string().replace('"', "");
    let query = format!("ip saddr {pod} meta l4proto {{ tcp, udp }} th dport 53");
    nft(&format!(
        "table inet policies {{
            chain input {{ type filter hook input priority 0; {query} drop; }}
            chain forward {{ type filter hook forward priority 0; {query} ip daddr != {coredns} drop; }}
        }}"
    ));
}

fn refused(world: &World, release: &str, values: &str) -> String {
    let values = format!("{values},{IMAGES}");
    let output =
        world.helm().args(["install", release, "deploy/chart", "--set", &values]).output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

fn server_pid(world: &World) -> u32 {
    wait_for("a running server", POD_PATIENCE, || world.node.pid(&world.pod(APP), "sidecar-dns"))
}

fn kernel_replies() -> f64 {
    testbed::http::metric(
        ([127, 0, 0, 1], 9254).into(),
        "sidecar_dns_kernel_cache_replies_total",
        &[],
    )
}
