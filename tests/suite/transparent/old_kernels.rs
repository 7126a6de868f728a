//! Kernels before 6.6, which have no TCX. A seccomp filter gives their error for it.

use std::collections::BTreeMap;
use std::process::Command;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use testbed::dns;
use testbed::namespace::isolated;
use testbed::node::pod::Pod;
use testbed::process::{Process, Signal, run};
use testbed::wait::wait_until;

use super::fixture::*;

fn without_tcx(serve: &mut Command) -> Process {
    const PROGRAM_ATTACH: u64 = 8;
    let is_attach =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, PROGRAM_ATTACH);
    let rules = BTreeMap::from([(
        libc::SYS_bpf,
        vec![SeccompRule::new(vec![is_attach.unwrap()]).unwrap()],
    )]);
    let (refusal, machine) =
        (SeccompAction::Errno(libc::EINVAL as u32), std::env::consts::ARCH.try_into());
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, refusal, machine.unwrap()).unwrap();
    // It holds for this test's thread and its children, and bears on nothing else that they do.
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
    Process::spawn(serve)
}

fn tc(pod: &Pod, arguments: &str) -> String {
    run(pod.command("tc").args(arguments.split(' ')))
}

/// For ingress and egress.
fn filters(pod: &Pod) -> [usize; 2] {
    ["ingress", "egress"].map(|hook| {
        tc(pod, &format!("filter show dev eth0 {hook}")).matches("sidecar-dns-").count()
    })
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn filters_overlap_in_an_upgrade_are_inert_after_a_kill_and_go_with_a_clean_stop() {
    isolated(|| {
        let cluster = Cluster::start();
        let (pod, socket) = (&cluster.pod, client(&cluster.pod, V4));
        let start = || {
            let server = start_server(DEFAULT, without_tcx);
            wait_for_interface(&server, "veth0");
            server
        };
        let mut first = start();
        let steady = cluster.ask_steadily(UNCACHED);
        for name in [WEB, API] {
            ask_kernel(&first, &socket, &query(name));
        }
        let mut second = start();
        assert_eq!(filters(pod), [2, 2]);
        first.process.signal(Signal::TERM);
        assert!(first.process.wait_for_exit().success());
        assert_eq!(filters(pod), [1, 1]);
        ask_kernel(&second, &socket, &query(API));

        kill_both_processes(&mut second.process);
        wait_until("CoreDNS's answer", || try_lookup(&socket, API).is_some_and(|it| it.is_empty()));
        assert_eq!(filters(pod), [1, 1]);

        let mut third = start();
        assert_eq!(dns::answers(&ask(&socket, &query(API))), ["192.0.2.5"]);
        assert_eq!(filters(pod), [1, 1]);
        third.process.signal(Signal::TERM);
        assert!(third.process.wait_for_exit().success());
        assert_eq!(filters(pod), [0, 0]);
        steady.assert_no_failure("all of that");
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_sandbox_may_add_its_own_qdisc_however_late_and_is_then_left_alone() {
    isolated(|| {
        let _cluster = Cluster::start();
        let (kata, server) = (Pod::behind_veth("veth1", 3), start_server(DEFAULT, without_tcx));
        // Once a later pod has been seen to, so has the earlier one.
        let later = client(&Pod::behind_veth("veth2", 4), V4);
        ask(&later, &query(WEB));
        wait_for_interface(&server, "veth2");
        tc(&kata, "qdisc add dev eth0 ingress");

        assert_eq!(dns::answers(&ask(&client(&kata, V4), &query(WEB))), ["192.0.2.80"]);
        wait_until("the pod to be skipped", || status(&server)["skipped_pods"] == 1);
        assert!(status(&server)["trouble"].as_str().unwrap().contains("another's qdisc"));
        assert!(tc(&kata, "qdisc show dev eth0").contains("qdisc ingress"));
    });
}
