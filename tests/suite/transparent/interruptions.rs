//! Retries and expired answers keep their rules while our server is killed, paused or doubled.

use std::time::Duration;

use testbed::dns;
use testbed::namespace::isolated;
use testbed::pods::*;
use testbed::process::{Process, Signal};
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;

use crate::sidecar;

/// The most that one server sends for a query.
const MAX_RETRIES: usize = 6;

/// `interrupt` comes while one query has a retry in flight, and three have been saved by theirs.
fn each_query_gets_one_reply_after(interrupt: impl FnOnce(&mut Process)) {
    let mut node = Node::scripted(sidecar());
    let mut cases = Vec::new();
    for (server, family) in [(V4, 4), (V6, 6)] {
        let [open, closed, reused] = ["open", "closed", "reused"].map(|case| {
            let (socket, query) =
                (client(&node.pod, server), query(&format!("held-{case}-{family}.test")));
            let [original, retry] = node.wait_for_retry(&socket, &query);
            answer(&retry);
            receive(&socket);
            (socket, query, original)
        });
        cases.push((open, closed, reused));
    }
    let waiting = [(V4, "held-4.test"), (V6, "held-6.test")].map(|(server, name)| {
        let socket = client(&node.pod, server);
        let [_, retry] = node.wait_for_retry(&socket, &query(name));
        (socket, name, retry)
    });
    interrupt(&mut node.server.process);

    node.dns.set_script(answer);
    for (socket, name, retry) in &waiting {
        answer(retry);
        node.answer_all(name);
        assert_eq!(unread_replies(socket), [format!("{name}.")]);
    }
    for (open, closed, reused) in cases {
        answer(&open.2);
        assert_eq!(unread_replies(&open.0), [""; 0], "a second reply");
        drop(closed.0);
        answer(&closed.2);
        // The first query was really lost, so the next reply is to this one.
        assert_eq!(dns::answers(&ask(&reused.0, &reused.1)), [OLD]);
    }
    introduce(&node.pod);
    assert_eq!(node.errors_at_dns(), 0);

    // A paused server now finds the retries' replies, and must not pass them on.
    if node.server.process.exit_status().is_none() {
        node.server.process.signal(Signal::CONT);
        status(&node.server);
        waiting.iter().for_each(|(socket, ..)| assert_eq!(unread_replies(socket), [""; 0]));
    }
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn each_query_gets_one_reply_after_a_kill() {
    isolated(|| each_query_gets_one_reply_after(kill_both_processes));
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn each_query_gets_one_reply_across_a_pause() {
    isolated(|| each_query_gets_one_reply_after(|server| server.signal(Signal::STOP)));
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn each_query_gets_one_reply_after_a_clean_stop() {
    isolated(|| each_query_gets_one_reply_after(Process::terminate));
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_client_that_repeats_a_saved_query_exactly_is_answered_each_time() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        for server in [V4, V6] {
            let (socket, query) = (unlucky_client(&node.pod, server), query(UNCACHED));
            for is_lost in [true, true, false, false] {
                if !is_lost {
                    nft("flush chain inet policies pods");
                }
                assert_eq!(dns::answers(&ask(&socket, &query)), [OLD]);
            }
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_server_that_gets_no_cpu_takes_that_for_no_outage() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let_expire(&node.server, &[&node.client()], &[EXPIRING]);
        // Each reply comes after the heartbeat has ended, so the server sees the query and not its reply.
        node.dns.set_script(|it| it.send_after(Duration::from_millis(300), changed_reply(it)));
        for pause in [OUTAGE_DELAY, Duration::from_secs(1), Duration::from_secs(1)] {
            let socket = node.client();
            send(&socket, &query(EXPIRING));
            node.server.process.signal(Signal::STOP);
            assert_eq!(dns::answers(&receive(&socket)), [NEW]);
            assert_eq!(receive_within(&socket, pause), None);
            node.server.process.signal(Signal::CONT);
            assert_eq!(status(&node.server)["outage"], false);
            assert_eq!(ask_both(&node.pod, &node.twin, V4, EXPIRING), [[NEW]; 2]);
            assert_eq!(unread_replies(&socket), [""; 0]);
        }
    });
}

fn start_second_server(node: &Node<Scripted>) -> Sidecar {
    let server = sidecar().start();
    wait_for_interface(&server, "veth0");
    introduce(&node.pod);
    server
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn two_servers_give_one_reply_and_the_retries_of_one() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let second = start_second_server(&node);
        let socket = node.client();
        let [original, _] = node.wait_for_retry(&socket, &query("held.cluster.local"));
        assert_eq!(receive_within(&socket, Duration::from_millis(1500)), None);
        let received = node.dns.received_for("held.cluster.local.");
        assert!(received.len() <= 1 + MAX_RETRIES, "{} queries", received.len());

        received.iter().filter(|it| it.peer != original.peer).for_each(answer);
        socket.peek(&mut [0]).expect("a retry's answer");
        answer(&original);
        [&node.server, &second].into_iter().for_each(|it| drop(status(it)));
        assert_eq!(unread_replies(&socket), ["held.cluster.local."]);
        assert_eq!(node.errors_at_dns(), 0);
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_query_that_the_other_server_answers_is_not_taken_for_a_lost_one() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let second = start_second_server(&node);
        let (servers, socket) = ([&node.server, &second], node.client());
        // The pod's queries are then the only sign that the cluster's DNS lives.
        deny_the_node();
        for (emptied, name) in servers.into_iter().zip(["kept-1.test.", "kept-2.test."]) {
            ask(&socket, &query(name));
            servers.into_iter().for_each(|it| drop(status(it)));
            emptied.control(&["flush"]);
            repeat_for(OUTAGE_DELAY, || {
                let asked = query(name);
                assert_eq!(ask(&socket, &asked).metadata.id, asked.metadata.id, "a second reply");
                assert_eq!(status(emptied)["outage"], false);
            });
            let ports = node.dns.received_for(name).into_iter().map(|it| it.peer.port());
            assert_eq!(
                ports.filter(|it| *it != socket.local_addr().unwrap().port()).count(),
                0,
                "retries"
            );
        }
    });
}
