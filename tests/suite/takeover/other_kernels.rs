//! The takeover's life in brief, which `vm::` runs on each kernel and kube-proxy mode.

use testbed::dns;
use testbed::node::CLUSTER_DNS;
use testbed::node::network::{Network, SERVICE_NAME, dns_address, ip, lookup};
use testbed::pods::{LOCAL_IPS, ask, client, node_state, query};
use testbed::process::{Signal, run};
use testbed::wait::wait_until;

use super::deployment::{ADDRESSES, Takeover};

pub fn serves_and_falls_back(network: Network) {
    let node = &Takeover::on(network);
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

    node.start_server("control").terminate();
    run(node.setup_node().arg("--undo"));
    assert_eq!(node_state(), before);
}

/// Each query is sent once.
fn assert_coredns_s_names_resolve(node: &Takeover, when: &str) {
    for (kind, pod) in [("bridged", &node.network.bridged), ("routed", &node.network.routed)] {
        for address in ADDRESSES {
            println!("A {kind} pod asks {address} {when}.");
            let over_udp = ask(&client(pod, address), &query(SERVICE_NAME));
            let over_tcp = pod.run(|| dns::tcp(dns_address(address), &query(SERVICE_NAME)));
            assert_eq!([over_udp, over_tcp].each_ref().map(dns::answers), [[CLUSTER_DNS]; 2]);
        }
    }
}
