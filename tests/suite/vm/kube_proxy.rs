//! The transparent cache and the takeover, with the shipped Corefiles, behind a real kube-proxy.

use testbed::dns::{self, RecordType};
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{
    CLUSTER_DNS_V6, Network, ProxyMode, SERVICE_NAME, dns_address, ip, lookup,
};
use testbed::process::{Signal, command, run};
use testbed::wait::wait_until;

use crate::takeover::fixture::{ADDRESSES, LOCAL_IPS, Takeover, node_state, stop};
use crate::transparent::service;
use testbed::pods::{ask, client, query, wait_for_interface};

pub fn both_caches_work(mode: ProxyMode) {
    // As a node's installer does.
    run(command("modprobe").arg("br_netfilter"));
    if matches!(mode, ProxyMode::Ipvs) {
        run(command("modprobe").args(["--all", "ip_vs", "ip_vs_rr"]));
    }
    let node = Takeover::start(mode);
    if matches!(mode, ProxyMode::Ipvs) {
        assert!(ip("address show dev kube-ipvs0").contains(CLUSTER_DNS));
    }
    transparent_cache(&node.network);
    takeover(&node);
}

fn transparent_cache(network: &Network) {
    let server = service::start(network);
    for (pod, interface) in [(&network.bridged, "veth-bridged"), (&network.routed, "veth-routed")] {
        wait_for_interface(&server, interface);
        for address in [CLUSTER_DNS, CLUSTER_DNS_V6] {
            service::assert_served(network, &server, pod, address);
        }
    }
}

fn takeover(node: &Takeover) {
    let before = node_state();
    run(&mut node.setup_node());
    assert!(ip("-details link show sidecar-dns").contains("dummy"));
    assert_coredns_s_names_resolve(node, "before the server");

    let mut server = node.start_server("control");
    let wait_until_held = |is_held| {
        wait_until("the lease", || LOCAL_IPS.iter().all(|it| node.holds(it) == is_held));
    };
    wait_until_held(true);
    ADDRESSES.iter().for_each(|address| node.assert_resolves_api_name("control", address));
    assert_coredns_s_names_resolve(node, "with the server");

    server.signal(Signal::STOP);
    wait_until("the fallback", || {
        LOCAL_IPS.iter().all(|it| lookup(&node.network.routed, it, "hang.example.com").is_some())
    });
    assert_coredns_s_names_resolve(node, "in a hang");
    server.signal(Signal::CONT);
    wait_until_held(true);

    server.kill();
    wait_until_held(false);
    assert_coredns_s_names_resolve(node, "after a kill");

    stop(node.start_server("control"));
    run(node.setup_node().arg("--undo"));
    assert_eq!(node_state(), before);
}

/// Each query is sent once.
fn assert_coredns_s_names_resolve(node: &Takeover, when: &str) {
    for (kind, pod) in [("bridged", &node.network.bridged), ("routed", &node.network.routed)] {
        for address in ADDRESSES {
            println!("A {kind} pod asks {address} {when}.");
            let over_udp = ask(&client(pod, address), &query(SERVICE_NAME));
            let query = dns::query(SERVICE_NAME, RecordType::A);
            let over_tcp = pod.run(|| dns::tcp(dns_address(address), &query));
            assert_eq!([over_udp, over_tcp].each_ref().map(dns::answers), [[CLUSTER_DNS]; 2]);
        }
    }
}
