//! A policy may need to see a pod's next lookup, as Cilium's `toFQDNs` does. So a change of one ends entries.

use std::net::UdpSocket;
use std::time::Duration;

use serde_json::{Value, json};
use testbed::cluster::Cluster;
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{Network, ProxyMode};
use testbed::pods::*;
use testbed::sidecar::Sidecar;
use testbed::wait::{wait_for, wait_until};

use crate::sidecar;

const NAME: &str = "www.example.com";
const WELL_WITHIN_THE_TTL: Duration = Duration::from_secs(8);

/// Defines one of Cilium's kinds, with any content.
fn define(cluster: &Cluster, kind: &str, scope: &str) {
    let plural = kind.to_lowercase().replace("policy", "policies");
    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    let definition = json!({
        "metadata": { "name": format!("{plural}.cilium.io") },
        "spec": {
            "group": "cilium.io",
            "scope": scope,
            "names": { "kind": kind, "plural": plural },
            "versions": [{ "name": "v2", "served": true, "storage": true, "schema": schema }],
        },
    });
    cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    wait_until(&format!("{kind} to be served"), || {
        cluster
            .admin()
            .request("GET", &format!("/apis/cilium.io/v2/{plural}"), "")
            .is_ok_and(|it| it.status == 200)
    });
}

fn cilium_policy(kind: &str) -> Value {
    let spec =
        json!({ "endpointSelector": {}, "egress": [{ "toFQDNs": [{ "matchName": NAME }] }] });
    json!({ "apiVersion": "cilium.io/v2", "kind": kind, "metadata": { "name": "late" }, "spec": spec })
}

/// Whether the network, and so a policy's DNS proxy, sees the pod's next lookup.
fn is_seen(server: &Sidecar, socket: &UdpSocket) -> bool {
    let before = status(server)["replies"].take();
    assert_eq!(ask(socket, &query(NAME)).answers.len(), 1);
    status(server)["replies"] == before
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft"]
fn each_kind_of_policy_change_ends_the_entries_of_the_pods_that_it_may_select() {
    isolated(|| {
        let network = Network::start(ProxyMode::Nftables);
        let cluster = &network.cluster;
        define(cluster, "CiliumNetworkPolicy", "Namespaced");
        define(cluster, "CiliumClusterwideNetworkPolicy", "Cluster");
        let [shop, bank, mail] =
            [("shop", 3), ("bank", 4), ("mail", 5)].map(|(namespace, host)| {
                cluster.call(
                    "POST",
                    "/api/v1/namespaces",
                    &json!({ "metadata": { "name": namespace } }),
                );
                identify(cluster, namespace, &format!("pod{host}"));
                client(&network.add_pod(&format!("pod{host}"), host), CLUSTER_DNS)
            });
        let unknown = client(&network.routed, CLUSTER_DNS);
        let server = sidecar().shipped(&network.cluster).start();
        let fill = || {
            // Entries from before would be near the end of their TTL.
            server.control(&["flush"]);
            [&shop, &bank, &mail, &unknown]
                .iter()
                .for_each(|it| drop(ask_kernel(&server, it, &query(NAME))));
        };
        let change =
            |method, path: &str, body: Value, ended: &[&UdpSocket], kept: &[&UdpSocket]| {
                cluster.call(method, path, &body);
                for socket in ended {
                    wait_for(
                        &format!("{method} {path} to end an entry"),
                        WELL_WITHIN_THE_TTL,
                        || is_seen(&server, socket).then_some(()),
                    );
                    // The policy's proxy may not be in place yet, so this answer is not kept either.
                    assert!(is_seen(&server, socket), "{method} {path}");
                }
                assert!(kept.iter().all(|socket| !is_seen(&server, socket)), "{method} {path}");
            };
        let plain = "/apis/networking.k8s.io/v1/namespaces/shop/networkpolicies";
        let ciliums = "/apis/cilium.io/v2/namespaces/bank/ciliumnetworkpolicies";
        let clusterwide = "/apis/cilium.io/v2/ciliumclusterwidenetworkpolicies";

        fill();
        let policy = json!({ "metadata": { "name": "late" }, "spec": { "podSelector": {} } });
        change("POST", plain, policy, &[&shop, &unknown], &[&bank, &mail]);
        change("POST", ciliums, cilium_policy("CiliumNetworkPolicy"), &[&bank], &[&mail]);
        change("POST", clusterwide, cilium_policy("CiliumClusterwideNetworkPolicy"), &[&mail], &[]);

        fill();
        let edit = json!({ "spec": { "policyTypes": ["Egress"] } });
        change("PATCH", &format!("{plain}/late"), edit, &[&shop, &unknown], &[&bank, &mail]);
        change("DELETE", &format!("{ciliums}/late"), Value::Null, &[&bank], &[&mail]);
    });
}
