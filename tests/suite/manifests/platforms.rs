//! `helm install` on a real API server, with stand-ins for the Services, DaemonSets and nodes of distributions.

use serde_json::{Value, json};
use testbed::cluster::{Cluster, Options};
use testbed::namespace::isolated;

use super::Checkout;

#[test]
#[ignore = "needs namespaces etcd kube-apiserver kubectl helm"]
fn the_chart_installs_or_says_what_to_set() {
    isolated(|| {
        let platform =
            Platform { cluster: Cluster::start(Options::default()), checkout: Checkout::new() };
        the_dns_service_is_named(&platform);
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
