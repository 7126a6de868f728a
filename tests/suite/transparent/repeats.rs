//! Repeats that are large, truncated, or not quite the same as the first query.

use std::net::UdpSocket;

use testbed::dns::rdata::opt::EdnsOption;
use testbed::dns::{self, Message};
use testbed::namespace::isolated;
use testbed::node::network::dns_address;
use testbed::pods::*;

use crate::sidecar;

const COOKIE: u16 = 10;

/// The first query makes the entry. The kernel must give the others what the twin gets from CoreDNS.
#[track_caller]
fn assert_kept(node: &Node, [ours, twins]: &[UdpSocket; 2], queries: &[Message]) {
    node.ask_kernel(ours, &queries[0]);
    for query in queries {
        let before = node.kernel_replies();
        let [replayed, expected] = [ours, twins].map(|socket| {
            let reply = ask(socket, query);
            // Names are equal in any letter case, so the spelling is compared as text.
            (
                reply.queries[0].to_string(),
                dns::answers(&reply).concat().to_lowercase(),
                reply.metadata,
                reply.edns,
            )
        });
        assert_eq!(replayed, expected);
        assert_eq!(node.kernel_replies(), before + 1, "{} passed", query.queries[0]);
    }
}

/// Runs `check` on each family, with a socket of the pod's and one of its twin's.
fn on_both_families(check: impl Fn(&Node, &[UdpSocket; 2])) {
    let node = Node::start(sidecar());
    for server in [V4, V6] {
        check(&node, &[&node.pod, &node.twin].map(|pod| client(pod, server)));
    }
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_reply_is_kept_up_to_what_one_packet_holds() {
    isolated(|| {
        on_both_families(|node, sockets| {
            for (name, records) in [(ALIAS, 9), (SEVENTY, 70)] {
                let query = dns::with_edns(query(name), 1232, false);
                let reply = exchange(&sockets[1], &dns::encode(&query));
                assert!(reply.len() > 512 && dns::decode(&reply).answers.len() == records);
                assert_kept(node, sockets, &[query]);
            }
        });
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_truncated_reply_is_kept_and_the_tcp_query_passes() {
    isolated(|| {
        on_both_families(|node, sockets| {
            assert!(ask(&sockets[1], &query(SEVENTY)).metadata.truncation);
            assert_kept(node, sockets, &[query(SEVENTY)]);
            // A client with room for the whole answer must not get that entry.
            assert_eq!(
                ask(&sockets[0], &dns::with_edns(query(SEVENTY), 1232, false)).answers.len(),
                70
            );
            assert_eq!(
                node.pod.run(|| dns::tcp(dns_address(V4), &query(SEVENTY))).answers.len(),
                70
            );
        });
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_repeat_in_another_letter_case_gets_its_own_spelling() {
    isolated(|| {
        on_both_families(|node, sockets| {
            for spellings in [
                ["wEb.CLUSTER.local", WEB, "WEB.cluster.LOCAL"],
                ["none.cluster.local", "NONE.cluster.local", "nOnE.cLuStEr.lOcAl"],
            ] {
                assert_kept(node, sockets, &spellings.map(query));
            }
        });
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_repeat_with_another_cookie_gets_its_own_back() {
    isolated(|| {
        on_both_families(|node, sockets| {
            // A client's cookie alone, and with the shortest, the usual and the longest of a server's.
            for size in [8, 16, 24, 40] {
                let with_cookie = |byte| {
                    let mut query = dns::with_edns(query(WEB), 1232, false);
                    query
                        .edns
                        .as_mut()
                        .unwrap()
                        .options_mut()
                        .insert(EdnsOption::Unknown(COOKIE, vec![byte; size]));
                    query
                };
                assert_kept(node, sockets, &[1, 2, 3].map(with_cookie));
            }
        });
    });
}
