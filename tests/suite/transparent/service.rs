//! `--intercept NAMESPACE/SERVICE`, with a real API server, kube-proxy and CoreDNS.

use std::net::Ipv4Addr;

use serde_json::json;
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{CLUSTER_DNS_V6, Network, ProxyMode, SERVICE_NAME, ip};
use testbed::pods::*;
use testbed::process::{Process, command, run};
use testbed::wait::wait_until;

use crate::sidecar;

const ROUTED: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 130);

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy iptables"]
fn finds_the_service_behind_kube_proxy_with_iptables_and_refuses_a_wrong_address() {
    isolated(|| {
        let network = Network::start(ProxyMode::Iptables);
        let mut mistyped =
            sidecar().shipped(&network.cluster).intercept(&[KUBE_DNS, "198.51.100.11"]).spawn();
        assert_eq!(mistyped.process.wait_for_exit().code(), Some(1));
        mistyped.process.wait_for_log(
            "198.51.100.11 is not an address of kube-system/kube-dns, which has 198.51.100.10",
        );

        let server = sidecar().shipped(&network.cluster).start();
        for pod in [&network.bridged, &network.routed] {
            [CLUSTER_DNS, CLUSTER_DNS_V6]
                .iter()
                .for_each(|address| assert_served(&network, &server, pod, address));
        }

        network.cluster.call(
            "DELETE",
            "/api/v1/namespaces/kube-system/services/kube-dns",
            &json!({}),
        );
        wait_until("the missing Service to be reported", || {
            let output = server.control(&["status"]);
            !output.status.success()
                && String::from_utf8_lossy(&output.stdout)
                    .contains("no Service kube-system/kube-dns")
        });
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy nft"]
fn works_with_nftables_with_socket_load_balancing_and_with_replies_by_redirect_peer() {
    isolated(|| {
        let network = Network::start(ProxyMode::Nftables);
        let server = sidecar().shipped(&network.cluster).start();
        for pod in [&network.bridged, &network.routed] {
            [CLUSTER_DNS, CLUSTER_DNS_V6]
                .iter()
                .for_each(|address| assert_served(&network, &server, pod, address));
        }

        let index = ip("-oneline link show veth-routed").split(':').next().unwrap().to_owned();
        let source = server.site.files.write("redirect_peer.c", include_str!("redirect_peer.c"));
        let object = source.with_extension("o");
        run(command("clang")
            .args([
                "-target",
                "bpf",
                "-O2",
                "-ffreestanding",
                "-c",
                &format!("-DINTERFACE={index}"),
            ])
            .arg(format!("-DPOD={}", u32::from_ne_bytes(ROUTED.octets())))
            .arg(format!("-idirafter/usr/include/{}-linux-gnu", std::env::consts::ARCH))
            .args([&source, &"-o".into(), &object]));
        run(command("tc").args("qdisc add dev veth-coredns clsact".split(' ')));
        run(command("tc")
            .args("filter add dev veth-coredns ingress bpf da obj".split(' '))
            .arg(object)
            .args(["sec", "classifier"]));
        // So that a reply can come by no other way.
        nft(
            "table ip none { chain forward { type filter hook forward priority 0; oifname veth-routed drop; }; }",
        );
        server.control(&["flush"]);
        assert_served(&network, &server, &network.routed, COREDNS);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nsenter etcd kube-apiserver kube-proxy iptables kube-router ipset"]
fn a_real_policy_engine_decides_as_it_does_without_us() {
    isolated(|| {
        let network = Network::start(ProxyMode::Iptables);
        let cluster = &network.cluster;
        for (namespace, name, address) in [
            ("kube-system", "kube-dns", COREDNS),
            ("default", "denied", "203.0.113.2"),
            ("default", "allowed", "203.0.113.130"),
        ] {
            let pods = format!("/api/v1/namespaces/{namespace}/pods");
            cluster.call(
                "POST",
                &format!("/api/v1/namespaces/{namespace}/serviceaccounts"),
                &json!({ "metadata": { "name": name } }),
            );
            let spec = json!({ "nodeName": testbed::node::NAME, "serviceAccountName": name, "containers": [{ "name": "a", "image": "none" }] });
            let mut pod = json!({ "metadata": { "name": name, "labels": { "k8s-app": name } }, "spec": spec });
            pod = cluster.call("POST", &pods, &pod);
            pod["status"] =
                json!({ "phase": "Running", "podIP": address, "hostIP": testbed::node::NODE_IP });
            cluster.call("PUT", &format!("{pods}/{name}/status"), &pod);
        }
        let coredns = json!({ "namespaceSelector": {}, "podSelector": { "matchLabels": { "k8s-app": "kube-dns" } } });
        for (name, egress) in [("denied", json!([])), ("allowed", json!([{ "to": [coredns] }]))] {
            let spec = json!({ "podSelector": { "matchLabels": { "k8s-app": name } }, "policyTypes": ["Egress"], "egress": egress });
            let policy = json!({ "metadata": { "name": name }, "spec": spec });
            cluster.call(
                "POST",
                "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies",
                &policy,
            );
        }
        let _engine = Process::spawn(
            command("kube-router")
                .args([
                    "--run-router=false",
                    "--run-service-proxy=false",
                    "--run-firewall",
                    "--health-port=0",
                ])
                .args([
                    "--service-cluster-ip-range=198.51.100.0/24",
                    "--hostname-override",
                    testbed::node::NAME,
                    "--kubeconfig",
                ])
                .arg(cluster.admin_kubeconfig()),
        );
        let denied = || client(&network.bridged, CLUSTER_DNS);
        wait_until("the policy", || try_lookup(&denied(), SERVICE_NAME).is_none());

        let server = sidecar().shipped(&network.cluster).start();
        assert_served(&network, &server, &network.routed, CLUSTER_DNS);
        for name in [SERVICE_NAME, "www.example.com"] {
            assert_eq!(try_lookup(&denied(), name), None);
        }
        assert_eq!(
            try_lookup(&denied(), &cluster.host()).unwrap(),
            [cluster.options.address.to_string()]
        );
    });
}

#[test]
fn a_bad_value_or_a_service_that_is_not_intercepted_is_refused() {
    let site = crate::site();
    site.write_corefile(". {\nbind service://kube-system/kube-dns\nforward . 127.0.0.1:9\n}");
    for (arguments, code, message) in [
        (
            "",
            1,
            "Corefile:2: to bind the Service kube-system/kube-dns takes `--intercept kube-system/kube-dns`",
        ),
        ("--intercept=a/b --intercept=a/c", 1, "one Service, but got a/b and a/c"),
        ("--intercept=192.0.2.1/24", 2, "not an IP address"),
        ("--intercept=Kube/dns", 2, "`Kube` is not a Kubernetes name"),
        ("--intercept=kube-system/kube-dns", 0, ""),
    ] {
        let mut check = site.command();
        let output = check
            .args(["check", "-conf", "Corefile"])
            .args(arguments.split_terminator(' '))
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.code() == Some(code) && text.replace("error: ", "").contains(message),
            "{arguments}: {text}"
        );
    }
}
