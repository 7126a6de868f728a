//! While CoreDNS is wholly down, and what that must not be taken for.

use std::time::Duration;

use testbed::dns::{self, ResponseCode};
use testbed::namespace::isolated;
use testbed::node::network::dns_address;
use testbed::pods::*;
use testbed::process::Signal;
use testbed::scripted::Scripted;
use testbed::wait::wait_for;

use crate::sidecar;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_pod_keeps_its_own_answers_unless_it_was_denied_before() {
    isolated(|| {
        let node = Node::start(sidecar());
        let [socket, denied, stranger] =
            [node.client(), client(&node.add_pod(3), V4), client(&node.add_pod(4), V4)];
        [&socket, &denied].iter().for_each(|it| drop(node.ask_kernel(it, &query(SHORT))));
        ask(&stranger, &query(UNCACHED));
        deny("veth3");
        wait_for_expiry(&node.server);
        // Only the denied pod asks, so all that is seen is silence.
        (0..3).for_each(|_| assert_eq!(try_lookup(&denied, SHORT), None));
        assert_eq!(status(&node.server)["outage"], false);

        node.dns.process.signal(Signal::STOP);
        let first = ask(&socket, &query(SHORT));
        assert_eq!((dns::answers(&first), first.answers[0].ttl), (vec!["192.0.2.82".into()], 0));
        assert_eq!(node.ask_kernel(&socket, &query(SHORT)).answers, first.answers);
        assert_eq!([&denied, &stranger].map(|it| try_lookup(it, SHORT)), [None, None]);
        assert_eq!(node.server.metric("sidecar_dns_cluster_dns_down", &[]), 1.0);

        node.dns.process.signal(Signal::CONT);
        node.server.process.wait_for_log("the cluster's DNS no longer counts as down");
        assert_eq!(ask(&node.client(), &query(SHORT)).answers[0].ttl, 3);
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_dns_server_that_takes_a_second_for_every_reply_is_not_down() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let names = [EXPIRING, ABSENT, "expiring.test", "absent.test"];
        let_expire(&node.server, &[&node.client()], &names);
        node.dns.set_script(|it| it.send_after(Duration::from_secs(1), changed_reply(it)));
        for name in names {
            assert_eq!(ask_both(&node.pod, &node.twin, V4, name), [[NEW]; 2], "{name}");
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn pods_that_lose_dns_to_a_policy_start_no_outage_even_if_the_node_cannot_ask() {
    isolated(|| {
        let node = BareNode::scripted();
        deny_the_node();
        let node = node.serve(sidecar());
        introduce(&node.pod);
        let allowed = node.client();
        let denied = [3, 4, 5, 6, 7].map(|host| client(&node.add_introduced_pod(host), V4));
        let_expire(
            &node.server,
            &Vec::from_iter([&allowed].into_iter().chain(&denied)),
            &[EXPIRING],
        );
        (3..=7).for_each(|host| deny(&format!("veth{host}")));
        node.dns.set_script(|it| it.send(&changed_reply(it)));

        repeat_for(OUTAGE_DELAY, || assert_eq!(try_lookup(&denied[0], EXPIRING), None));
        assert_eq!(try_lookup(&denied[1], EXPIRING), None);
        assert_eq!(ask_both(&node.pod, &node.twin, V4, EXPIRING), [[NEW]; 2]);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn errors_that_a_proxy_makes_for_one_pod_hide_no_outage_from_the_others() {
    isolated(|| {
        let node = Node::start(sidecar());
        let proxied = client(&node.add_pod(3), V4);
        // As Cilium's does, for a name that no rule allows, and when CoreDNS does not answer it.
        let _proxy = Scripted::start_at(dns_address("203.0.113.1"), |it| {
            let is_allowed = it.name() == "allowed.test.";
            it.send(&it.reply(if is_allowed {
                ResponseCode::ServFail
            } else {
                ResponseCode::Refused
            }));
        });
        nft("insert rule inet proxy prerouting iifname veth3 udp dport 53 dnat ip to 203.0.113.1");
        let_expire(&node.server, &[&node.client()], &[SHORT]);

        node.dns.process.signal(Signal::STOP);
        let socket = node.client();
        let expired = wait_for("an expired answer", 3 * OUTAGE_DELAY, || {
            send(&socket, &query(SHORT));
            (0..10).find_map(|_| {
                let codes = ["allowed.test", "other.test"]
                    .map(|it| ask(&proxied, &query(it)).metadata.response_code);
                assert_eq!(codes, [ResponseCode::ServFail, ResponseCode::Refused]);
                receive_within(&socket, Duration::from_millis(50))
            })
        });
        assert_eq!(
            (dns::answers(&expired), expired.answers[0].ttl),
            (vec!["192.0.2.82".into()], 0)
        );
    });
}
