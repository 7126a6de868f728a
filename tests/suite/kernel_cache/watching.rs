//! `top`, `tail` and `status` see what the kernel answers.

use serde_json::{Value, json};
use testbed::namespace::isolated;
use testbed::pods::*;
use testbed::process::Signal;
use testbed::wait::wait_until;

use super::start;
use crate::on_call::{lines, top_of, watch, watchers};

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn each_reply_is_shown_once_with_its_client_and_only_while_somebody_watches() {
    isolated(|| {
        let node = start(PLAIN);
        let cases = [(LOCAL_IP, API, "NOERROR"), (LOCAL_IP_V6, "absent.k8s.local", "NXDOMAIN")];
        for (server, name, rcode) in cases {
            let socket = client(&node.pod, server);
            node.ask_kernel(&socket, &query(name));
            // More than the ring holds, so it would overflow if they were written to it.
            (0..6000).for_each(|_| drop(ask(&socket, &query(name))));
            let tail = watch(&node.server, "tail --json");
            let before = node.kernel_replies();
            node.ask_kernel(&socket, &query(name));
            assert_eq!(node.kernel_replies(), before + 1);
            // This ends the entry, which must not lose its last reply.
            node.server.control(&["reload"]);
            ask(&socket, &query("last.k8s.local"));
            tail.wait_for_log("last.k8s.local");
            tail.wait_for_log("kernel");
            let (lines, from) = (lines(&tail, 2), socket.local_addr().unwrap());
            let shown = lines.iter().filter(|it| it["source"] == "kernel" || it["name"].is_null());
            let fields = |it: &Value| json!([it["client"], it["port"], it["name"], it["rcode"]]);
            assert_eq!(
                Vec::from_iter(shown.map(fields)),
                [json!([from.ip(), from.port(), name, rcode])]
            );
            drop(tail);
            wait_until("the watcher to end", || watchers(&node.server) == 0);
        }

        let (socket, cached) = (client(&node.pod, LOCAL_IP), query("long.example.org"));
        node.ask_kernel(&socket, &cached);
        let before = node.kernel_replies();
        // So few fit the pod's share of the ring, even if the server gets no turn meanwhile.
        let top = top_of(&node.server, || (0..500).for_each(|_| drop(ask(&socket, &cached))));
        assert!(node.kernel_replies() > before + 250);
        let (client, name) = (&top["clients"][0], &top["names"][0]);
        assert_eq!(
            json!([client["client"], name["name"], name["queries"], name["cached"]]),
            json!([socket.local_addr().unwrap().ip(), "long.example.org", 500, 500])
        );
        let status = node.server.json(&["status"]);
        assert!(status["caches"][0]["last_minute"]["hits"].as_u64() > Some(500), "{status}");
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_full_ring_costs_no_reply_and_is_counted() {
    isolated(|| {
        let node = start(PLAIN);
        let socket = client(&node.pod, LOCAL_IP);
        node.ask_kernel(&socket, &query(API));
        let (tail, flood) = (watch(&node.server, "tail --json"), 8000);
        node.server.process.signal(Signal::STOP);
        (0..flood).for_each(|_| drop(ask(&socket, &query(API))));
        node.server.process.signal(Signal::CONT);
        let count = |line: &Value| line["dropped"].as_u64().unwrap_or(1);
        wait_until("every reply to be shown or counted", || {
            lines(&tail, 1).iter().map(count).sum::<u64>() == flood
        });
        assert!(tail.log().contains("{\"dropped\":"));
    });
}
