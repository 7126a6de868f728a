//! The kustomizations under an operator's own.

use testbed::cluster::{Cluster, Options};
use testbed::namespace::isolated;
use testbed::node::controller_manager;
use testbed::wait::wait_until;

use super::{Checkout, example, find};

const IN_DNS: &str = "namespace: dns\ntransformers: [../deploy/rbac/keep-namespaces]";

fn overlay(checkout: &Checkout, mode: &str, fields: &str) {
    let kustomization = format!("resources: [../deploy/{mode}]\n{fields}\n");
    checkout.files.write("overlay/kustomization.yaml", kustomization);
}

#[test]
#[ignore = "needs kubectl"]
fn an_overlay_sets_the_image() {
    let checkout = Checkout::new();
    for mode in ["sidecar", "transparent", "stub", "stub-restricted", "daemonset", "takeover"] {
        let images = "images: [{ name: sidecar-dns, newName: localhost/dns, newTag: next }]";
        overlay(&checkout, mode, images);
        let text = serde_json::to_string(&checkout.kustomize("overlay")).unwrap();
        let ours = text.matches(r#""image":"localhost/dns:next""#).count();
        assert!(ours > 0 && ours == text.matches(r#""image":"#).count(), "{text}");
    }
}

#[test]
#[ignore = "needs kubectl"]
fn an_overlay_sets_the_http_port() {
    let checkout = Checkout::new();
    for mode in ["sidecar", "transparent", "stub", "stub-restricted", "daemonset", "takeover"] {
        let folder = if mode == "takeover" { "takeover/http-port" } else { "http-port" };
        let settings = "name: sidecar-dns-settings, namespace: kube-system, behavior: merge";
        let fields = format!(
            "configMapGenerator: [{{ {settings}, literals: [HTTP_PORT=19255] }}]\n\
             transformers: [../deploy/{folder}]"
        );
        overlay(&checkout, mode, &fields);
        let text = serde_json::to_string(&checkout.kustomize("overlay")).unwrap();
        let is_a_number = text.contains(r#"ort":19255"#) && !text.contains(r#"Port":"19255""#);
        assert!(is_a_number && !text.contains("9254"), "{text}");
    }
}

#[test]
#[ignore = "needs kubectl"]
fn a_patch_keeps_both_dns_ports() {
    let checkout = Checkout::new();
    let patch = "{ kind: Any, metadata: { name: any, labels: { team: network } } }";
    let patches =
        format!("patches: [{{ target: {{ kind: Deployment|Service }}, patch: '{patch}' }}]");
    overlay(&checkout, "stub", &patches);
    let objects = checkout.kustomize("overlay");
    for (kind, ports) in
        [("Deployment", "/spec/template/spec/containers/0/ports"), ("Service", "/spec/ports")]
    {
        let object = find(&objects, kind);
        assert_eq!(object["metadata"]["labels"]["team"], "network");
        assert_eq!(object.pointer(ports).unwrap().as_array().unwrap().len(), 3, "{object:#}");
    }
}

#[test]
#[ignore = "needs kubectl"]
fn the_stub_service_does_not_rest_on_the_protocol_of_a_named_port() {
    let objects = Checkout::new().kustomize("deploy/stub");
    let udp = &find(&objects, "Service")["spec"]["ports"][0];
    assert!(udp["protocol"] == "UDP" && udp["targetPort"] == 1053, "{udp}");
}

#[test]
#[ignore = "needs kubectl"]
fn the_overlay_in_the_manual_builds() {
    let checkout = Checkout::new();
    let example = example("settings.md", "resources:").replace("../sidecar-dns/", "../");
    checkout.files.write("overlay/kustomization.yaml", example);
    let text = serde_json::to_string(&checkout.kustomize("overlay")).unwrap();
    assert!(text.contains("prod.example.com") && !text.contains("demo.k8s.local"), "{text}");
}

#[test]
#[ignore = "needs namespaces etcd kube-apiserver kube-controller-manager kubectl"]
fn an_overlay_sets_the_namespace_and_only_the_restricted_stub_passes_pod_security() {
    isolated(|| {
        let (cluster, checkout) = (Cluster::start(Options::default()), Checkout::new());
        let _makes_pods = controller_manager(&cluster);
        let kubectl = |arguments: &str| checkout.run(cluster.kubectl(), arguments);
        let may_watch = |account: &str, namespace: &str| {
            let user = format!("system:serviceaccount:{account}");
            let question = ["auth", "can-i", "watch", "endpointslices", "-n", namespace];
            cluster
                .kubectl()
                .args(question)
                .args(["--as", &user])
                .output()
                .unwrap()
                .status
                .success()
        };
        let wait_for_rights = |account: &str| {
            wait_until(account, || {
                may_watch(account, "default") && may_watch(account, "kube-system")
            });
            // `service_watch` is for all namespaces.
            let is_node = account.ends_with("node");
            assert_eq!(["kube-public", "dns"].map(|it| may_watch(account, it)), [is_node; 2]);
        };
        kubectl("create namespace dns");
        kubectl("label namespace dns pod-security.kubernetes.io/enforce=restricted");
        kubectl("apply -k deploy/takeover");

        overlay(&checkout, "stub", IN_DNS);
        kubectl("apply -k overlay");
        wait_for_rights("dns:sidecar-dns-stub");
        wait_for_rights("kube-system:sidecar-dns-node");

        wait_until("the refusal", || kubectl("-n dns get events").contains("hostPath"));
        assert_eq!(kubectl("-n dns get pods -o name"), "");
        overlay(&checkout, "stub-restricted", IN_DNS);
        kubectl("apply -k overlay");
        wait_until("a pod", || !kubectl("-n dns get pods -o name").is_empty());
        let ports = "-o jsonpath={.items[*].spec.ports[*].name}";
        let ports = kubectl(&format!("-n dns get service -l k8s-app=sidecar-dns-stub {ports}"));
        assert_eq!(ports, "dns dns-tcp metrics");

        overlay(&checkout, "takeover", IN_DNS);
        kubectl("apply -k overlay");
        wait_for_rights("dns:sidecar-dns-node");
    });
}
