//! Steps of the DaemonSet's test: the commands by `kubectl exec`, and a bad rollout.

use std::fs;

use serde_json::Value;
use testbed::node::network::{SERVICE_NAME, dns_address};
use testbed::node::pod::Pod;
use testbed::node::{CLUSTER_DNS, POD_PATIENCE};
use testbed::steady::SteadyClient;
use testbed::wait::wait_for;

use super::world::{LOCAL_IP, World};

const APP: &str = "sidecar-dns-node";
/// In the range of Services, though none has it.
const WRONG_DNS: &str = "198.51.100.99";
const KUBE_DNS: &str = "service://kube-system/kube-dns";
const MIN_READY_SECONDS: u64 = 5;

fn ask_steadily(world: &World) -> SteadyClient {
    world.wait_for_answer("node-local", LOCAL_IP, SERVICE_NAME, CLUSTER_DNS);
    let pod = Pod::of_process(world.node.pid("node-local", "client").expect("a running client"));
    SteadyClient::start(&pod, &[dns_address(LOCAL_IP)], SERVICE_NAME)
}

pub fn a_noisy_pod_is_named(world: &World) {
    let (client, pod) = (ask_steadily(world), world.pod(APP));
    let exec =
        |line: &str| world.kubectl(&format!("-n kube-system exec {pod} -- /sidecar-dns {line}"));
    let top: Value = exec("top --for 2 --json").parse().unwrap();
    let address = top["clients"][0]["client"].as_str().unwrap();
    let pods = world.kubectl(&format!("get pods -A --field-selector status.podIP={address}"));
    let names = pods.lines().skip(1).map(|row| row.split_whitespace().nth(1).unwrap());
    assert_eq!(Vec::from_iter(names), ["node-local"]);
    assert_eq!(top["clients"][0]["pod"], "default/node-local");
    let tail = exec("tail --pod default/node-local --for 1");
    assert!(tail.contains(SERVICE_NAME.trim_end_matches('.')), "{tail}");
    assert!(exec("reload").starts_with("reloaded"));
    client.assert_no_failure("top, tail and reload");
    fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/noisy-pod.txt"), format!("{address}\n{pods}"))
        .unwrap();
}

pub fn a_wrong_upstream_stops_the_rollout(world: &World) {
    let (client, old) = (ask_steadily(world), world.pod(APP));
    let daemonset =
        format!("-n kube-system get daemonset/{APP} -o jsonpath={{.spec.minReadySeconds}}");
    assert_eq!(world.kubectl(&daemonset), MIN_READY_SECONDS.to_string());
    let apply = |upstream| {
        let shipped = include_str!("../../../deploy/daemonset/Corefile");
        world
            .checkout
            .files
            .write("deploy/daemonset/Corefile", shipped.replace(KUBE_DNS, upstream));
        world.kubectl("apply -k deploy/daemonset");
    };
    // The exit code, and all that was printed.
    let attempt = |line: String| {
        let output = world
            .node
            .cluster
            .kubectl()
            .args(["-n", "kube-system"])
            .args(line.split(' '))
            .output()
            .unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    let pods = || world.node.pods(&format!("k8s-app={APP}"));

    apply(WRONG_DNS);
    let cause = format!("upstream {WRONG_DNS}:53 has not answered");
    let new = wait_for("a new pod whose log names the upstream", POD_PATIENCE, || {
        let new = pods().into_iter().find(|pod| pod["metadata"]["name"] != *old)?;
        let new = new["metadata"]["name"].as_str()?.to_owned();
        attempt(format!("logs {new}")).1.contains(&cause).then_some(new)
    });
    // Longer than a probe's period and minReadySeconds together, after which a good pod would count.
    let limit = MIN_READY_SECONDS + 15;
    let (code, rollout) = attempt(format!("rollout status --timeout {limit}s daemonset/{APP}"));
    assert!(code == Some(1) && rollout.contains("timed out"), "{rollout}");
    let (code, status) = attempt(format!("exec {new} -- /sidecar-dns status"));
    assert!(
        code == Some(1) && status.contains("NOT READY") && status.matches(&cause).count() == 1,
        "{status}"
    );
    let after = pods();
    assert_eq!(after.len(), 2);
    for pod in after {
        let mut conditions = pod["status"]["conditions"].as_array().unwrap().iter();
        let is_ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
        assert_eq!(is_ready, pod["metadata"]["name"] == *old, "{pod}");
        assert!(pod["metadata"]["deletionTimestamp"].is_null(), "{pod}");
    }

    apply(KUBE_DNS);
    world.wait_for_rollout(&format!("daemonset/{APP}"), APP);
    wait_for("the new pod to go", POD_PATIENCE, || (pods().len() == 1).then_some(()));
    assert_eq!(world.pod(APP), old);
    let answered = client.assert_no_failure("a bad rollout and its rollback");
    let report = format!("{answered} lookups, none failed\n{rollout}{status}");
    fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/bad-rollout.txt"), report).unwrap();
}
