//! `deploy/sidecar` changes a Deployment that is not ours.

use std::fs;

use testbed::cluster::{Cluster, Options};
use testbed::namespace::isolated;

use super::{Checkout, objects};

#[test]
#[ignore = "needs namespaces etcd kube-apiserver kubectl"]
fn can_be_upgraded_and_removed_after_a_plain_apply_of_coredns() {
    isolated(|| {
        let (cluster, checkout) = (Cluster::start(Options::default()), Checkout::new());
        let kubectl = |arguments: &str| checkout.run(cluster.kubectl(), arguments);
        let manage = |arguments: &str| checkout.run(checkout.manage_sidecar(&cluster), arguments);
        let coredns =
            super::find(&objects(include_str!("../node/cluster.yaml")), "Deployment").clone();
        checkout.files.write("coredns.json", coredns.to_string());
        kubectl("apply -f coredns.json");
        let spec = || kubectl("-n kube-system get deployment/coredns -o jsonpath={.spec}");
        let before = spec();
        let install = |tag: &str| {
            checkout.set("newTag: ", tag);
            manage("install");
            assert!(spec().contains(&format!("sidecar-dns:{tag}")), "{}", spec());
        };
        let remove = || {
            manage("remove");
            assert_eq!(spec(), before);
        };

        install("first");
        install("second");
        let names = || kubectl("-n kube-system get deployments,configmaps -o name");
        let installed = names();
        // As Argo CD or Flux would need it.
        let in_kube_system = "resources: [../deploy/sidecar]\nnamespace: kube-system";
        checkout.files.write("overlay/kustomization.yaml", in_kube_system);
        for files in [
            "-k overlay",
            "-k deploy/sidecar",
            "-f deploy/sidecar",
            "-R -f deploy",
            "-n kube-system -k deploy/sidecar",
        ] {
            let mut delete = cluster.kubectl();
            delete.current_dir(checkout.files.root()).arg("delete").args(files.split(' '));
            assert!(!delete.output().unwrap().status.success(), "{files}");
            assert_eq!(names(), installed, "{files}");
        }

        let overlay = super::example("settings.md", "resources:")
            .replace("../sidecar-dns/deploy/stub", "../deploy/sidecar");
        let (start, rest) = overlay.split_once("namespace: dns").unwrap();
        checkout.files.write(
            "overlay/kustomization.yaml",
            format!("{start}{}", &rest[rest.find("images:").unwrap()..]),
        );
        manage("install overlay");
        assert!(spec().contains("REGISTRY/sidecar-dns"));
        assert!(kubectl("-n kube-system get configmaps -o yaml").contains("prod.example.com"));
        remove();
        // CoreDNS's owner applies again, before each of our steps.
        for step in [&(|| install("third")) as &dyn Fn(), &|| install("fourth"), &remove] {
            kubectl("apply -f coredns.json");
            step();
        }
        install("fifth");
        remove();

        // Without the annotation, kubectl gives us all of CoreDNS's fields. The manual's cure follows.
        kubectl("apply -f coredns.json");
        let shipped = checkout.edit("sidecar/container.yaml", |text| {
            text.replace("kubectl.kubernetes.io/last-applied-configuration", "other")
        });
        install("sixth");
        checkout.edit("sidecar/container.yaml", |_| shipped);
        let error = checkout.manage_sidecar(&cluster).arg("install").output().unwrap().stderr;
        assert!(String::from_utf8_lossy(&error).contains("spec.selector: Required value"));
        kubectl("apply -f coredns.json --server-side --force-conflicts --field-manager coredns");
        install("seventh");
        remove();
    });
}

#[test]
#[ignore = "needs kubectl"]
fn tells_argo_cd_and_flux_to_prune_nothing() {
    let checkout = Checkout::new();
    let removal = fs::read_to_string(checkout.files.path("deploy/sidecar/remove.yaml")).unwrap();
    let all = [checkout.kustomize("deploy/sidecar"), objects(&removal)].concat();
    assert_eq!(all.len(), 4);
    for object in all {
        let annotations = &object["metadata"]["annotations"];
        let argo = annotations["argocd.argoproj.io/sync-options"].as_str().unwrap_or_default();
        assert!(argo.contains("Prune=false") && argo.contains("Delete=false"), "{object:#}");
        assert_eq!(annotations["kustomize.toolkit.fluxcd.io/prune"], "disabled");
    }
}
