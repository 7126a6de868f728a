//! A pod gets only our own names, and what the cluster's DNS has told that same pod.

use std::net::UdpSocket;

use testbed::coredns::CoreDns;
use testbed::dns::{self, RData, Record};
use testbed::namespace::isolated;
use testbed::node::network::{dns_address, ip};
use testbed::pods::*;
use testbed::process::Signal;
use testbed::scripted::Scripted;
use testbed::wait::wait_until;

use crate::sidecar;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_denied_pod_gets_only_our_names_even_with_another_s_address() {
    isolated(|| {
        let node = Node::start(sidecar());
        // The usual policy: CoreDNS's pods, and nothing else. Not the node either.
        nft(&format!("add rule inet policies pods iifname veth0 ip daddr != {COREDNS} drop"));
        nft(
            "add chain inet policies input { type filter hook input priority 0; iifname veth0 th dport 53 drop; }",
        );
        assert_eq!(dns::answers(&node.ask_kernel(&node.client(), &query(WEB))), ["192.0.2.80"]);

        let denied = node.add_pod(3);
        deny("veth3");
        ip(&format!("-netns veth3 address add {POD}/32 dev eth0"));
        for source in ["203.0.113.3", POD] {
            let socket = denied.run(|| UdpSocket::bind((source, 0))).unwrap();
            socket.connect(dns_address(V4)).unwrap();
            assert_eq!(try_lookup(&socket, WEB), None);
            assert_eq!(try_lookup(&socket, "other.internal.demo.k8s.local"), None);
            assert_eq!(try_lookup(&socket, API).unwrap(), ["192.0.2.5"]);
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn each_pod_keeps_its_own_answer_and_its_successor_gets_none_of_them() {
    isolated(|| {
        let node = Node::start(sidecar());
        let other = client(&node.add_pod(3), V4);
        for (socket, address) in [(&node.client(), POD), (&other, "203.0.113.3")] {
            assert_eq!(dns::answers(&node.ask_kernel(socket, &query("me.test"))), [address]);
        }
        drop(other);
        ip("netns delete veth3");
        wait_until("the namespace to be freed", || !ip("link").contains("veth3"));
        assert_eq!(status(&node.server)["entries"], 1);
        let successor = client(&node.add_pod(3), V4);
        deny("veth3");
        assert_eq!(try_lookup(&successor, "me.test"), None);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn only_the_first_reply_that_matches_a_query_in_all_respects_is_kept() {
    isolated(|| {
        // On a slow machine the query would be retried, and its second reply then dropped.
        let mut node = Node::start(sidecar().flags(["--retries=false"]));
        node.dns.process.kill();
        let [server, other_port] =
            [53, 54].map(|port| dns_pod().run(|| UdpSocket::bind((COREDNS, port))).unwrap());
        let (socket, asked) = (node.client(), query(WEB));
        socket.send(&dns::encode(&asked)).unwrap();
        let (_, pod) = testbed::net::uninterrupted(|| server.recv_from(&mut [0; 512])).unwrap();
        let reply = |query: &dns::Message, host: u8| {
            let mut reply = dns::Message::response(query.metadata.id, dns::OpCode::Query);
            let record = Record::from_rdata(
                query.queries[0].name.clone(),
                30,
                RData::A(dns::rdata::A::new(192, 0, 2, host)),
            );
            reply.add_query(query.queries[0].clone()).add_answer(record);
            dns::encode(&reply)
        };
        let (mut other_id, mut other_name) = (asked.clone(), query("ns.cluster.local"));
        (other_id.metadata.id, other_name.metadata.id) = (!asked.metadata.id, asked.metadata.id);
        server.send_to(&reply(&other_id, 66), pod).unwrap();
        server.send_to(&reply(&other_name, 66), pod).unwrap();
        other_port.send_to(&reply(&asked, 66), pod).unwrap();
        server.send_to(&reply(&asked, 66), (pod.ip(), pod.port() ^ 1)).unwrap();
        (0..2).for_each(|_| drop(dns::receive(&socket).unwrap()));
        assert_eq!(status(&node.server)["entries"], 0);

        [80, 66].iter().for_each(|&host| drop(server.send_to(&reply(&asked, host), pod)));
        (0..2).for_each(|_| drop(dns::receive(&socket).unwrap()));
        assert_eq!(status(&node.server)["entries"], 1);
        assert_eq!(dns::answers(&ask(&socket, &asked)), ["192.0.2.80"]);
        let with_the_kernel_s = node.server.json(&["status"])["caches"][1]["entries"].take();
        assert_eq!(with_the_kernel_s, 1, "the shared cache has a copy");
    });
}

fn outside() -> CoreDns {
    CoreDns::start(
        ".:$PORT {\nbind $IP\ntemplate IN A {\nanswer \"{{ .Name }} 0 IN A 192.0.2.90\"\n}\n}",
    )
}

fn resolving_on_the_node(upstream: std::net::SocketAddr) -> String {
    format!(
        "cluster.local {{\nimport common\nforward . {V4}\n}}\n. {{\nimport common\nforward . {upstream}\n}}"
    )
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn another_upstream_serves_only_pods_that_can_reach_coredns_and_goes_on_while_that_hangs() {
    isolated(|| {
        let outside = outside();
        let node = Node::start(sidecar().blocks(&resolving_on_the_node(outside.site.dns)));
        let (allowed, denied) = (node.client(), client(&node.add_pod(3), V4));
        deny("veth3");
        assert_eq!(try_lookup(&allowed, "example.org").unwrap(), ["192.0.2.90"]);
        assert_eq!(try_lookup(&denied, "example.org"), None);
        let probes = node.dns.askers("cluster.local");
        assert_eq!(probes.iter().filter(|it| *it == POD).count(), 1, "{probes:?}");

        node.dns.process.signal(Signal::STOP);
        let hung = std::time::Instant::now();
        // Long enough for the pod to be checked again.
        wait_until("seven seconds of answers", || {
            assert_eq!(dns::answers(&ask(&allowed, &query("example.org"))), ["192.0.2.90"]);
            hung.elapsed().as_secs() >= 7
        });
        assert_eq!(try_lookup(&denied, "example.org"), None);
        node.dns.process.signal(Signal::CONT);

        nft(&format!(
            "add chain inet policies out {{ type filter hook output priority 0; ip daddr {} drop; }}",
            outside.site.dns.ip()
        ));
        assert_eq!(try_lookup(&allowed, "me.test").unwrap(), [POD], "CoreDNS's answer");
        nft("flush chain inet policies out");

        deny("veth0");
        wait_until("the new policy to hold", || try_lookup(&allowed, "example.org").is_none());
        nft("flush chain inet policies pods");
        wait_until("the policy to be lifted", || {
            try_lookup(&denied, "example.org").is_some_and(|it| it == ["192.0.2.90"])
        });
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_query_that_we_cannot_forward_goes_on_as_the_pod_s_own() {
    isolated(|| {
        let (node, silent) = (BareNode::start(), Scripted::silent());
        deny_the_node();
        let blocks = format!(
            "cluster.local {{\nimport common\nrewrite name a.cluster.local b.cluster.local\nforward . {V4}\n}}
            other.internal.demo.k8s.local {{\nimport common\nforward . 127.0.0.1:9\n}}
            . {{\nimport common\nforward . {}\n}}",
            silent.address
        );
        let node = node.serve(sidecar().blocks(&blocks));
        for (name, address) in
            [(WEB, "192.0.2.80"), ("other.internal.demo.k8s.local", "192.0.2.84"), ("me.test", POD)]
        {
            for _ in 0..2 {
                assert_eq!(try_lookup(&node.client(), name).expect(name), [address]);
            }
        }
    });
}
