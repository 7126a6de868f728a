//! Kernels before 6.6, which have no TCX.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use testbed::dns;
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::run;
use testbed::wait::wait_until;

use crate::sidecar;

fn tc(pod: &Pod, arguments: &str) -> String {
    run(pod.command("tc").args(arguments.split(' ')))
}

/// For ingress and egress.
fn filters(pod: &Pod) -> [usize; 2] {
    ["ingress", "egress"].map(|hook| {
        tc(pod, &format!("filter show dev eth0 {hook}")).matches("sidecar-dns-").count()
    })
}

pub fn filters_overlap_in_an_upgrade_are_inert_after_a_kill_and_go_with_a_clean_stop() {
    let node = BareNode::scripted();
    let (pod, socket) = (&node.pod, client(&node.pod, V4));
    let start = || {
        let server = sidecar().start();
        wait_for_interface(&server, "veth0");
        server
    };
    let mut first = start();
    // The usual steady client would take all of the guest's CPU. This one also sends no query twice.
    let (is_running, has_stopped) = mpsc::channel::<()>();
    let sockets = [V4, V6].map(|server| client(pod, server));
    let steady = std::thread::spawn(move || {
        while has_stopped.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout)
        {
            sockets
                .iter()
                .for_each(|it| assert_eq!(dns::answers(&ask(it, &query(UNCACHED))), [OLD]));
        }
    });
    for name in ["kept.cluster.local", API] {
        ask_kernel(&first, &socket, &query(name));
    }
    let mut second = start();
    assert_eq!(filters(pod), [2, 2]);
    first.process.terminate();
    assert_eq!(filters(pod), [1, 1]);
    ask_kernel(&second, &socket, &query(API));

    kill_both_processes(&mut second.process);
    wait_until("the cluster's answer", || try_lookup(&socket, API).is_some_and(|it| it == [OLD]));
    assert_eq!(filters(pod), [1, 1]);

    let mut third = start();
    assert_eq!(dns::answers(&ask(&socket, &query(API))), ["192.0.2.5"]);
    assert_eq!(filters(pod), [1, 1]);
    third.process.terminate();
    assert_eq!(filters(pod), [0, 0]);
    drop(is_running);
    steady.join().expect("every query was answered");
}

pub fn a_sandbox_may_add_its_own_qdisc_however_late_and_is_then_left_alone() {
    let _node = BareNode::scripted();
    let (kata, server) = (Pod::behind_veth("veth1", 3), sidecar().start());
    // Once a later pod has been seen to, so has the earlier one.
    let later = client(&Pod::behind_veth("veth2", 4), V4);
    ask(&later, &query(WEB));
    wait_for_interface(&server, "veth2");
    tc(&kata, "qdisc add dev eth0 ingress");

    assert_eq!(dns::answers(&ask(&client(&kata, V4), &query(WEB))), [OLD]);
    wait_until("the pod to be skipped", || status(&server)["skipped_pods"] == 1);
    assert!(status(&server)["trouble"].as_str().unwrap().contains("another's qdisc"));
    assert!(tc(&kata, "qdisc show dev eth0").contains("qdisc ingress"));
}
