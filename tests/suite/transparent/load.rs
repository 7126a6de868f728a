//! Much traffic: at the cluster's DNS, from a neighbour, or in our own tables.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use testbed::dns;
use testbed::namespace::isolated;
use testbed::pods::*;
use testbed::process::{Process, command};
use testbed::scripted::Exchange;
use testbed::wait::{PATIENCE, wait_for, wait_until};

use crate::sidecar;

const QUERIES: usize = 780;
/// The retries that the node may have saved up.
const BURST: usize = 60;

/// Takes each item at its turn, so that a late one does not lower the rate.
fn paced<T>(per_second: u32, items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let (start, interval) = (Instant::now(), Duration::from_secs(1) / per_second);
    items.into_iter().zip(0..).map(move |(item, index)| {
        thread::sleep((interval * index).saturating_sub(start.elapsed()));
        item
    })
}

/// Ten pods ask 130 new names a second, and the cluster's DNS answers 100. It drops what its queue cannot hold.
fn overload(queue_size: usize, most_retries: usize) {
    let node = Node::scripted(sidecar());
    let sockets = Vec::from_iter((10..20).map(|host| client(&node.add_introduced_pod(host), V4)));
    let (queue, backlog) = mpsc::sync_channel::<Exchange>(queue_size);
    let (done, served) = mpsc::channel();
    node.dns.forget();
    node.dns.set_script(move |it| drop(queue.try_send(it.clone())));
    thread::spawn(move || {
        for exchange in paced(100, backlog) {
            answer(&exchange);
            done.send(exchange.name()).unwrap();
        }
    });

    for (index, socket) in paced(130, sockets.iter().cycle().take(QUERIES).enumerate()) {
        send(socket, &query(&format!("{index}.cluster.local")));
    }
    // The twin's query is behind all others in the queue.
    wait_until("the queue to empty", || try_lookup(&client(&node.twin, V4), "last.test").is_some());
    let is_a_pod_s = |name: &String| name.ends_with(".cluster.local.");
    let served = Vec::from_iter(served.try_iter().filter(is_a_pod_s));
    let replies = Vec::from_iter(sockets.iter().flat_map(|socket| {
        let replies = std::iter::from_fn(|| receive_within(socket, Duration::from_millis(10)));
        replies.map(|it| it.queries[0].name.to_ascii())
    }));
    assert_eq!(BTreeSet::from_iter(&replies).len(), replies.len(), "some had two replies");
    // Without us each reply would have answered a query.
    assert!(
        replies.len() + QUERIES / 10 >= served.len(),
        "{} of {} replies were of use",
        replies.len(),
        served.len()
    );
    let load = node.dns.received().iter().filter(|it| it.name() != "last.test.").count();
    assert!(load <= QUERIES + most_retries, "{QUERIES} queries became {load}");
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn retries_pause_while_an_overloaded_dns_server_answers_late() {
    isolated(|| overload(2000, QUERIES / 20));
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn an_overloaded_dns_server_that_drops_queries_gets_at_most_a_tenth_more_and_one_burst() {
    isolated(|| overload(5, QUERIES / 10 + BURST));
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter"]
fn slow_names_of_neighbours_do_not_delay_the_retry_of_a_pod_s_lost_query() {
    isolated(|| {
        let node = Node::scripted(sidecar());
        // Together they use up the node's retries.
        let neighbours = [3, 4, 5, 6, 7, 8].map(|host| client(&node.add_introduced_pod(host), V4));
        let socket = node.client();
        let port = socket.local_addr().unwrap().port();
        node.dns.set_script(move |it| match it.name() {
            name if name.starts_with("slow") => {
                it.send_after(Duration::from_secs(2), usual_reply(it))
            }
            // The pod gets this one only if the retry takes more than ten times as long as it should.
            _ if it.peer.port() == port => {
                it.send_after(Duration::from_millis(1200), changed_reply(it))
            }
            _ => answer(it),
        });
        let ask_slow_names = |round| {
            for (neighbour, index) in
                neighbours.iter().flat_map(|it| (0..15).map(move |index| (it, index)))
            {
                send(neighbour, &query(&format!("slow-{round}-{index}.cluster.local")));
            }
        };
        ask_slow_names(1);
        neighbours.iter().for_each(|it| (0..15).for_each(|_| drop(receive(it))));
        ask_slow_names(2);
        assert_eq!(dns::answers(&ask(&socket, &query(UNCACHED))), [OLD]);
    });
}

/// Several at a time, which is quicker than one by one.
fn ask_new_names(socket: &UdpSocket, count: usize) {
    for batch in Vec::from_iter(0..count).chunks(50) {
        batch.iter().for_each(|index| send(socket, &query(&format!("kept-{index}.test"))));
        batch.iter().for_each(|_| drop(dns::receive(socket).expect("a reply")));
    }
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter strace"]
fn our_own_names_are_answered_while_a_reload_s_old_entries_are_deleted() {
    const ENTRIES: usize = 4000;
    isolated(|| {
        let node = Node::scripted(sidecar());
        let blocks = format!("own.test {{\nbind {V4}\ntemplate IN A {{\nanswer \"{{{{ .Name }}}} 0 IN A 192.0.2.5\"\n}}\n}}
            . {{\nbind {V4}\ncache 600\nforward . {V4}\n}}");
        write_blocks(&node.server.site, &blocks);
        assert!(node.server.control(&["reload"]).status.success());
        wait_for("the entries", 3 * PATIENCE, || {
            ask_new_names(&node.client(), ENTRIES);
            (status(&node.server)["entries"] == ENTRIES).then_some(())
        });

        // The trace shows the order of the deletions and the replies. The delay leaves time for queries.
        let (pid, trace) =
            (node.server.process.pid().to_string(), node.server.site.files.path("trace"));
        let strace = Process::spawn(
            command("strace")
                .args([
                    "--follow-forks",
                    "--trace=bpf,sendto",
                    "--inject=bpf:delay_enter=200us",
                    "--attach",
                    &pid,
                    "--output",
                ])
                .arg(&trace),
        );
        strace.wait_for_log("attached");
        let mut reload = Process::spawn(node.server.site.command().args([
            "reload",
            "--control",
            "control.sock",
        ]));
        let socket = node.client();
        let between_replies = paced(50, 0..6000).find_map(|count| {
            send(&socket, &query(&format!("{count}.own.test")));
            let trace = (count % 25 == 0).then(|| std::fs::read_to_string(&trace).unwrap())?;
            let deletions = Vec::from_iter(
                trace.split("AF_PACKET").map(|it| it.matches("BPF_MAP_DELETE_ELEM").count()),
            );
            (deletions.iter().sum::<usize>() >= ENTRIES).then_some(deletions)
        });
        let longest = between_replies.expect("the deletions").into_iter().max().unwrap();
        assert!(
            longest < ENTRIES / 2,
            "{longest} entries were deleted while no query was answered"
        );
        assert!(reload.wait_for_exit().success());
        node.dns.set_script(|it| it.send(&changed_reply(it)));
        assert_eq!(dns::answers(&ask(&node.client(), &query("kept-0.test"))), [NEW]);
    });
}
