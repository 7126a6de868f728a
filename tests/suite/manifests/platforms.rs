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
        a_reused_kernel_cache_can_be_cleared(&platform);
        another_daemonset_keeps_its_port(&platform);
        virtual_nodes_are_left_out(&platform);
        another_resolver_stops_the_install(&platform);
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

    /// Gives its path.
    fn add_daemonset(&self, name: &str, pod: Value) -> String {
        let labels = json!({ "k8s-app": name });
        let template = json!({ "metadata": { "labels": labels }, "spec": pod });
        let spec = json!({ "selector": { "matchLabels": labels }, "template": template });
        let daemonsets = "/apis/apps/v1/namespaces/kube-system/daemonsets";
        self.cluster.call(
            "POST",
            daemonsets,
            &json!({ "metadata": { "name": name }, "spec": spec }),
        );
        format!("{daemonsets}/{name}")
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

/// With `--reuse-values`, Helm brings back a value that is left out or set to null.
fn a_reused_kernel_cache_can_be_cleared(platform: &Platform) {
    platform.install("dns", "--set mode=daemonset,kernelCache={*}").unwrap();
    let error = platform.install("dns", "--reuse-values").expect_err("kernelCache is reused");
    let advice = error.split_once(", add ").and_then(|(_, rest)| rest.lines().next());
    let flag = advice.unwrap_or_else(|| panic!("no flag in {error}"));
    platform.install("dns", &format!("--reuse-values {}", flag.replace('\'', ""))).unwrap();
    assert!(include_str!("../../../CHANGELOG.md").contains(flag), "the changelog lacks {flag}");
}

fn another_daemonset_keeps_its_port(platform: &Platform) {
    let probe = |host| json!({ "httpGet": { "host": host, "port": 9254 } });
    for (in_node_s_network, field, value, conflicts) in [
        (true, "livenessProbe", probe(""), true),
        (true, "livenessProbe", probe("127.0.0.1"), true),
        // As kubespray's node cache. We do not listen on that address.
        (true, "livenessProbe", probe("169.254.25.10"), false),
        (true, "ports", json!([{ "containerPort": 9254 }]), true),
        (false, "ports", json!([{ "containerPort": 80, "hostPort": 9254 }]), true),
        (false, "ports", json!([{ "containerPort": 9254 }]), false),
        (false, "livenessProbe", probe(""), false),
    ] {
        let container = json!({ "name": "agent", "image": "agent", field: value });
        let pod = json!({ "hostNetwork": in_node_s_network, "containers": [container] });
        let other = platform.add_daemonset("agent", pod);
        if conflicts {
            platform.assert_refused("dns", "", "agent uses the nodes' port 9254");
        }
        let port = if conflicts { 9255 } else { 9254 };
        platform.install("dns", &format!("--dry-run=server --set httpPort={port}")).unwrap();
        platform.cluster.call("DELETE", &other, &Value::Null);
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

/// The release `dns` is installed, and the real nodes are `first` and `second`.
fn another_resolver_stops_the_install(platform: &Platform) {
    let accepts = |flags: &str| {
        platform.install("new", &format!("--dry-run=server {flags}")).unwrap();
    };
    let refuses = |flags: &str, cause: &str| {
        let error = platform.install("new", &format!("--dry-run=server {flags}")).expect_err(cause);
        assert!(error.contains("would not help here") && error.contains(cause), "{error}");
    };
    let label = |node: &str, key: &str, value: Option<&str>| {
        let change = json!({ "metadata": { "labels": { key: value } } });
        platform.cluster.call("PATCH", &format!("/api/v1/nodes/{node}"), &change);
    };

    let local_dns = "kubernetes.azure.com/localdns-state";
    label("first", local_dns, Some("enabled"));
    label("second", local_dns, Some("disabled"));
    accepts("");
    refuses("--set nodeSelector.pool=a", "AKS's LocalDNS");
    label("second", local_dns, Some("enabled"));
    refuses("", "AKS's LocalDNS");
    accepts("--set skipResolverCheck=true");
    accepts("--set mode=daemonset");
    // An upgrade is never refused for this.
    platform.install("dns", "--dry-run=server").unwrap();
    ["first", "second"].into_iter().for_each(|node| label(node, local_dns, None));

    let both = "169.254.20.10,198.51.100.10";
    let turned_off = json!({ "addon.gke.io/node-local-dns-ds-ready": "true" });
    for (in_node_s_network, addresses, nodes, helps) in [
        // kubespray
        (true, "169.254.25.10", json!({}), false),
        // GKE, and the same with Dataplane V2, and with the cache turned off
        (true, both, json!({}), true),
        (false, both, json!({}), false),
        (false, both, turned_off, true),
    ] {
        let cache =
            json!({ "name": "node-cache", "image": "cache", "args": ["-localip", addresses] });
        let pod = json!({ "hostNetwork": in_node_s_network, "nodeSelector": nodes, "containers": [cache] });
        let other = platform.add_daemonset("cache", pod);
        if helps {
            accepts("")
        } else {
            refuses("", "the node cache kube-system/cache")
        }
        platform.cluster.call("DELETE", &other, &Value::Null);
    }

    let lease = json!({ "metadata": { "name": "clouddns-lock" } });
    platform.cluster.call(
        "POST",
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases",
        &lease,
    );
    refuses("", "GKE's Cloud DNS");
}
