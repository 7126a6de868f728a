//! The watch of network policies.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};
use sidecar_dns::internals::{Clusters, Kubeconfig, PolicyChange};
use testbed::cluster::{AuditLog, Cluster};
use testbed::namespace::isolated;
use testbed::wait::{wait_for, wait_until};

use super::fixture::*;

const CILIUM: &str = "CiliumNetworkPolicy";
const CLUSTERWIDE: &str = "CiliumClusterwideNetworkPolicy";
const NATIVE: &str = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
const OF_CILIUM: &str = "/apis/cilium.io/v2/namespaces/kube-system/ciliumnetworkpolicies";
const OF_CLUSTER: &str = "/apis/cilium.io/v2/ciliumclusterwidenetworkpolicies";

fn grant_everywhere(cluster: &Cluster, group: &str, resources: &[&str]) {
    let (rbac, name) = ("/apis/rbac.authorization.k8s.io/v1", json!({ "name": resources[0] }));
    let rule = json!({ "apiGroups": [group], "resources": resources, "verbs": ["list", "watch"] });
    let role = json!({ "metadata": name, "rules": [rule] });
    cluster.call("POST", &format!("{rbac}/clusterroles"), &role);
    let binding = json!({
        "metadata": name,
        "roleRef": { "kind": "ClusterRole", "name": resources[0] },
        "subjects": [{ "kind": "User", "name": ACCOUNT }],
    });
    cluster.call("POST", &format!("{rbac}/clusterrolebindings"), &binding);
}

/// As Cilium's operator does, with the status as a subresource.
fn define(cluster: &Cluster, kind: &str, scope: &str, path: &str) {
    let plural = path.rsplit('/').next().unwrap();
    let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    let definition = json!({
        "metadata": { "name": format!("{plural}.cilium.io") },
        "spec": {
            "group": "cilium.io", "scope": scope, "names": { "kind": kind, "plural": plural },
            "versions": [{
                "name": "v2", "served": true, "storage": true,
                "schema": { "openAPIV3Schema": schema }, "subresources": { "status": {} },
            }],
        },
    });
    cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    wait_until("the kind to be served", || {
        cluster.admin().request("GET", path, "").is_ok_and(|it| it.status == 200)
    });
}

fn create_cilium(cluster: &Cluster, kind: &str, path: &str) {
    let metadata = json!({ "name": "p" });
    let policy = json!({ "apiVersion": "cilium.io/v2", "kind": kind, "metadata": metadata });
    cluster.call("POST", path, &policy);
}

#[track_caller]
fn next(changes: &Receiver<PolicyChange>) -> PolicyChange {
    changes.recv_timeout(3 * RECOVERY).expect("a change")
}

#[test]
#[ignore = "needs namespaces etcd kube-apiserver"]
fn changes_to_the_rules_of_each_kind_are_reported() {
    isolated(|| {
        let audit = AuditLog::of_user(ACCOUNT);
        let cluster = Cluster::start(audit.options());
        let kubeconfig = cluster.kubeconfig(json!({ "token": create_account(&cluster) }));
        cluster.files.write("ours.kubeconfig", &kubeconfig);
        let path = cluster.files.path("ours.kubeconfig");
        grant_everywhere(&cluster, "", &["services"]);
        grant_everywhere(&cluster, "discovery.k8s.io", &["endpointslices"]);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _context = runtime.enter();
        let services = Clusters::new(Arc::new(|_| Vec::new()))
            .changes(&Some(Kubeconfig { path, context: None }));
        let start = || {
            let (sender, changes) = channel();
            (services.watch_policies(move |it| _ = sender.send(it)), changes)
        };
        let in_namespace = |name: &str| PolicyChange::Namespace(name.into());

        // Missing rights are named, and Services are watched all the same.
        let native = json!({ "metadata": { "name": "p" }, "spec": { "podSelector": {} } });
        cluster.call("POST", NATIVE, &native);
        let (watch, changes) = start();
        let refusal = "cannot list networkpolicies.networking.k8s.io in all namespaces";
        wait_until("the refusal", || watch.trouble().is_some_and(|it| it.contains(refusal)));
        wait_for("service_watch", RECOVERY, || services.trouble().is_none().then_some(()));
        grant_everywhere(&cluster, "networking.k8s.io", &["networkpolicies"]);
        let plurals = [OF_CILIUM, OF_CLUSTER].map(|it| it.rsplit('/').next().unwrap());
        grant_everywhere(&cluster, "cilium.io", &plurals);
        assert_eq!(next(&changes), PolicyChange::All, "the policy may be new");
        wait_for("the rights", RECOVERY, || watch.trouble().is_none().then_some(()));

        // Neither the first list nor a label is a change, and Cilium's kinds may be absent.
        drop(watch);
        let (watch, changes) = start();
        wait_until("the watch", || watch.trouble().is_none());
        let policy = format!("{NATIVE}/p");
        cluster.call("PATCH", &policy, &json!({ "metadata": { "labels": { "a": "b" } } }));
        cluster.call("POST", &NATIVE.replace("default", "kube-public"), &native);
        assert_eq!(next(&changes), in_namespace("kube-public"));
        cluster.call("PATCH", &policy, &json!({ "spec": { "policyTypes": ["Egress"] } }));
        assert_eq!(next(&changes), in_namespace("default"));
        cluster.call("DELETE", &policy, &Value::Null);
        assert_eq!(next(&changes), in_namespace("default"));

        // Cilium is installed later.
        define(&cluster, CILIUM, "Namespaced", OF_CILIUM);
        define(&cluster, CLUSTERWIDE, "Cluster", OF_CLUSTER);
        wait_for("Cilium's kinds to be watched", 3 * RECOVERY, || {
            let watches = audit.requests().into_iter().filter(|it| it["verb"] == "watch");
            let watched = Vec::from_iter(watches.map(|it| it["objectRef"]["resource"].clone()));
            plurals.iter().all(|it| watched.contains(&json!(it))).then_some(())
        });
        create_cilium(&cluster, CILIUM, OF_CILIUM);
        assert_eq!(next(&changes), in_namespace("kube-system"));
        let status = json!({ "status": { "conditions": [{ "type": "Valid" }] } });
        cluster.call("PATCH", &format!("{OF_CILIUM}/p/status"), &status);
        create_cilium(&cluster, CILIUM, &OF_CILIUM.replace("kube-system", "default"));
        assert_eq!(next(&changes), in_namespace("default"), "a status is no change");
        cluster.call("PATCH", &format!("{OF_CILIUM}/p"), &json!({ "spec": { "egress": [] } }));
        assert_eq!(next(&changes), in_namespace("kube-system"));
        create_cilium(&cluster, CLUSTERWIDE, OF_CLUSTER);
        assert_eq!(next(&changes), PolicyChange::All);
        assert_eq!((changes.try_recv().ok(), watch.trouble()), (None, None));
    });
}
