//! What network plugins and runtimes do in and around a pod. None of it changes what a pod gets.

use testbed::namespace::isolated;
use testbed::node::network::{ip, ip_each};
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::{command, run};
use testbed::wait::wait_until;

use crate::sidecar;

#[track_caller]
fn assert_served(node: &Node, pod: &Pod, address: &str) {
    let socket = client(pod, V4);
    for (name, expected) in
        [("me.test", address), (API, "192.0.2.5"), ("other.internal.demo.k8s.local", "192.0.2.84")]
    {
        assert_answered_and_kept(&node.server, &socket, name, expected);
    }
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn pods_as_calico_cilium_and_the_aws_plugin_make_them() {
    isolated(|| {
        let node = Node::start(sidecar());
        std::fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "1").unwrap();
        // Calico: both ends start in the pod, and the node's end has no address and answers for any.
        ip_each(
            "netns add calico
            -netns calico link add eth0 type veth peer cali1 address ee:ee:ee:ee:ee:ee
            -netns calico link set eth0 up
            -netns calico address add 203.0.113.3/32 dev eth0
            -netns calico route add 169.254.1.1 dev eth0
            -netns calico route add default via 169.254.1.1
            -netns calico link set cali1 netns 1
            link set cali1 up
            route add 203.0.113.3 dev cali1",
        );
        std::fs::write("/proc/sys/net/ipv4/conf/cali1/proxy_arp", "1").unwrap();
        // Cilium: both ends start on the node, and the pod's is renamed there.
        ip_each(
            "netns add cilium
            link add lxc1 up type veth peer tmp1
            link set tmp1 netns cilium
            -netns cilium link set tmp1 name eth0 up
            -netns cilium address add 203.0.113.4/32 dev eth0
            -netns cilium route add 203.0.113.1 dev eth0
            -netns cilium route add default via 203.0.113.1 mtu 1450
            route add 203.0.113.4 dev lxc1",
        );
        // AWS with security groups: a fixed neighbour, and a rule at priority 10 that keeps the pod from the node.
        // The pod has a routing table of its own too, as with several network cards.
        ip_each(
            "netns add aws
            link add vlan1 address 02:00:00:00:00:05 up type veth peer eth0 netns aws
            -netns aws link set eth0 up
            -netns aws address add 203.0.113.5/32 dev eth0
            -netns aws neighbour add 169.254.1.1 lladdr 02:00:00:00:00:05 dev eth0 nud permanent
            -netns aws route add 169.254.1.1 dev eth0 table 7
            -netns aws route add default via 169.254.1.1 dev eth0 table 7
            -netns aws rule add table 7
            route add 203.0.113.5 dev vlan1
            route add default dev vethdns table 101
            rule add priority 10 iif vlan1 table 101",
        );
        // IPVS keeps the Service's address on an interface of the node.
        ip(&format!("address add {V4}/32 dev lo"));
        for (name, interface, address) in
            [("calico", "cali1", 3), ("cilium", "lxc1", 4), ("aws", "vlan1", 5)]
        {
            let pod = Pod::named(name);
            pod.run(|| std::fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "1")).unwrap();
            wait_for_interface(&node.server, interface);
            assert_served(&node, &pod, &format!("203.0.113.{address}"));
        }
        assert_eq!(status(&node.server)["trouble"], serde_json::Value::Null);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_pod_that_tracks_connections_and_drops_the_rest_takes_our_replies() {
    isolated(|| {
        let node = Node::start(sidecar());
        let firewall = "table inet mesh { chain input { type filter hook input priority 0; meta l4proto udp ct state != established drop; }; }";
        run(node.pod.command("nft").arg(firewall));
        assert_served(&node, &node.pod, POD);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn the_node_s_own_namespace_repeats_and_other_files_in_the_folder_are_skipped() {
    isolated(|| {
        let node = Node::start(sidecar());
        // As CRI-O does for a hostNetwork pod.
        ip("netns attach host 1");
        for name in ["again", "unmounted"] {
            std::fs::write(format!("/run/netns/{name}"), "").unwrap();
        }
        run(command("mount").args(["--bind", "/run/netns/veth0", "/run/netns/again"]));
        node.add_pod(3);
        let status = || status(&node.server);
        assert_eq!(status()["interfaces"], serde_json::json!(["veth0", "veth3", "vethdns"]));
        assert!(status()["trouble"].is_null() && status()["pods"] == 3, "{}", status());

        // Without the lazy flag, which fails while anybody holds the file open.
        wait_until("the runtime to unmount it", || {
            command("umount").arg("/run/netns/veth3").status().unwrap().success()
        });
        wait_until("the namespace to be freed", || !ip("link").contains("veth3"));
        assert_served(&node, &node.pod, POD);
    });
}
