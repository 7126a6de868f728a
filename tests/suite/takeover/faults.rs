//! What a hang, a node that is cut off from CoreDNS, or a lost table costs the clients of `LOCAL_IP`.

use std::time::{Duration, Instant};

use testbed::dns::{self, RecordType};
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{ProxyMode, SERVICE_NAME, dns_address, lookup};
use testbed::node::pod::Pod;
use testbed::pods::{LOCAL_IP, LOCAL_IPS, client, freeze_threads, nft, query, send, try_lookup};
use testbed::process::{Signal, run};
use testbed::steady::assert_no_failure;
use testbed::wait::wait_until;

use super::deployment::Takeover;

/// Asks new names, so that no cache hides the fault. All that are sent a second after it must be answered.
#[track_caller]
fn assert_costs_a_second_at_most<T>(pods: &[&Pod], fault: impl FnOnce() -> T) -> T {
    let (kept, began) = (fault(), Instant::now());
    let mut sent = Vec::new();
    while began.elapsed() < Duration::from_millis(1500) {
        for (pod, address) in pods.iter().flat_map(|pod| LOCAL_IPS.map(|it| (pod, it))) {
            let (socket, name) =
                (client(pod, address), format!("n{}.cluster.local", rand::random::<u32>()));
            let time = began.elapsed();
            send(&socket, &query(&name));
            sent.push((time, socket));
        }
        // The pace of a client, and no wait for anything.
        std::thread::sleep(Duration::from_millis(20));
    }
    let late = Vec::from_iter(sent.iter().filter(|(time, _)| time.as_secs() >= 1));
    assert!(!late.is_empty());
    for (time, socket) in late {
        let reply =
            dns::receive(socket).unwrap_or_else(|error| panic!("at {time:?}, {socket:?}: {error}"));
        assert_eq!(
            dns::decode(&reply).metadata.response_code,
            dns::ResponseCode::NXDomain,
            "at {time:?}"
        );
    }
    kept
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter strace etcd kube-apiserver kube-proxy coredns"]
fn a_server_that_hangs_or_cannot_forward_lets_go_within_a_second_and_comes_back() {
    isolated(|| {
        let node = Takeover::start(ProxyMode::Nftables);
        run(&mut node.setup_node());
        a_socket_that_was_answered_while_the_table_was_gone_still_falls_back(&node);
        let mut server = node.start_server("control");
        let (pod, host_network) = (&node.network.routed, &Pod::of_process(std::process::id()));
        let wait_until_held = || wait_until("the address to be held", || node.holds(LOCAL_IP));
        wait_until_held();

        assert_costs_a_second_at_most(&[pod, host_network], || server.signal(Signal::STOP));
        server.signal(Signal::CONT);
        wait_until_held();
        for (threads, count) in [("udp", 1), ("dns", usize::MAX)] {
            drop(assert_costs_a_second_at_most(&[pod], || freeze_threads(&server, threads, count)));
            wait_until_held();
        }

        // CoreDNS accepts pods, but not the node.
        let cut_off = &format!(
            "table inet cut {{ chain out {{ type filter hook output priority -200; ip daddr {{ {CLUSTER_DNS}, 203.0.113.53 }} drop; }}; }}"
        );
        assert_costs_a_second_at_most(&[pod], || nft(cut_off));
        assert!(node.resolves_api_name(LOCAL_IP) && node.resolves_api_name(CLUSTER_DNS));
        server.terminate();

        // From the start, and while a reload is polled for.
        node.write_corefile(|shipped| shipped.replace("    reload\n", "    reload 2s\n"));
        let clients = node.ask_steadily(&[LOCAL_IP, CLUSTER_DNS], SERVICE_NAME);
        let server = node.start_server("control");
        server.wait_for_log(":53 has not answered");
        clients[0].wait_for_answers(2000);
        assert_no_failure(clients, "a start without a way to CoreDNS");
        nft("delete table inet cut");
        wait_until_held();
    });
}

fn a_socket_that_was_answered_while_the_table_was_gone_still_falls_back(node: &Takeover) {
    let mut server = node.start_server("control");
    let sockets = [LOCAL_IP, CLUSTER_DNS].map(|address| client(&node.network.routed, address));
    nft("delete table ip sidecar-dns");
    for socket in &sockets {
        assert_eq!(try_lookup(socket, "alias.example.net").unwrap(), [CLUSTER_DNS]);
    }
    run(&mut node.setup_node());
    server.terminate();
    for socket in &sockets {
        assert_eq!(try_lookup(socket, SERVICE_NAME).unwrap(), [CLUSTER_DNS]);
    }
    assert_eq!(
        lookup(&Pod::of_process(std::process::id()), LOCAL_IP, SERVICE_NAME).unwrap(),
        [CLUSTER_DNS]
    );
    assert_eq!(
        dns::tcp(dns_address(LOCAL_IP), &dns::query(SERVICE_NAME, RecordType::A)).answers.len(),
        1
    );
}
