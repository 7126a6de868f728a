//! Pods and processes that come and go, and privilege.

use std::fs;
use std::io::ErrorKind;

use serde_json::json;
use testbed::dns;
use testbed::namespace::isolated;
use testbed::node::network::ip;
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::{Process, Signal};
use testbed::wait::wait_until;

use super::start;
use crate::log_text::WARNING;
use crate::sidecar;

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter setpriv"]
fn follows_pods_after_it_has_given_up_its_capabilities() {
    isolated(|| {
        let node = Node::start(sidecar().listening(PLAIN).setpriv(&as_nobody(&[])));
        let wait_for_interfaces = |names: &[&str]| {
            wait_until(&names.join(" "), || status(&node.server)["interfaces"] == json!(names));
        };
        wait_for_interfaces(&["veth0", "vethdns"]);
        for thread in node.server.process.threads() {
            let status = fs::read_to_string(thread.join("status")).unwrap();
            assert!(status.contains("CapPrm:\t0000000000000400"), "{status}");
        }

        // Both ends are the node's, and the other is no veth.
        ip("link add veth8 type veth peer veth9");
        ip("link add vethbridge type bridge");
        let unmatched = client(&Pod::behind_veth("other", 3), LOCAL_IP);
        let later = client(&Pod::behind_veth("cali1", 4), LOCAL_IP);
        wait_for_interfaces(&["cali1", "veth0", "vethdns"]);
        let tail = crate::on_call::watch(&node.server, "tail");
        node.ask_kernel(&later, &query(API));
        tail.wait_for_log(" kernel ");
        let before = node.kernel_replies();
        assert_eq!(dns::answers(&ask(&unmatched, &query(API))), ["192.0.2.5"]);
        assert_eq!(node.kernel_replies(), before);

        ip("link delete cali1");
        wait_for_interfaces(&["veth0", "vethdns"]);
        assert!(!node.server.process.log().contains(WARNING));
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter setpriv"]
fn without_privilege_it_warns_once_and_serves() {
    isolated(|| {
        let options = "--bounding-set=-bpf,-sys_admin --inh-caps=-bpf,-sys_admin";
        let node = BareNode::start();
        let server = sidecar().listening(PLAIN).setpriv(options).start();
        let socket = client(&node.pod, LOCAL_IP);
        (0..3).for_each(|_| assert_eq!(dns::answers(&ask(&socket, &query(API))), ["192.0.2.5"]));
        let cause = "capabilities SYS_ADMIN, NET_ADMIN and NET_RAW";
        wait_until("status", || {
            status(&server)["trouble"].as_str().is_some_and(|it| it.contains(cause))
        });
        server.process.wait_for_log(" serves ");
        assert_eq!(server.process.log().matches(cause).count(), 1);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_pod_that_may_reach_nothing_gets_nothing_that_others_asked_for() {
    isolated(|| {
        let node = start(PLAIN);
        let denied = client(&node.add_pod(3), LOCAL_IP);
        nft(
            "add chain inet policies input { type filter hook input priority 0; iifname veth3 drop; }",
        );
        deny("veth3");
        for name in [API, "long.example.org"] {
            node.ask_kernel(&client(&node.pod, LOCAL_IP), &query(name));
            assert_eq!(try_lookup(&denied, name), None);
        }
    });
}

#[test]
fn an_empty_pattern_is_off_and_a_bad_one_is_refused() {
    let site = crate::site();
    let refusal = site.command().args(["--kernel-cache", "veth["]).output().unwrap();
    assert_eq!(refusal.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("--kernel-cache"));

    site.write_corefile(&testbed::sidecar::Site::root_block("whoami"));
    let mut serve = site.serve_command();
    let server = site.start_with(serve.arg("--kernel-cache="));
    assert_eq!(server.json(&["status"]).get("kernel_cache"), Some(&serde_json::Value::Null));
    assert!(!testbed::http::get(server.site.http, "/metrics").body.contains("kernel_cache"));
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn two_processes_overlap_and_each_program_goes_with_its_process() {
    isolated(|| {
        let mut node = start(PLAIN);
        let socket = client(&node.pod, LOCAL_IP);
        node.ask_kernel(&socket, &query(API));

        let mut serve = node.server.site.serve_command_with("new.sock");
        let mut successor = Process::spawn(serve.args(["--kernel-cache", "veth0"]));
        wait_until("the successor's program", || {
            let status = node.server.site.control("new.sock", &["status", "--json"]);
            status.status.success() && String::from_utf8_lossy(&status.stdout).contains("veth0")
        });
        // The successor's program is first and has no entry, so it must pass the query on.
        [&successor, &node.server.process].iter().for_each(|process| process.signal(Signal::STOP));
        assert_eq!(dns::answers(&ask(&socket, &query(API))), ["192.0.2.5"]);
        [&successor, &node.server.process].iter().for_each(|process| process.signal(Signal::CONT));

        node.server.process.signal(Signal::TERM);
        wait_until("the old process to end", || {
            assert_eq!(dns::answers(&ask(&socket, &query(API))), ["192.0.2.5"]);
            node.server.process.exit_status().is_some()
        });
        node.ask_kernel(&socket, &query(API));

        successor.kill();
        wait_until("the program to go", || {
            socket.send(&dns::encode(&query(API))).unwrap();
            dns::receive(&socket).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        });
    });
}
