//! `--observe-only`: pods get nothing from us, and the forecast is what the cache then saves.

use std::time::Duration;

use serde_json::json;
use testbed::dns::{self, ResponseCode};
use testbed::namespace::isolated;
use testbed::pods::*;

use crate::sidecar;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn every_query_reaches_coredns_and_the_forecast_is_what_the_cache_saves() {
    isolated(|| {
        let node = BareNode::start();
        let names = [
            WEB,
            UNCACHED,
            "absent.cluster.local",
            "fail.test",
            API,
            "other.internal.demo.k8s.local",
        ];
        let run = |flags: &[&str]| {
            let server = sidecar().flags(flags).start();
            wait_for_interface(&server, "veth0");
            let (socket, before) = (client(&node.pod, V4), node.dns.queries_from(POD, "udp"));
            let mut api_answers = Vec::new();
            for _ in 0..5 {
                names.iter().for_each(|name| drop(ask(&socket, &query(name))));
                api_answers = dns::answers(&ask(&socket, &query(API)));
                // So that the server has read the replies.
                status(&server);
            }
            let text = server.text(&["status"]);
            let forecast = server.metric("sidecar_dns_namespace_avoidable_queries_total", &[]);
            (
                node.dns.queries_from(POD, "udp") - before,
                forecast as usize,
                api_answers,
                status(&server),
                text,
            )
        };
        let (at_coredns, forecast, api_answers, observing, text) = run(&["--observe-only"]);
        assert_eq!((at_coredns, api_answers.len()), (35, 0));
        assert_eq!(
            json!([observing["replies"], observing["last_minute"]["kernel"]]),
            json!([0, 0])
        );
        assert!(text.contains("observing only") && text.contains("WOULD SAVE"), "{text}");

        let (with_cache, no_forecast, api_answers, ..) = run(&["--retries=false"]);
        assert_eq!((no_forecast, api_answers), (0, vec!["192.0.2.5".to_owned()]));
        assert_eq!((forecast, at_coredns - with_cache), (22, 22));
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn an_entry_ends_as_it_would_and_nothing_is_retried_or_given_in_an_outage() {
    isolated(|| {
        let node = Node::scripted(sidecar().flags(["--observe-only"]));
        let (socket, forecast) =
            (node.client(), || status(&node.server)["last_minute"]["avoidable"].clone());
        // Its TTL is 2. If the replies to these repeats were kept, every one would count as saved.
        let (mut asked, mut misses) = (0_u64, 0);
        repeat_for(Duration::from_secs(3), || {
            ask(&socket, &query(EXPIRING));
            asked += 1;
            misses = asked - forecast().as_u64().unwrap();
        });
        assert!(misses >= 2 && misses < asked, "{misses} of {asked}");

        node.dns.set_script(|it| it.send(&it.reply(ResponseCode::ServFail)));
        repeat_for(OUTAGE_DELAY, || {
            assert_eq!(
                ask(&socket, &query(EXPIRING)).metadata.response_code,
                ResponseCode::ServFail
            );
        });
        node.dns.set_script(|_| {});
        node.dns.forget();
        assert_eq!(try_lookup(&socket, EXPIRING), None);
        let from_pod = node
            .dns
            .received()
            .into_iter()
            .filter(|it| it.peer.ip().to_canonical().to_string() == POD);
        assert_eq!(from_pod.count(), 1);
    });
}
