//! What is replayed and what is not, and how it is counted.

use std::collections::{BTreeMap, BTreeSet};

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::namespace::isolated;
use testbed::node::network::dns_address;
use testbed::pods::*;
use testbed::process::Signal;
use testbed::wait::{PATIENCE, wait_until};

use super::start;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn answers_and_denials_come_without_the_server_on_both_families() {
    isolated(|| {
        let node = start(PLAIN);
        let mut held = Vec::new();
        for server in LOCAL_IPS {
            for (name, code, addresses) in [
                (API, ResponseCode::NoError, &["192.0.2.5"][..]),
                ("none.k8s.local", ResponseCode::NXDomain, &[]),
                ("none.example.org", ResponseCode::NXDomain, &[]),
                ("LoNg.example.org", ResponseCode::NoError, &["192.0.2.101"]),
            ] {
                for query in [query(name), dns::with_edns(query(name), 1232, false)] {
                    let socket = client(&node.pod, server);
                    let reply = node.ask_kernel(&socket, &query);
                    assert_eq!(reply.metadata.response_code, code, "{name}");
                    assert_eq!(dns::answers(&reply), addresses, "{name}");
                    assert_eq!(reply.edns.is_some(), query.edns.is_some(), "{name}");
                    held.extend((name == API).then_some((socket, query)));
                }
            }
        }
        let explain = |name| node.server.text(&["explain", name]);
        assert!(explain(API).contains("the kernel cache holds it for 1 pod"));
        assert!(explain("pool.k8s.local").contains("holds it for no pod"));
        let status = node.server.text(&["status"]);
        assert!(status.contains("KERNEL CACHE"), "{status}");

        node.server.process.signal(Signal::STOP);
        for (socket, mut query) in held {
            query.metadata.id = 0xbeef;
            assert_eq!(ask(&socket, &query).metadata.id, 0xbeef);
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn nothing_is_replayed_that_the_server_would_give_otherwise() {
    isolated(|| {
        let node = start(PLAIN);
        let socket = client(&node.pod, LOCAL_IP);
        let sentinel = "\n}\nsentinel.test {\nbind $IP\nhosts {\n192.0.2.9 sentinel.test\n}";
        for (round, (directives, name)) in [
            ("whoami", API),
            ("loadbalance {\nprefer 192.0.2.2/32\n}\nhosts hosts", "pool.k8s.local"),
            ("forward . 198.51.100.10", "long.example.org"),
            ("cache {\nkeepttl\n}\nforward . 198.51.100.10", "long.example.org"),
            ("rewrite ttl regex .* 60-\ncache\nforward . 198.51.100.10", "four.example.org"),
        ]
        .into_iter()
        .enumerate()
        {
            write_directives(&node.server.site, &format!("{directives}{sentinel}"));
            node.server.process.signal(Signal::HUP);
            wait_until("a reload", || {
                node.server.process.log().matches("reloaded the").count() > round
            });
            for query in [query(name), dns::with_edns(query(name), 1232, false)] {
                (0..3).for_each(|_| drop(ask(&socket, &query)));
            }
            node.ask_kernel(&socket, &query("sentinel.test"));
            assert_eq!(status(&node.server)["entries"], 1, "{directives}");
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn loadbalance_still_spreads() {
    isolated(|| {
        let node = start(&format!("loadbalance\n{PLAIN}"));
        let socket = client(&node.pod, LOCAL_IP);
        for (name, record_type, count) in [
            ("pool.k8s.local", RecordType::A, 3),
            ("pool.k8s.local", RecordType::AAAA, 3),
            ("alias.example.org", RecordType::A, 2),
        ] {
            let query = dns::query(name, record_type);
            let expected = dns::answers(&node.ask_kernel(&socket, &query));
            wait_until("a hundred replies from the kernel", || {
                let before = node.kernel_replies();
                let replies = Vec::from_iter((0..100).map(|_| ask(&socket, &query)));
                assert!(replies.iter().all(|reply| dns::answers(reply) == expected));
                let last =
                    replies.iter().map(|reply| reply.answers.last().unwrap().data.to_string());
                assert_eq!(BTreeSet::from_iter(last).len(), count, "{name} {record_type}");
                node.kernel_replies() == before + 100
            });
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn the_kernel_s_replies_count_as_the_server_s_do() {
    isolated(|| {
        let node = start(PLAIN);
        let growth = |work: &dyn Fn()| {
            let before = counters(&node);
            work();
            let grown = counters(&node)
                .into_iter()
                .map(|(series, value)| (value - before.get(&series).unwrap_or(&0.0), series));
            Vec::from_iter(grown.filter(|(growth, _)| *growth != 0.0))
        };
        for server in LOCAL_IPS {
            let own = dns::udp_socket(dns_address(server), PATIENCE).unwrap();
            let pod = client(&node.pod, server);
            for query in [
                query(API),
                dns::query("none.k8s.local", RecordType::AAAA),
                dns::with_edns(query("long.example.org"), 1232, true),
            ] {
                node.ask_kernel(&pod, &query);
                let before = node.kernel_replies();
                let [served, replayed] = [&own, &pod]
                    .map(|socket| growth(&|| (0..7).for_each(|_| drop(ask(socket, &query)))));
                assert_eq!(node.kernel_replies(), before + 7);
                assert!(served.len() > 10, "{served:?}");
                assert_eq!(served, replayed);
            }
        }
    });
}

/// The `coredns_*` samples, without those that depend on time.
fn counters(node: &Node) -> BTreeMap<String, f64> {
    let page = testbed::http::get(node.server.site.http, "/metrics").body;
    let is_wanted = |line: &&str| {
        line.starts_with("coredns_")
            && (!line.contains("_seconds") || line.contains("_seconds_count"))
    };
    let samples = page.lines().filter(is_wanted).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
}
