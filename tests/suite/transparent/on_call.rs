//! `status`, `explain`, `top`, `tail`, `flush`, `log` and the metrics cover pods' queries.

use serde_json::json;
use testbed::namespace::isolated;
use testbed::pods::*;
use testbed::wait::wait_until;

use crate::on_call::{lines, top_of, watch, watchers};
use crate::sidecar;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn each_query_is_counted_shown_and_logged_once_whoever_answers() {
    isolated(|| {
        let blocks = DEFAULT.replace(". {\n", ". {\nlog . \"logged {name} {remote} {rcode}\"\n");
        let node = Node::start(sidecar().blocks(&blocks));
        let (socket, tail) = (node.client(), watch(&node.server, "tail --json"));
        for name in [WEB, WEB, API, API, "fail.test"] {
            ask(&socket, &query(name));
            node.kernel_replies();
        }
        let shown = lines(&tail, 5)
            .into_iter()
            .map(|it| json!([it["name"], it["source"], it["rcode"], it["client"]]));
        assert_eq!(
            Vec::from_iter(shown),
            [
                json!([WEB, "cluster", "NOERROR", POD]),
                json!([WEB, "kernel", "NOERROR", POD]),
                json!([API, "hosts", "NOERROR", POD]),
                json!([API, "kernel", "NOERROR", POD]),
                json!(["fail.test", "cluster", "SERVFAIL", POD]),
            ]
        );
        drop(tail);
        wait_until("the watcher to end", || watchers(&node.server) == 0);
        let top = top_of(&node.server, || (0..10).for_each(|_| drop(ask(&socket, &query(WEB)))));
        assert_eq!(json!([top["names"][0]["name"], top["names"][0]["cached"]]), json!([WEB, 10]));
        (0..5).for_each(|_| [WEB, API].iter().for_each(|name| drop(ask(&socket, &query(name)))));

        for (metric, labels, expected) in [
            ("sidecar_dns_kernel_cache_replies_total", &[][..], 22),
            ("coredns_dns_requests_total", &["server=\"dns://198.51.100.10:53\""], 25),
            ("coredns_dns_responses_total", &["plugin=\"forward\""], 2),
            ("coredns_dns_responses_total", &["plugin=\"cache\""], 16),
            ("coredns_dns_responses_total", &["plugin=\"hosts\""], 7),
            ("coredns_cache_hits_total", &[], 16),
            ("coredns_cache_misses_total", &[], 2),
            ("sidecar_dns_kernel_cache_pods", &[], 2),
            ("sidecar_dns_intercepting", &[], 1),
        ] {
            assert_eq!(
                node.server.metric(metric, labels),
                f64::from(expected),
                "{metric} {labels:?}"
            );
        }
        let logged =
            || node.server.process.log().matches(&format!("logged {WEB}. {POD} NOERROR")).count();
        wait_until("a line for each query", || logged() == 17);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn explain_says_where_a_pod_s_query_goes_and_flush_ends_its_entries() {
    isolated(|| {
        let node = Node::start(sidecar());
        let explain = |name| node.server.text(&["explain", name]);
        for socket in [node.client(), client(&node.add_pod(3), V4)] {
            [WEB, "me.test"].iter().for_each(|name| drop(ask(&socket, &query(name))));
        }
        let web = explain(WEB);
        assert!(
            web.contains("goes on to the cluster's DNS") && web.contains("holds it for 2 pods"),
            "{web}"
        );
        assert!(explain(API).contains("answers pods from its own data"), "{}", explain(API));

        assert_eq!(node.server.json(&["flush", "cluster.local"])["flushed"], 2);
        [WEB, "me.test"].iter().for_each(|name| drop(ask(&node.client(), &query(name))));
        assert_eq!([WEB, "me.test"].map(|name| node.dns.askers(name).len()), [3, 2]);
    });
}
