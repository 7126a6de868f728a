//! The transparent cache and the takeover, with the shipped Corefiles, behind a real kube-proxy.

use testbed::node::network::{Network, ProxyMode, ip};
use testbed::pods::{V4, V6, assert_served, wait_for_interface};
use testbed::process::{command, run};

use crate::{sidecar, takeover};

pub fn both_caches_work(mode: ProxyMode) {
    // As a node's installer does.
    run(command("modprobe").arg("br_netfilter"));
    if matches!(mode, ProxyMode::Ipvs) {
        run(command("modprobe").args(["--all", "ip_vs", "ip_vs_rr"]));
    }
    let network = Network::start(mode);
    if matches!(mode, ProxyMode::Ipvs) {
        assert!(ip("address show dev kube-ipvs0").contains(V4));
    }
    transparent_cache(&network);
    takeover::serves_and_falls_back(network);
}

fn transparent_cache(network: &Network) {
    let server = sidecar().shipped(&network.cluster).start();
    for (pod, interface) in [(&network.bridged, "veth-bridged"), (&network.routed, "veth-routed")] {
        wait_for_interface(&server, interface);
        for address in [V4, V6] {
            assert_served(network, &server, pod, address);
        }
    }
}
