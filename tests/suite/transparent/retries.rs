//! A retry saves a lost query, and nothing else of it reaches the pod or the cluster's DNS.

use std::net::UdpSocket;
use std::time::Duration;

use testbed::dns::{self, RecordType};
use testbed::namespace::isolated;
use testbed::node::network::dns_address;
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::Signal;
use testbed::scripted::Exchange;
use testbed::wait::{PATIENCE, wait_until};

use crate::sidecar;

/// Longer than the wait before a retry of any name.
const PAST_A_RETRY: Duration = Duration::from_secs(1);

/// A socket of the pod's own, on the port that this retry came from.
fn client_on_port_of(retry: &Exchange, pod: &Pod, server: &str) -> UdpSocket {
    let address = (retry.peer.ip().to_canonical(), retry.peer.port());
    let socket = pod.run(|| UdpSocket::bind(address)).unwrap();
    socket.connect(dns_address(server)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_lost_packet_is_sent_again_as_the_pod() {
    isolated(|| {
        let node = Node::start(sidecar());
        for server in [V4, V6] {
            ask(&client(&node.pod, server), &query(UNCACHED));
            let socket = unlucky_client(&node.pod, server);
            assert_eq!(dns::answers(&ask(&socket, &query(WEB))), ["192.0.2.80"]);
            node.ask_kernel(&socket, &query(WEB));
        }
        let askers = node.dns.askers(WEB);
        assert!(askers.iter().all(|it| [POD, "2001:db8:1::2"].contains(&&**it)), "{askers:?}");
        assert!(node.server.metric("sidecar_dns_pod_queries_saved_total", &[]) >= 2.0);
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn retries_go_on_when_the_replica_that_answered_the_last_one_hangs() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let socket = node.client();
        let both = node.wait_for_retry(&socket, &query("held.cluster.local"));
        answer(&both[1]);
        receive(&socket);

        let hung_ports = both.map(|it| it.peer.port());
        node.dns.set_script(move |it| match it.name().as_str() {
            // The pod gets this one only if retries have paused.
            "third.cluster.local." if it.peer.port() == hung_ports[0] => {
                it.send_after(Duration::from_millis(2500), changed_reply(it))
            }
            _ if hung_ports.contains(&it.peer.port()) => {}
            _ => answer(it),
        });
        for name in ["second.cluster.local", "third.cluster.local"] {
            assert_eq!(dns::answers(&ask(&socket, &query(name))), [OLD], "{name}");
        }
        let on_known_path = |it: &&Exchange| it.peer.port() == hung_ports[1];
        let received = node.dns.received();
        assert!(received.iter().filter(on_known_path).any(|it| it.name().starts_with("second")));
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_slow_query_gets_one_reply_whichever_comes_first() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        for (server, family) in [(V4, 4), (V6, 6)] {
            // The first is the index in [the pod's query, its retry]. Without a pause the two race.
            for (first, pauses) in [(1, true), (1, false), (0, true), (0, false)] {
                let (socket, name) =
                    (client(&node.pod, server), format!("held-{family}-{first}-{pauses}.test"));
                let both = node.wait_for_retry(&socket, &query(&name));
                answer(&both[first]);
                if pauses {
                    socket.peek(&mut [0]).expect("the first reply");
                }
                answer(&both[1 - first]);
                socket.peek(&mut [0]).expect("a reply");
                // The server has handled all of it once `status` returns.
                status(&node.server);
                assert_eq!(unread_replies(&socket), [format!("{name}.")]);
            }
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_late_reply_to_a_saved_query_causes_no_icmp_error() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        for (server, name) in [(V4, "held-4.test"), (V6, "held-6.test")] {
            let socket = client(&node.pod, server);
            let [original, retry] = node.wait_for_retry(&socket, &query(name));
            answer(&retry);
            receive(&socket);
            drop(socket);
            answer(&original);
            introduce(&node.pod);
            assert_eq!(node.errors_at_dns(), 0, "{name}");
        }

        // The count does show a reply that finds its socket closed.
        send(&client(&node.twin, V4), &query("held-twin.test"));
        wait_until("the twin's error", || {
            node.answer_all("held-twin.test");
            node.errors_at_dns() > 0
        });
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn two_lost_questions_with_one_id_are_both_saved() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let [ours, twins] = [&node.pod, &node.twin].map(|pod| {
            let socket = unlucky_client(pod, V4);
            for record_type in [RecordType::A, RecordType::AAAA] {
                let mut query = dns::query(UNCACHED, record_type);
                query.metadata.id = 7;
                send(&socket, &query);
            }
            socket
        });
        let mut answers = [(); 2].map(|()| dns::answers(&receive(&ours)));
        answers.sort();
        assert_eq!(answers, [[OLD], ["2001:db8::80"]]);
        assert_eq!(receive_within(&twins, Duration::from_millis(1)), None);
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_late_reply_to_a_retry_reaches_no_socket_on_its_port() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let cases = [(V4, "held-4.test"), (V6, "held-6.test")].map(|(server, name)| {
            let socket = client(&node.pod, server);
            let [_, retry] = node.wait_for_retry(&socket, &query(name));
            (name, socket, client_on_port_of(&retry, &node.pod, server))
        });
        // Past the 5 s for which most clients wait.
        assert_eq!(receive_within(&cases[0].2, Duration::from_millis(6500)), None);
        for (name, socket, unrelated) in cases {
            node.answer_all(name);
            socket.peek(&mut [0]).expect("a reply");
            assert_eq!(unread_replies(&unrelated), [""; 0]);
            assert_eq!(unread_replies(&socket), [format!("{name}.")]);
        }
        assert_eq!(node.errors_at_dns(), 0);
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_late_reply_to_a_retry_causes_no_icmp_error_once_the_node_has_forgotten_its_way() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        let sockets = [V4, V6].map(|server| client(&node.pod, server));
        let [v4, v6] =
            [0, 1].map(|it| node.wait_for_retry(&sockets[it], &query(&format!("held-{it}.test"))));
        // As when kube-proxy has cleared conntrack: replies keep the replica's own address.
        nft("table inet raw {
            chain prerouting { type filter hook prerouting priority -300; iifname vethdns notrack; }
        }");
        [&v4[1], &v6[1], &v4[0]].into_iter().for_each(answer);
        // The reply to the pod's own query causes one, as it does without us.
        wait_until("an ICMP error", || node.errors_at_dns() > 0);
        assert_eq!(node.errors_at_dns(), 1);
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn a_pod_s_query_with_the_port_and_id_of_a_retry_is_answered() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        for (held, asked) in [("held-1.test", "other.test"), ("held-2.test", "held-2.test")] {
            node.dns.set_script(answer_unless_held);
            let socket = node.client();
            let [original, retry] = node.wait_for_retry(&socket, &query(held));
            let (clashing, mut clash) = (client_on_port_of(&retry, &node.pod, V4), query(asked));
            clash.metadata.id = retry.query.metadata.id;
            node.dns.set_script(answer);
            for _ in 0..3 {
                assert_eq!(ask(&clashing, &clash).queries, clash.queries);
            }
            answer(&original);
            socket.peek(&mut [0]).expect("a reply");
            status(&node.server);
            assert_eq!(unread_replies(&socket), [format!("{held}.")]);
            assert_eq!(unread_replies(&clashing), [""; 0]);

            // Nothing is left in the kernel that would drop a reply which the server does not see.
            node.server.process.signal(Signal::STOP);
            assert_eq!(ask(&clashing, &clash).queries, clash.queries);
            node.server.process.signal(Signal::CONT);
            introduce(&node.pod);
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn an_icmp_refusal_of_a_retry_does_not_reach_the_pod() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        for (server, name, counter) in
            [(V4, "held-4.test", "retries4"), (V6, "held-6.test", "retries6")]
        {
            let (socket, before) = (client(&node.pod, server), icmp_errors(&node.pod));
            let others = format!(
                "iifname veth0 udp dport 53 udp sport != {}",
                socket.local_addr().unwrap().port()
            );
            nft(&format!(
                "flush chain inet policies pods; add rule inet policies pods {others} reject"
            ));
            let retries = Counter::new(counter, &others);
            send(&socket, &query(name));
            wait_until("a retry", || retries.packets() > 0);
            node.answer_all(name);
            assert_eq!(dns::answers(&receive(&socket)), [OLD]);
            assert_eq!(icmp_errors(&node.pod), before, "{name}");

            // A refusal of the pod's own query does reach it.
            let refused = client(&node.pod, server);
            send(&refused, &query(name));
            assert_eq!(
                dns::receive(&refused).unwrap_err().kind(),
                std::io::ErrorKind::ConnectionRefused
            );
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn without_retries_only_the_pod_s_own_queries_leave_and_an_outage_still_ends() {
    isolated(|| {
        let node = Node::scripted(sidecar().flags(["--retries=false"]));
        let_expire(&node.server, &[&node.client()], &[EXPIRING]);
        let (socket, sent) =
            (unlucky_client(&node.pod, V4), Counter::new("sent", "iifname veth0 udp dport 53"));
        [UNCACHED, "outside.test"].iter().for_each(|name| send(&socket, &query(name)));
        assert_eq!(receive_within(&socket, PAST_A_RETRY), None);
        assert_eq!(sent.packets(), 2);

        introduce(&node.pod);
        node.dns.set_script(|_| {});
        wait_until("an expired answer", || {
            try_lookup(&node.client(), EXPIRING).is_some_and(|it| it == [OLD])
        });
        node.dns.set_script(|it| it.send(&changed_reply(it)));
        wait_until("a fresh answer", || {
            try_lookup(&node.client(), EXPIRING).is_some_and(|it| it == [NEW])
        });
        assert_eq!(status(&node.server)["retries"], 0);
    });
}
