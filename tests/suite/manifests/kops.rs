//! The examples in the kOps guide.

use testbed::cluster::{Cluster, Options};
use testbed::namespace::isolated;
use testbed::process::run;

use super::{example, objects};

/// kOps takes only that address or the `kube-dns` one.
#[test]
fn each_kubelet_s_resolver_is_the_node_local_address() {
    let spec = &objects(&example("install.md", "masterKubelet"))[0]["spec"];
    for kubelet in ["kubelet", "masterKubelet"] {
        assert_eq!(spec[kubelet]["clusterDNS"], "169.254.20.11");
    }
    assert_eq!(spec["kubeDNS"]["nodeLocalDNS"]["localIP"], "169.254.20.11");
}

#[test]
#[ignore = "needs namespaces etcd kube-apiserver kubectl"]
fn the_slice_gives_etcd_its_name() {
    isolated(|| {
        let (cluster, site) = (Cluster::start(Options::default()), crate::site());
        let slice = site.files.write("slice.yaml", example("directives.md", "main.etcd"));
        run(cluster.kubectl().args(["apply", "-f"]).arg(slice));
        let kubeconfig = cluster.admin_kubeconfig();
        let server =
            site.start_block(&format!("endpoints {{\nkubeconfig {}\n}}", kubeconfig.display()));
        server.wait_for_addresses("main.etcd.internal.demo.k8s.local", &["192.0.2.5"]);
    });
}
