//! An upgrade of the transparent cache and the stub, on a node that is at its limit of pods.

use serde_json::{Value, json};
use testbed::node::network::lookup;
use testbed::node::{self, CLUSTER_DNS, Node, POD_PATIENCE};
use testbed::wait::wait_for;

use super::helm::Release;

const PODS: &str = "/api/v1/namespaces/default/pods";
const UPGRADE: &str = "upgrade names deploy/chart --reuse-values --set";

pub fn an_upgrade_evicts_nothing(release: &Release<'_>) {
    let (world, node) = (release.world, &release.world.node);
    let old = world.pod(release.app);
    let server = node.pid(&old, "sidecar-dns").expect("a running server");
    let count = fill(node);

    release.helm(&format!("{UPGRADE} podLabels.upgrade=first"));
    for app in [release.app, "names-stub"] {
        wait_for("the scheduler to leave the new pod waiting", POD_PATIENCE, || {
            let pods = json!(node.pods(&format!("k8s-app={app}"))).to_string();
            (pods.contains("Too many pods") && pods.contains("preemptionPolicy=Never"))
                .then_some(())
        });
    }
    assert_eq!(workloads(node).len(), count);
    assert_eq!(node.pid(&old, "sidecar-dns"), Some(server));
    let client = world.client(release.pod);
    wait_for("the API name", POD_PATIENCE, || {
        lookup(&client, CLUSTER_DNS, &node.cluster.host())?.pop()
    });

    // One place is enough, since each old pod gives its own back.
    node.cluster.call("DELETE", &format!("{PODS}/{}", workloads(node)[0]), &Value::Null);
    node.kubectl("-n kube-system rollout status --timeout 240s deployment/names-stub");
    world.wait_for_old_pods_to_go("names-stub");
    world.wait_for_rollout("daemonset/names-node", release.app);
    assert_eq!(workloads(node).len(), count - 1);

    let count = fill(node);
    release.roll_out(&format!("{UPGRADE} priorityClassName=system-node-critical"));
    assert!(workloads(node).len() < count, "the critical class evicted nothing");
    node.cluster.call("DELETE", &format!("{PODS}?labelSelector=app=workload"), &Value::Null);
}

/// Gives the number of workloads. Each waits for a volume, so it takes a place but runs no process.
fn fill(node: &Node) -> usize {
    let limit = node.kubectl("get nodes -o jsonpath={.items[0].status.allocatable.pods}");
    let running = node.kubectl(
        "get pods -A -o name --field-selector status.phase!=Succeeded,status.phase!=Failed",
    );
    let spec = json!({
        "nodeName": node::NAME,
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": 0,
        "containers": [{
            "name": "workload",
            "image": "localhost/client:test",
            "volumeMounts": [{ "name": "absent", "mountPath": "/absent" }],
        }],
        "volumes": [{ "name": "absent", "configMap": { "name": "absent" } }],
    });
    let metadata = json!({ "generateName": "workload-", "labels": { "app": "workload" } });
    for _ in running.lines().count()..limit.parse().unwrap() {
        node.cluster.call("POST", PODS, &json!({ "metadata": metadata, "spec": spec }));
    }
    workloads(node).len()
}

/// Those that neither the scheduler nor the kubelet has evicted.
fn workloads(node: &Node) -> Vec<String> {
    let pods = node.pods("app=workload").into_iter().filter(|pod| {
        pod["metadata"]["deletionTimestamp"].is_null() && pod["status"]["phase"] == "Pending"
    });
    pods.map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}
