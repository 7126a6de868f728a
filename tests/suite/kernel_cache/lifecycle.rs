//! Pods and processes that come and go, and privilege.

use std::fs;
use std::io::ErrorKind;

use testbed::dns;
use testbed::namespace::isolated;
use testbed::node::network::ip;
use testbed::node::pod::Pod;
use testbed::process::{Process, Signal};
use testbed::wait::wait_until;

use super::fixture::*;
use crate::log_text::WARNING;
use testbed::pods::{nft, try_lookup};

#[test]
#[ignore = "needs root namespaces clang coredns setpriv"]
fn follows_pods_after_it_has_given_up_its_capabilities() {
    isolated(|| {
        let granted = "+sys_admin,+net_admin,+net_raw,+net_bind_service";
        let options = format!("--reuid=65534 --inh-caps={granted} --ambient-caps={granted}");
        let node = Node::start_as(PLAIN, |serve| through_setpriv(&serve, &options));
        node.wait_for_interfaces(&["veth0"]);
        for thread in node.server.process.threads() {
            let status = fs::read_to_string(thread.join("status")).unwrap();
            assert!(status.contains("CapPrm:\t0000000000000400"), "{status}");
        }

        // Both ends are the node's, and the other is no veth.
        ip("link add veth8 type veth peer veth9");
        ip("link add vethbridge type bridge");
        let unmatched = client(&Pod::behind_veth("other", 3), V4);
        let later = client(&Pod::behind_veth("cali1", 4), V4);
        node.wait_for_interfaces(&["cali1", "veth0"]);
        let tail = crate::on_call::watch(&node.server, "tail");
        node.ask_kernel(&later, &query(API));
        tail.wait_for_log(" kernel ");
        let before = node.kernel_replies();
        assert_eq!(dns::answers(&ask(&unmatched, &query(API))), ["192.0.2.5"]);
        assert_eq!(node.kernel_replies(), before);

        ip("link delete cali1");
        node.wait_for_interfaces(&["veth0"]);
        assert!(!node.server.process.log().contains(WARNING));
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns setpriv"]
fn without_privilege_it_warns_once_and_serves() {
    isolated(|| {
        let options = "--bounding-set=-bpf,-sys_admin --inh-caps=-bpf,-sys_admin";
        let node = Node::start_as(PLAIN, |serve| through_setpriv(&serve, options));
        let socket = client(&node.pod, V4);
        (0..3).for_each(|_| assert_eq!(dns::answers(&ask(&socket, &query(API))), ["192.0.2.5"]));
        let cause = "capabilities SYS_ADMIN, NET_ADMIN and NET_RAW";
        wait_until("status", || {
            node.status()["trouble"].as_str().is_some_and(|it| it.contains(cause))
        });
        node.server.process.wait_for_log(" serves ");
        assert_eq!(node.server.process.log().matches(cause).count(), 1);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft"]
fn a_pod_that_may_reach_nothing_gets_nothing_that_others_asked_for() {
    isolated(|| {
        let node = Node::start(PLAIN);
        let denied = client(&Pod::behind_veth("veth1", 3), V4);
        node.wait_for_interfaces(&["veth0", "veth1"]);
        nft(
            "table inet policies { chain input { type filter hook input priority 0; iifname veth1 drop; }; }",
        );
        for name in [API, "long.example.org"] {
            node.ask_kernel(&client(&node.pod, V4), &query(name));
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
#[ignore = "needs root namespaces clang coredns"]
fn two_processes_overlap_and_each_program_goes_with_its_process() {
    isolated(|| {
        let mut node = Node::start(PLAIN);
        let socket = client(&node.pod, V4);
        node.ask_kernel(&socket, &query(API));

        let mut serve = node.server.site.command();
        serve.args(["-conf", "Corefile", "--control", "new.sock", "--kernel-cache", "veth0"]);
        let mut successor = Process::spawn(&mut serve);
        wait_until("the successor's program", || {
            let mut status = node.server.site.command();
            let status =
                status.args(["status", "--json", "--control", "new.sock"]).output().unwrap();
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
