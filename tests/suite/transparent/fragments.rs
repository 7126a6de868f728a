//! Replies that are too large for one packet.

use std::time::Duration;

use testbed::dns::{self, Message};
use testbed::namespace::isolated;
use testbed::pods::*;

use crate::sidecar;

/// Enough for several retries of an outside name.
const RETRYING: Duration = Duration::from_secs(2);

fn large(name: &str) -> Message {
    dns::with_edns(query(name), 4096, false)
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_reply_in_fragments_is_not_taken_for_a_lost_one() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let cases = [(V4, "large-4.test."), (V6, "large-6.test.")].map(|(server, name)| {
            let socket = client(&node.pod, server);
            (0..10).for_each(|_| assert_eq!(ask(&socket, &large(name)).answers.len(), 120));
            (socket, name)
        });
        assert_eq!(receive_within(&cases[1].0, RETRYING), None);
        for (socket, name) in cases {
            assert_eq!(unread_replies(&socket), [""; 0]);
            // On a busy machine, one of them may really be late.
            let count = node.dns.received_for(name).len();
            assert!(count <= 11, "10 lookups of {name} became {count} queries");
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_lost_query_whose_reply_needs_fragments_is_saved_or_left_alone() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        for (server, name) in [(V4, "large-4.test."), (V6, "large-6.test.")] {
            let socket = unlucky_client(&node.pod, server);
            send(&socket, &large(name));
            match receive_within(&socket, RETRYING) {
                Some(reply) => assert!(reply.metadata.truncation || reply.answers.len() == 120),
                // Only the first retry can show how large the reply is.
                None => assert_eq!(node.dns.received_for(name).len(), 1, "retries of {name}"),
            }
        }
        assert_eq!(node.errors_at_dns(), 0);
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_slow_query_gets_one_reply_even_in_fragments() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        node.dns.set_script(|it| {
            if !it.name().starts_with("large") {
                answer(it);
            }
        });
        for (server, name) in [(V4, "large-4.test."), (V6, "large-6.test.")] {
            let socket = client(&node.pod, server);
            let [original, retry] = node.wait_for_retry(&socket, &large(name));
            for exchange in [retry, original] {
                answer(&exchange);
                status(&node.server);
            }
            assert_eq!(unread_replies(&socket), [name]);
        }
        assert_eq!(node.errors_at_dns(), 0);
    });
}
