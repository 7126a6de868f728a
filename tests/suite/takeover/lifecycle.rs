//! From the install to the removal, under pods that were there before us.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::time::Instant;

use testbed::dns;
use testbed::namespace::isolated;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{CLUSTER_DNS_V6, ProxyMode, SERVICE_NAME, dns_address, ip, lookup};
use testbed::pods::{LOCAL_IP, LOCAL_IPS, node_state};
use testbed::process::{Process, run};
use testbed::steady::{assert_no_failure, assert_only_kills_failed};
use testbed::wait::wait_until;

use super::deployment::{ADDRESSES, Takeover};
use crate::log_text::PUT_BACK;

#[test]
#[ignore = "needs root namespaces clang nft iptables nsenter etcd kube-apiserver kube-proxy coredns"]
fn costs_pods_nothing_with_kube_proxy_in_iptables_mode() {
    isolated(|| lifecycle(ProxyMode::Iptables));
}

#[test]
#[ignore = "needs root namespaces clang nft nsenter etcd kube-apiserver kube-proxy coredns"]
fn costs_pods_nothing_with_kube_proxy_in_nftables_mode() {
    isolated(|| lifecycle(ProxyMode::Nftables));
}

fn lifecycle(mode: ProxyMode) {
    let node = Takeover::start(mode);
    let before = node_state();
    let (server, watcher) = install(&node);
    pods_get_our_names_and_coredns_s_without_conntrack(&node);
    let (server, mut watcher) = upgrade(&node, server, watcher);
    kills_lose_only_queries_in_flight(&node, server);
    a_crash_loop_loses_nothing(&node);
    let mut server = connections_stay_where_they_began(&node);
    watcher.terminate();
    a_lost_address_loses_nothing(&node);

    let clients = node.ask_steadily(&[CLUSTER_DNS, CLUSTER_DNS_V6], SERVICE_NAME);
    server.terminate();
    clients[0].wait_for_answers(100);
    run(node.setup_node().arg("--undo"));
    assert_no_failure(clients, "the removal");
    assert_eq!(node_state(), before);
}

fn start_pod(node: &Takeover, name: &str) -> (Process, Process) {
    run(&mut node.setup_node());
    let watcher = Process::spawn(node.setup_node().arg("--watch"));
    watcher.wait_for_log("watching");
    (node.start_server(name), watcher)
}

fn install(node: &Takeover) -> (Process, Process) {
    assert!(!node.resolves_api_name(CLUSTER_DNS));
    let clients = node.ask_steadily(&[CLUSTER_DNS, CLUSTER_DNS_V6], SERVICE_NAME);
    let pod = start_pod(node, "first");
    assert_no_failure(clients, "the install");
    pod
}

fn pods_get_our_names_and_coredns_s_without_conntrack(node: &Takeover) {
    // An entry may expire meanwhile, but none may be new.
    let pods_entries = || {
        let table = fs::read_to_string("/proc/net/nf_conntrack").unwrap();
        let flows = table.lines().filter_map(|line| Some(line[line.find("src=")?..].to_owned()));
        let pods = ["=203.0.113.2 ", "=203.0.113.130 ", ":0002 "];
        let flows = flows.map(|flow| flow.split_inclusive(' ').take(4).collect::<String>());
        flows.filter(|flow| pods.iter().any(|pod| flow.contains(pod))).collect::<Vec<_>>()
    };
    let before: std::collections::HashSet<_> = pods_entries().into_iter().collect();
    assert!(!before.is_empty(), "queries to CoreDNS make entries");
    let clients = node.ask_steadily(&LOCAL_IPS, &node.network.cluster.host());
    clients[0].wait_for_answers(500);
    assert_no_failure(clients, "lookups of the API name");
    let new: Vec<_> = pods_entries().into_iter().filter(|flow| !before.contains(flow)).collect();
    assert_eq!(new, [""; 0]);

    for (name, address) in [("alias.example.net", CLUSTER_DNS), ("www.example.com", "192.0.2.80")] {
        assert_eq!(lookup(&node.network.bridged, CLUSTER_DNS, name).unwrap(), [address]);
    }
}

/// The API name would fail if even one query fell back to CoreDNS.
fn upgrade(node: &Takeover, mut server: Process, mut watcher: Process) -> (Process, Process) {
    let clients = node.ask_steadily(&LOCAL_IPS, &node.network.cluster.host());
    let pod = start_pod(node, "second");
    clients[0].wait_for_answers(1200);
    assert!(!watcher.log().contains(PUT_BACK), "{}", watcher.log());
    server.terminate();
    watcher.terminate();
    assert_no_failure(clients, "an upgrade");
    pod
}

fn kills_lose_only_queries_in_flight(node: &Takeover, mut server: Process) {
    let clients = node.ask_steadily(&ADDRESSES, SERVICE_NAME);
    let mut kills = Vec::new();
    for kill in 1..=8 {
        let start = Instant::now();
        server.kill();
        kills.push(start..Instant::now());
        assert!(!node.holds(LOCAL_IP));
        clients[0].wait_for_answers(100);
        if kill < 8 {
            server = node.start_server("killed");
            for address in ADDRESSES {
                node.assert_resolves_api_name("killed", address);
            }
            clients[0].wait_for_answers(300);
        }
    }
    print!("{}", assert_only_kills_failed(clients, &kills));
}

fn a_crash_loop_loses_nothing(node: &Takeover) {
    let clients = node.ask_steadily(&ADDRESSES, SERVICE_NAME);
    // One is found while parsing, and the other only when its port is opened.
    for mistake in ["helth :9254", "health 192.0.2.99:9254"] {
        node.write_corefile(|shipped| shipped.replace("health :{$HTTP_PORT}", mistake));
        for _ in 0..3 {
            assert!(!Process::spawn(&mut node.serve("crashing")).wait_for_exit().success());
        }
    }
    node.write_corefile(|shipped| shipped);
    assert_no_failure(clients, "a crash loop");
}

fn connections_stay_where_they_began(node: &Takeover) -> Process {
    let ask = |stream: &mut TcpStream, name: &str| {
        stream.write_all(&dns::framed(name)).unwrap();
        dns::answers(&dns::decode(&dns::read_frame(stream).unwrap()))
    };
    let connect = || node.network.routed.run(|| LOCAL_IPS.map(dns_address).map(dns::connect));
    let mut old = connect();
    // CoreDNS closes a connection that says nothing for two seconds.
    old.iter_mut().for_each(|stream| assert_eq!(ask(stream, SERVICE_NAME), [CLUSTER_DNS]));
    let server = node.start_server("last");
    let api_name = node.network.cluster.host();
    for (old, new) in old.iter_mut().zip(&mut connect()) {
        assert_eq!(ask(old, &api_name), [""; 0]);
        assert_eq!(ask(new, &api_name), [node.network.cluster.options.address.to_string()]);
    }
    server
}

fn a_lost_address_loses_nothing(node: &Takeover) {
    let listing = ip(&format!("-brief address show to {LOCAL_IP}"));
    let interface = listing.split_whitespace().next().unwrap();
    ip(&format!("address delete {LOCAL_IP}/32 dev {interface}"));
    assert_no_failure(node.ask_steadily(&[LOCAL_IP], SERVICE_NAME), "the address's absence");
    // CoreDNS's denial comes from our address, and must not be kept as ours.
    assert!(!node.resolves_api_name(LOCAL_IP));
    run(&mut node.setup_node());
    wait_until("the address to be held again", || node.holds(LOCAL_IP));
    node.assert_resolves_api_name("last", LOCAL_IP);
}
