//! Queries for our server that go to CoreDNS instead are counted by reason. `ring_full` is in `shares`.

use std::time::Duration;

use testbed::dns::{self, ResponseCode};
use testbed::namespace::isolated;
use testbed::pods::*;
use testbed::process::Signal;
use testbed::scripted::Scripted;
use testbed::wait::wait_until;

use crate::sidecar;

/// Our own names, and another upstream for the rest.
fn forwarding_to(upstream: &Scripted) -> String {
    format!(". {{\nimport common\nhosts hosts api.internal.*\nforward . {}\n}}", upstream.address)
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn each_reason_has_its_own_count_in_status_and_in_the_metrics() {
    isolated(|| {
        let upstream = Scripted::start(|it| match it.name().as_str() {
            "me.test." => {}
            "failing.example.com." => it.send(&it.reply(ResponseCode::ServFail)),
            _ => it.send(&it.address_reply([192, 0, 2, 90].into(), 0)),
        });
        let own = format!(
            "internal.demo.k8s.local {{\nimport common\nhosts hosts {{\nfallthrough\n}}\nforward . {V4}\n}}"
        );
        let node = Node::start(sidecar().blocks(&format!("{own}\n{}", forwarding_to(&upstream))));
        let (socket, denied) = (node.client(), client(&node.add_pod(3), V4));
        deny("veth3");
        let expect = |reason: &str, cause: &dyn Fn()| {
            let before = given_up(&node.server, reason);
            cause();
            assert_eq!(
                given_up(&node.server, reason),
                before + 1,
                "{}",
                status(&node.server)["given_up"]
            );
            let label = format!("reason=\"{reason}\"");
            assert_eq!(
                node.server.metric("sidecar_dns_pod_queries_given_up_total", &[&label]),
                (before + 1) as f64
            );
        };
        let coredns_gives =
            |name, address: &str| assert_eq!(dns::answers(&ask(&socket, &query(name))), [address]);

        expect("not_found", &|| coredns_gives("other.internal.demo.k8s.local", "192.0.2.84"));
        expect("failed", &|| coredns_gives("failing.example.com", "192.0.2.85"));
        expect("upstream_slow", &|| coredns_gives("me.test", POD));
        expect("not_allowed", &|| assert_eq!(try_lookup(&denied, "example.org"), None));
        expect("malformed", &|| {
            let mut packet = dns::encode(&query(API));
            // It promises an additional record, and has none.
            packet[11] = 1;
            node.client().send(&packet).unwrap();
        });
        expect("no_heartbeat", &|| {
            node.server.process.signal(Signal::STOP);
            assert_eq!(receive_within(&node.client(), Duration::from_millis(250)), None);
            coredns_gives("www.example.com", "192.0.2.85");
            node.server.process.signal(Signal::CONT);
        });
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_pod_with_too_many_slow_lookups_still_gets_our_own_names() {
    isolated(|| {
        let upstream = Scripted::silent();
        let node = Node::start(sidecar().blocks(&forwarding_to(&upstream)));
        let (socket, busy) = (node.client(), node.client());
        assert_eq!(dns::answers(&ask(&socket, &query("me.test"))), [POD]);
        let mut count = 0;
        wait_until("the pod's places to be taken", || {
            for _ in 0..150 {
                count += 1;
                send(&busy, &query(&format!("{count}.example.com")));
            }
            node.server.control(&["flush", "k8s.local"]);
            assert_eq!(dns::answers(&ask(&socket, &query(API))), ["192.0.2.5"]);
            count > 256 && given_up(&node.server, "too_many_waiting") > 0
        });
    });
}
