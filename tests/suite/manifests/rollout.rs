//! A rollout over several nodes, with the real DaemonSet controller. The test stands in for the kubelets.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testbed::cluster::{Cluster, Options};
use testbed::namespace::isolated;
use testbed::node::{POD_PATIENCE, controller_manager};
use testbed::wait::wait_for;

use super::Checkout;

const PODS: &str = "/api/v1/namespaces/kube-system/pods";

/// The controller has one timer for all new pods, and misses a pod that turns ready while it runs.
/// Only a later event, such as the exit of an old pod, makes it look again.
#[test]
#[ignore = "needs namespaces etcd kube-apiserver kube-controller-manager kubectl"]
fn ends_when_new_pods_turn_ready_at_different_times() {
    isolated(|| {
        let (cluster, checkout) = (Cluster::start(Options::default()), Checkout::new());
        let _controllers = controller_manager(&cluster);
        let patch = |object: &str, change: Value| {
            let arguments = format!("-n kube-system patch {object} --type merge -p {change}");
            checkout.run(cluster.kubectl(), &arguments)
        };
        let pods = || {
            let list = cluster.call("GET", PODS, &Value::Null);
            let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().to_owned();
            let is_ending = |pod: &Value| !pod["metadata"]["deletionTimestamp"].is_null();
            let pods = list["items"].as_array().unwrap().iter();
            pods.map(|pod| (name(pod), is_ending(pod))).collect::<BTreeMap<_, _>>()
        };
        let wait_for_pods = |count| {
            wait_for("pods", POD_PATIENCE, || Some(pods()).filter(|pods| pods.len() == count))
        };
        let make_ready = |pod: &str, since: jiff::Timestamp| {
            let since = since.to_string();
            let ready = json!({ "type": "Ready", "status": "True", "lastTransitionTime": since });
            let status = json!({ "status": { "conditions": [ready] } });
            patch(&format!("pod/{pod} --subresource status"), status);
        };

        for name in ["one", "two"] {
            let node =
                json!({ "metadata": { "name": name, "labels": { "kubernetes.io/os": "linux" } } });
            cluster.call("POST", "/api/v1/nodes", &node);
        }
        checkout.run(cluster.kubectl(), "apply -k deploy/daemonset");
        // No timer may be left over from the first pods.
        let daemonset = "daemonset/sidecar-dns-node";
        patch(daemonset, json!({ "spec": { "minReadySeconds": 0 } }));
        let old = wait_for_pods(2);
        for pod in old.keys() {
            patch(
                &format!("pod/{pod}"),
                json!({ "metadata": { "finalizers": ["example.com/lameduck"] } }),
            );
            make_ready(pod, jiff::Timestamp::UNIX_EPOCH);
        }
        checkout.run(
            cluster.kubectl(),
            &format!("-n kube-system rollout status --timeout 60s {daemonset}"),
        );

        // Two at a time, as with more than ten nodes.
        checkout
            .edit("daemonset/daemonset.yaml", |text| text.replace("maxSurge: 10%", "maxSurge: 2"));
        checkout.set("newTag: ", "next");
        checkout.run(cluster.kubectl(), "apply -k deploy/daemonset");
        let new = wait_for_pods(4).into_keys().filter(|pod| !old.contains_key(pod));
        for pod in new {
            make_ready(&pod, jiff::Timestamp::now());
            // The gap is the fault under test.
            std::thread::sleep(Duration::from_secs(3));
        }

        let mut ending = BTreeMap::new();
        wait_for("both old pods to be told to stop", Duration::from_secs(30), || {
            for (pod, _) in pods().into_iter().filter(|(_, is_ending)| *is_ending) {
                if ending.entry(pod.clone()).or_insert_with(Instant::now).elapsed() >= lameduck() {
                    patch(&format!("pod/{pod}"), json!({ "metadata": { "finalizers": null } }));
                }
            }
            old.keys().all(|pod| ending.contains_key(pod)).then_some(())
        });
    });
}

fn lameduck() -> Duration {
    let [daemonset, takeover] = [
        include_str!("../../../deploy/daemonset/Corefile"),
        include_str!("../../../deploy/takeover/Corefile"),
    ]
    .map(|corefile| corefile.lines().find_map(|line| line.trim().strip_prefix("lameduck ")));
    assert_eq!(daemonset, takeover);
    let duration: jiff::SignedDuration = daemonset.unwrap_or("0s").parse().unwrap();
    duration.unsigned_abs()
}
