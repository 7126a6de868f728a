//! What a pod gets from us, and what goes on to CoreDNS.

use std::collections::BTreeSet;
use std::time::Instant;

use testbed::coredns::CoreDns;
use testbed::dns::{self, RecordType, ResponseCode};
use testbed::namespace::isolated;
use testbed::node::network::{dns_address, ip};
use testbed::pods::*;
use testbed::process::{command, run};
use testbed::wait::wait_until;

use crate::sidecar;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter ss"]
fn a_repeat_is_answered_in_the_pod_on_both_families_and_the_node_gets_nothing() {
    isolated(|| {
        let node = BareNode::start();
        let node_state = || {
            let listings = ["rule", "-6 rule", "route show table all", "-brief address"].map(ip);
            // Link-local addresses are still settling.
            let settled = |line: &&str| !line.contains("fe80::");
            String::from_iter(listings.concat().lines().filter(settled))
                + &run(command("nft").args(["list", "ruleset"]))
                + &run(command("ss").arg("-Hlun"))
        };
        let before = node_state();
        let node = node.serve(sidecar());
        for (server, pod) in [(V4, POD), (V6, "2001:db8:1::2")] {
            let socket = client(&node.pod, server);
            for (name, record_type, code, answers) in [
                ("WeB.cluster.local", RecordType::A, ResponseCode::NoError, &["192.0.2.80"][..]),
                ("ns.cluster.local", RecordType::AAAA, ResponseCode::NoError, &[]),
                ("none.cluster.local", RecordType::A, ResponseCode::NXDomain, &[]),
                (
                    "other.internal.demo.k8s.local",
                    RecordType::A,
                    ResponseCode::NoError,
                    &["192.0.2.84"],
                ),
            ] {
                for query in [
                    dns::query(name, record_type),
                    dns::with_edns(dns::query(name, record_type), 1232, true),
                ] {
                    let (first, name) = (ask(&socket, &query), name.to_lowercase());
                    let again = node.ask_kernel(&socket, &query);
                    assert_eq!(
                        (again.metadata.response_code, dns::answers(&again)),
                        (code, answers.iter().map(ToString::to_string).collect())
                    );
                    assert_eq!(
                        (&again.metadata, &again.queries, &again.edns),
                        (&first.metadata, &first.queries, &first.edns)
                    );
                    let asked = node.dns.askers(&name);
                    assert_eq!(asked.last().unwrap(), pod, "CoreDNS's client");
                    (0..20).for_each(|_| drop(ask(&socket, &query)));
                    assert_eq!(node.dns.askers(&name), asked);
                }
            }
            assert_eq!(dns::answers(&node.ask_kernel(&socket, &query(API))), ["192.0.2.5"]);
        }
        assert_eq!(node.dns.askers(API), [""; 0]);
        assert_eq!(node_state(), before);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_ttl_counts_down_and_ends_before_zero_and_cache_can_only_shorten_it() {
    isolated(|| {
        let node = Node::start(sidecar().blocks(&format!(
            "web.cluster.local {{\nbind {V4}\ncache 4\nforward . {V4}\n}}
            . {{\nbind {V4}\ncache {{\nsuccess 9984 3600 60\nserve_stale\n}}\nforward . {V4}\n}}"
        )));
        for (name, life) in [("short.cluster.local", 3), (WEB, 4)] {
            let (socket, mut ttls) = (node.client(), Vec::new());
            let before = Instant::now();
            ask(&socket, &query(name));
            let after = Instant::now();
            node.kernel_replies();
            let kept = node.dns.askers(name).len();
            wait_until("the name to be asked again", || {
                let (age, replies) = (after.elapsed().as_secs_f64(), node.kernel_replies());
                let ttl = ask(&socket, &query(name)).answers[0].ttl;
                let is_replayed = node.kernel_replies() > replies;
                assert!(
                    !is_replayed || ttl > 0 && f64::from(ttl) + age <= life.into(),
                    "a TTL of {ttl} after {age} s"
                );
                ttls.extend(is_replayed.then_some(ttl));
                !is_replayed
            });
            assert!(before.elapsed().as_secs() >= life as u64 - 1, "{name} ended early");
            assert_eq!(node.dns.askers(name).len(), kept + 1);
            ttls.dedup();
            assert!(ttls.len() > 1 && ttls.is_sorted_by(|a, b| a > b), "{ttls:?}");
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn addresses_rotate_and_errors_are_not_kept() {
    isolated(|| {
        let node = Node::start(sidecar());
        let (socket, pool) = (node.client(), query("pool.cluster.local"));
        node.ask_kernel(&socket, &pool);
        let replies = Vec::from_iter((0..100).map(|_| ask(&socket, &pool)));
        assert!(
            replies.iter().all(|it| dns::answers(it) == ["192.0.2.1", "192.0.2.2", "192.0.2.3"])
        );
        assert_eq!(
            BTreeSet::from_iter(replies.iter().map(|it| it.answers[0].data.to_string())).len(),
            3
        );

        for name in ["fail.test", "refuse.test", UNCACHED] {
            let before = node.dns.askers(name).len();
            for _ in 0..3 {
                ask(&socket, &query(name));
                // It reads all that has happened, so an entry would be there by now.
                node.kernel_replies();
            }
            assert_eq!(node.dns.askers(name).len(), before + 3, "{name}");
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn our_own_answers_are_never_truncated_and_tcp_always_reaches_coredns() {
    isolated(|| {
        let node = Node::start(sidecar());
        let large = query("large.internal.demo.k8s.local");
        let reply = ask(&node.client(), &large);
        assert_eq!((reply.metadata.truncation, reply.answers.len()), (false, 29));
        let subsets = (0..30).flat_map(|_| dns::answers(&ask(&node.client(), &large)));
        assert_eq!(BTreeSet::from_iter(subsets).len(), 40, "each address has its turn");
        assert_eq!(ask(&node.client(), &dns::with_edns(large, 4096, false)).answers.len(), 40);

        node.ask_kernel(&node.client(), &query(WEB));
        let before = node.dns.askers(WEB).len();
        node.pod.run(|| [WEB, API].map(|name| dns::tcp(dns_address(V4), &query(name))));
        assert_eq!(
            (node.dns.askers(WEB).len(), node.dns.askers(API)),
            (before + 1, vec![POD.into()])
        );
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_change_of_our_sources_ends_only_the_entries_that_it_may_bear_on() {
    isolated(|| {
        let node = Node::start(sidecar());
        let (socket, other) = (node.client(), query("other.internal.demo.k8s.local"));
        [&query(API), &other, &query(WEB)].iter().for_each(|it| drop(node.ask_kernel(&socket, it)));
        let asked = node.dns.askers(WEB);
        node.server
            .site
            .files
            .replace("hosts", format!("192.0.2.6 {API} other.internal.demo.k8s.local\n"));
        wait_until("the new address", || dns::answers(&ask(&socket, &query(API))) == ["192.0.2.6"]);
        assert_eq!(dns::answers(&ask(&socket, &other)), ["192.0.2.6"]);
        ask(&socket, &query(WEB));
        assert_eq!(node.dns.askers(WEB), asked);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn the_corefile_decides_which_names_are_ours() {
    isolated(|| {
        let node = Node::start(sidecar().blocks(&format!(
            "cluster.local {{\nimport common\nforward . {V4}\n}}
            floor.test {{\nimport common\nrewrite continue ttl regex .* 60-\nrewrite name floor.test short.cluster.local\nforward . {V4}\n}}
            blocked.cluster.local {{\nimport common\nacl {{\nblock\n}}\nforward . {V4}\n}}
            . {{\nimport common\nhosts hosts api.internal.*\nforward . {V4}\n}}"
        )));
        let socket = node.client();
        assert_eq!(
            dns::answers(&ask(&socket, &query("API.Internal.demo.k8s.local"))),
            ["192.0.2.5"]
        );
        assert_eq!(
            ask(&socket, &query("a.blocked.cluster.local")).metadata.response_code,
            ResponseCode::Refused
        );
        assert_eq!(node.dns.askers("a.blocked.cluster.local"), [""; 0]);
        assert_eq!(dns::answers(&ask(&socket, &query("me.test"))), [POD]);
        // Within the three seconds of the name's own TTL, and after them.
        wait_until("the name to be fetched again", || {
            assert_eq!(ask(&socket, &query("floor.test")).answers[0].ttl, 60);
            node.dns.askers("short.cluster.local").len() > 1
        });
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_forwarded_answer_that_does_not_fit_has_tc() {
    isolated(|| {
        let hosts = String::from_iter((1..=100).map(|host| format!("192.0.2.{host} many.test\n")));
        let outside = CoreDns::start(&format!(".:$PORT {{\nbind $IP\nhosts {{\n{hosts}}}\n}}"));
        let blocks = format!(". {{\nimport common\nforward . {}\n}}", outside.site.dns);
        let node = Node::start(sidecar().blocks(&blocks));
        for query in [query("many.test"), dns::with_edns(query("many.test"), 4096, false)] {
            let reply = ask(&node.client(), &query);
            assert_eq!(reply.metadata.response_code, ResponseCode::NoError);
            assert!(reply.metadata.truncation, "{} addresses", reply.answers.len());
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_reply_has_neither_the_mark_nor_the_priority_of_its_query() {
    isolated(|| {
        let node = Node::start(sidecar());
        run(node.pod.command("nft").arg(
            "table inet mesh {
                chain out { type filter hook output priority 0; meta mark set 1337 meta priority set 65538; }
                chain in { type filter hook prerouting priority -300; meta mark != 0 drop; meta priority 65538 drop; }
            }",
        ));
        for server in [V4, V6] {
            for name in [WEB, API] {
                node.ask_kernel(&client(&node.pod, server), &query(name));
            }
        }
    });
}
