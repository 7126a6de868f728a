//! While CoreDNS is wholly down, and what that must not be taken for.

use testbed::dns;
use testbed::namespace::isolated;
use testbed::process::Signal;
use testbed::wait::wait_until;

use super::fixture::*;

const SHORT: &str = "short.cluster.local";

fn wait_for_expiry(node: &Node) {
    wait_until("the entries to expire", || status(&node.server)["entries"] == 0);
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_pod_keeps_its_own_answers_unless_it_was_denied_before() {
    isolated(|| {
        let node = Node::start(DEFAULT);
        let [socket, denied, stranger] = [
            node.client(),
            client(&node.add_pod("veth1", 3), V4),
            client(&node.add_pod("veth2", 4), V4),
        ];
        [&socket, &denied].iter().for_each(|it| drop(node.ask_kernel(it, &query(SHORT))));
        ask(&stranger, &query(UNCACHED));
        deny("veth1");
        wait_for_expiry(&node);
        // Only the denied pod asks, so all that is seen is silence.
        (0..3).for_each(|_| assert_eq!(try_lookup(&denied, SHORT), None));
        assert_eq!(status(&node.server)["outage"], false);

        node.cluster.coredns.signal(Signal::STOP);
        let first = ask(&socket, &query(SHORT));
        assert_eq!((dns::answers(&first), first.answers[0].ttl), (vec!["192.0.2.82".into()], 0));
        assert_eq!(node.ask_kernel(&socket, &query(SHORT)).answers, first.answers);
        assert_eq!([&denied, &stranger].map(|it| try_lookup(it, SHORT)), [None, None]);
        assert_eq!(node.server.metric("sidecar_dns_cluster_dns_down", &[]), 1.0);

        node.cluster.coredns.signal(Signal::CONT);
        node.server.process.wait_for_log("the cluster's DNS answers again");
        assert_eq!(ask(&node.client(), &query(SHORT)).answers[0].ttl, 3);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_lost_packet_is_sent_again_as_the_pod() {
    isolated(|| {
        let node = Node::start(DEFAULT);
        ask(&node.client(), &query(UNCACHED));
        for server in [V4, V6] {
            let socket = client(&node.cluster.pod, server);
            nft(&format!(
                "add rule inet policies pods udp sport {} drop",
                socket.local_addr().unwrap().port()
            ));
            assert_eq!(dns::answers(&ask(&socket, &query(WEB))), ["192.0.2.80"]);
            node.ask_kernel(&socket, &query(WEB));
        }
        let askers = node.cluster.askers(WEB);
        assert!(askers.iter().all(|it| [POD, "2001:db8:1::2"].contains(&&**it)), "{askers:?}");
        assert!(node.server.metric("sidecar_dns_pod_queries_saved_total", &[]) >= 2.0);
    });
}
