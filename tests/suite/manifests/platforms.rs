//! `helm install` on a real API server, with stand-ins for the Services, DaemonSets and nodes of distributions.

use serde_json::{Value, json};
use testbed::cluster::{Cluster, Options};
use testbed::namespace::isolated;
use testbed::node::{POD_PATIENCE, controller_manager};
use testbed::wait::wait_for;

use super::Checkout;

#[test]
#[ignore = "needs namespaces etcd kube-apiserver kube-controller-manager kubectl helm"]
fn the_chart_installs_or_says_what_to_set() {
    isolated(|| {
        let platform =
            Platform { cluster: Cluster::start(Options::default()), checkout: Checkout::new() };
        the_dns_service_is_named(&platform);
        another_daemonset_keeps_its_port(&platform);
        virtual_nodes_are_left_out(&platform);
    });
}

struct Platform {
    cluster: Cluster,
    checkout: Checkout,
}

impl Platform {
    /// Installs or upgrades a release in transparent mode. `flags` holds no spaces but between flags.
    fn install(&self, release: &str, flags: &str) -> Result<(), String> {
        let mut helm = self.checkout.helm();
        helm.env("KUBECONFIG", self.cluster.admin_kubeconfig());
        helm.env("KUBECACHEDIR", self.cluster.files.path("kubectl-cache"));
        helm.args(["upgrade", "--install", release, "deploy/chart", "-n", "kube-system"]);
        helm.args(["--set", "mode=transparent,image.repository=dns"]);
        let output = helm.args(flags.split_whitespace()).output().unwrap();
        output
            .status
            .success()
            .then_some(())
            .ok_or_else(|| String::from_utf8(output.stderr).unwrap())
    }

    #[track_caller]
    fn assert_refused(&self, release: &str, flags: &str, advice: &str) {
        let error = self.install(release, flags).expect_err(advice);
        assert!(error.contains(advice), "{error}");
    }

    fn add_dns_service(&self, namespace: &str, name: &str) -> String {
        let ports = ["UDP", "TCP"]
            .map(|it| json!({ "name": it.to_lowercase(), "port": 53, "protocol": it }));
        let spec = json!({ "clusterIP": "198.51.100.10", "ports": ports });
        let services = format!("/api/v1/namespaces/{namespace}/services");
        self.cluster.call(
            "POST",
            &services,
            &json!({ "metadata": { "name": name }, "spec": spec }),
        );
        format!("{services}/{name}")
    }
}

/// Leaves the Service `kube-dns`, which most distributions have.
fn the_dns_service_is_named(platform: &Platform) {
    platform.assert_refused("dns", "--set clusterDNS=198.51.100.10", "EKS Auto Mode");
    let openshift = json!({ "metadata": { "name": "openshift-dns" } });
    platform.cluster.call("POST", "/api/v1/namespaces", &openshift);
    for (namespace, name) in [
        ("kube-system", "rke2-coredns-rke2-coredns"),
        ("kube-system", "coredns"),
        ("openshift-dns", "dns-default"),
    ] {
        let service = platform.add_dns_service(namespace, name);
        let value = format!("dnsService={namespace}/{name}");
        platform.assert_refused("dns", "", &format!("set {value} (198.51.100.10),"));
        platform.install("dns", &format!("--dry-run=server --set {value}")).unwrap();
        assert!(crate::docs::page("install.md").contains(&value), "the guide lacks {value}");
        platform.cluster.call("DELETE", &service, &Value::Null);
    }
    platform.add_dns_service("kube-system", "kube-dns");
    platform.install("dns", "").unwrap();
}

fn another_daemonset_keeps_its_port(platform: &Platform) {
    let daemonsets = "/apis/apps/v1/namespaces/kube-system/daemonsets";
    let kubespray = json!({ "httpGet": { "host": "169.254.25.10", "port": 9254 } });
    for (in_node_s_network, field, value, conflicts) in [
        (true, "livenessProbe", kubespray.clone(), true),
        (true, "ports", json!([{ "containerPort": 9254 }]), true),
        (false, "ports", json!([{ "containerPort": 80, "hostPort": 9254 }]), true),
        (false, "ports", json!([{ "containerPort": 9254 }]), false),
        (false, "livenessProbe", kubespray, false),
    ] {
        let container = json!({ "name": "node-cache", "image": "cache", field: value });
        let labels = json!({ "k8s-app": "node-local-dns" });
        let pod = json!({ "hostNetwork": in_node_s_network, "containers": [container] });
        let template = json!({ "metadata": { "labels": labels }, "spec": pod });
        let spec = json!({ "selector": { "matchLabels": labels }, "template": template });
        let other = json!({ "metadata": { "name": "nodelocaldns" }, "spec": spec });
        platform.cluster.call("POST", daemonsets, &other);
        if conflicts {
            platform.assert_refused("dns", "", "nodelocaldns uses the nodes' port 9254");
        }
        let port = if conflicts { 9255 } else { 9254 };
        platform.install("dns", &format!("--dry-run=server --set httpPort={port}")).unwrap();
        platform.cluster.call("DELETE", &format!("{daemonsets}/nodelocaldns"), &Value::Null);
    }
}

fn virtual_nodes_are_left_out(platform: &Platform) {
    for (name, pool, key, value) in [
        ("first", "a", "eks.amazonaws.com/compute-type", "ec2"),
        ("second", "b", "type", "agent"),
        ("fargate", "a", "eks.amazonaws.com/compute-type", "fargate"),
        ("virtual", "a", "type", "virtual-kubelet"),
    ] {
        let labels = json!({ "kubernetes.io/os": "linux", "pool": pool, key: value });
        let node = json!({ "metadata": { "name": name, "labels": labels } });
        platform.cluster.call("POST", "/api/v1/nodes", &node);
    }
    let _controllers = controller_manager(&platform.cluster);
    let nodes_wanted = || {
        wait_for("the DaemonSet's status", POD_PATIENCE, || {
            let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/dns-node";
            let ours = platform.cluster.call("GET", path, &Value::Null);
            let is_current = ours["status"]["observedGeneration"] == ours["metadata"]["generation"];
            is_current.then(|| ours["status"]["desiredNumberScheduled"].clone())
        })
    };
    assert_eq!(nodes_wanted(), 2);
    platform.assert_refused("second", "", "already runs sidecar-dns");

    let term =
        json!({ "matchExpressions": [{ "key": "pool", "operator": "In", "values": ["a"] }] });
    let required = json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } });
    platform.install("dns", &format!("--set-json affinity.nodeAffinity={required}")).unwrap();
    assert_eq!(nodes_wanted(), 1);
    platform.install("second", "--dry-run=server").unwrap();
}
