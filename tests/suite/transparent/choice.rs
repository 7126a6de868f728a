//! Which pods get the program: by namespace, by annotation, and when that cannot be told.

use aya::programs::{SchedClassifier, TcAttachType};
use serde_json::{Value, json};
use testbed::dns;
use testbed::namespace::isolated;
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::scratch::Scratch;
use testbed::sidecar::Sidecar;
use testbed::wait::wait_until;

use crate::sidecar;

/// The container runtime's CNI results.
#[derive(Default)]
pub struct Results(Scratch);

impl Results {
    /// For the pod behind `vethHOST`, which is called `podHOST`.
    pub fn write(&self, host: u8, namespace: &str, annotations: Value) {
        let result = json!({
            "netns": format!("/var/run/netns/veth{host}"),
            "cniArgs": [["K8S_POD_NAMESPACE", namespace], ["K8S_POD_NAME", format!("pod{host}")]],
            "capabilityArgs": { "io.kubernetes.cri.pod-annotations": annotations },
            "result": { "ips": [{ "address": format!("203.0.113.{host}/32") }] },
        });
        self.0.write(&host.to_string(), result.to_string());
    }

    /// In the runtime's order: first the network, and then its result.
    pub fn add_pod(&self, host: u8, namespace: &str, annotations: Value) -> Pod {
        let pod = Pod::behind_veth(&format!("veth{host}"), host);
        self.write(host, namespace, annotations);
        pod
    }

    pub fn start_server(&self, blocks: &str, flags: &[&str]) -> Sidecar {
        let results = ["--cni-results".as_ref(), self.0.root()];
        sidecar().blocks(blocks).flags(results).flags(flags).start()
    }
}

fn has_program(pod: &Pod) -> bool {
    let programs =
        |hook| SchedClassifier::query_tcx("eth0", hook).expect("a kernel with TCX").1.len();
    pod.run(|| programs(TcAttachType::Ingress) + programs(TcAttachType::Egress) > 0)
}

#[track_caller]
fn wait_for_count(server: &Sidecar, field: &str, count: u64) {
    wait_until(&format!("{count} {field}"), || status(server)[field] == count);
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_pod_that_is_not_chosen_or_cannot_be_identified_gets_no_program() {
    isolated(|| {
        let (node, results) = (BareNode::start(), Results::default());
        let off = json!({ "sidecar-dns/cache": "off" });
        let early =
            [("shop", json!({})), ("bank", json!({})), ("shop", off.clone()), ("lab", json!({}))];
        let add = |first: u8| {
            Vec::from_iter(early.iter().zip(first..).map(|((namespace, annotations), host)| {
                results.add_pod(host, namespace, annotations.clone())
            }))
        };
        let before = add(10);
        let server = results
            .start_server(DEFAULT, &["--pod-namespaces=shop,lab", "--except-pod-namespaces=lab"]);
        let after = add(20);
        wait_for_count(&server, "left_out_pods", 6);
        wait_for_count(&server, "pods", 2);
        for pods in [&before, &after] {
            assert_eq!(Vec::from_iter(pods.iter().map(has_program)), [true, false, false, false]);
            let asked = node.dns.askers(WEB).len();
            ask_kernel(&server, &client(&pods[0], V4), &query(WEB));
            let asked_by_first = node.dns.askers(WEB).len() - asked;
            for pod in &pods[1..] {
                (0..3).for_each(|_| {
                    assert_eq!(dns::answers(&ask(&client(pod, V4), &query(WEB))), ["192.0.2.80"])
                });
            }
            assert_eq!(node.dns.askers(WEB).len(), asked + asked_by_first + 9);
        }

        // The fixture's two pods have no result.
        wait_for_count(&server, "unidentified_pods", 2);
        assert!(!has_program(&node.pod));
        let text = server.text(&["status"]);
        assert!(
            text.contains("2 pods left out as unidentified") && text.contains("6 pods left out by"),
            "{text}"
        );
        assert_eq!(server.metric("sidecar_dns_kernel_cache_working", &[]), 0.0);
        server.process.wait_for_log("leaves out pods that it cannot identify");
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn without_a_choice_only_the_annotation_leaves_a_pod_out() {
    isolated(|| {
        let (node, results) = (BareNode::start(), Results::default());
        let plain = results.add_pod(10, "shop", json!({}));
        let mut server = results.start_server(DEFAULT, &[]);
        // It has no result, but it runs, so none will come.
        wait_for_interface(&server, "veth0");
        assert!(has_program(&plain) && has_program(&node.pod));

        let starting = Pod::behind_veth("veth11", 11);
        // The server has been through the folder once it has found a later pod.
        results.add_pod(12, "shop", json!({ "sidecar-dns/cache": "on" }));
        wait_for_interface(&server, "veth12");
        assert!(!has_program(&starting));
        results.write(11, "shop", json!({ "sidecar-dns/cache": "off" }));
        wait_for_count(&server, "left_out_pods", 1);
        ask(&client(&starting, V4), &query(WEB));
        assert!(!has_program(&starting) && status(&server)["trouble"].is_null());

        kill_both_processes(&mut server.process);
        assert!(has_program(&plain));
        let _server = results.start_server(DEFAULT, &["--except-pod-namespaces=shop"]);
        wait_until("the killed server's stub to go", || !has_program(&plain));
    });
}

#[test]
fn a_mistyped_namespace_is_refused() {
    let output = crate::site().command().arg("--pod-namespaces=shop,My_Team").output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success()
            && error.contains("--pod-namespaces")
            && error.contains("`My_Team`"),
        "{error}"
    );
}
