//! Kinds of interface other than veth: netkit, ipvlan and dummy.

use std::net::Ipv4Addr;

use rtnetlink::LinkNetkit;
use rtnetlink::packet_route::link::NetkitMode;
use testbed::dns;
use testbed::node::network::{dns_address, ip, ip_each};
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::run;
use testbed::scripted::Scripted;
use testbed::wait::wait_until;

use crate::sidecar;

const KEPT: &str = "kept.cluster.local";

/// By netlink, since `ip` knows netkit only from version 6.8.
fn add_netkit(name: &str, peer: &str, mode: NetkitMode) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    runtime.block_on(async {
        let (connection, netlink, _) = rtnetlink::new_connection().unwrap();
        tokio::spawn(connection);
        netlink.link().add(LinkNetkit::new(name, peer, mode).build()).execute().await.unwrap();
    });
}

pub fn netkit_pods_are_served_in_both_modes() {
    let node = Node::scripted(sidecar());
    for (mode, host) in [(NetkitMode::L3, 3), (NetkitMode::L2, 4)] {
        let name = format!("netkit{host}");
        add_netkit(&name, "peer", mode);
        ip_each(&format!(
            "netns add {name}
            link set peer netns {name}
            link set {name} up
            address add fe80::1/64 dev {name} nodad
            route add 203.0.113.{host} dev {name}
            route add 2001:db8:1::{host} dev {name}
            -netns {name} link set peer name eth0 up
            -netns {name} address add 203.0.113.{host} peer 203.0.113.1 dev eth0
            -netns {name} address add 2001:db8:1::{host} dev eth0 nodad
            -netns {name} route add default via 203.0.113.1
            -netns {name} route add default via fe80::1 dev eth0"
        ));
        assert!(ip(&format!("-details link show {name}")).contains(" netkit "));
        wait_for_interface(&node.server, &name);
        let pod = Pod::named(&name);
        for server in [V4, V6] {
            assert_answered_and_kept(&node.server, &client(&pod, server), KEPT, OLD);
            assert_answered_and_kept(&node.server, &client(&pod, server), API, "192.0.2.5");
            let lost = ask(&unlucky_client(&pod, server), &query("lost.cluster.local"));
            assert_eq!(dns::answers(&lost), [OLD]);
        }
    }
    assert_eq!(node.errors_at_dns(), 0);
}

/// The pods share the node's uplink, and the cluster's DNS is at its other end.
pub fn ipvlan_pods_do_no_worse_than_their_twins() {
    let dns_pod = Pod::behind_veth("vethdns", 53).unlisted();
    run(dns_pod.command("ip").args(["address", "add", V4, "dev", "eth0"]));
    ip(&format!("route add {V4} dev vethdns"));
    let dns = dns_pod.run(|| Scripted::without_tcp(dns_address(V4), answer_unless_held));
    let server = sidecar().start();

    for (mode, host) in [("l2", 10), ("l3", 20), ("l3s", 30)] {
        let add = |name: &str, host: u8| {
            ip_each(&format!(
                "netns add {name}
                link add {name} link vethdns netns {name} type ipvlan mode {mode}
                -netns {name} link set {name} up
                -netns {name} address add 203.0.113.{host} dev {name}
                -netns {name} route add default dev {name}"
            ));
            Pod::named(name)
        };
        let (pod, twin) = (add(mode, host), add(&format!("{mode}-twin"), host + 1).unlisted());
        // L3S mode hides a pod's replies from the program, which would then retry queries that were answered.
        let is_served = mode != "l3s";
        if is_served {
            wait_for_interface(&server, mode);
        } else {
            wait_until("the pod to be skipped", || {
                status(&server)["trouble"].to_string().contains("ipvlan in L3S mode")
            });
        }
        let received = |host: u8| {
            let address = Ipv4Addr::new(203, 0, 113, host);
            dns.received().iter().filter(|it| it.peer.ip() == address).count()
        };

        // For long enough that a reply which the program did not see would cause retries, or an outage.
        let sockets = [&pod, &twin].map(|it| client(it, V4));
        repeat_for(OUTAGE_DELAY, || {
            for name in [KEPT, UNCACHED] {
                let got = sockets.each_ref().map(|it| dns::answers(&ask(it, &query(name))));
                assert_eq!(got, [[OLD]; 2], "{mode}");
            }
            assert_eq!(receive_within(&sockets[0], OUTAGE_DELAY / 20), None, "{mode}");
        });
        assert!(received(host) <= received(host + 1), "{mode}");
        assert_eq!(icmp_errors(&dns_pod), 0, "{mode}");
        if is_served {
            assert_answered_and_kept(&server, &sockets[0], API, "192.0.2.5");
            assert_answered_and_kept(&server, &sockets[0], KEPT, OLD);
        }
    }
}

/// As NodeLocal DNSCache has it: the `kube-dns` address is on a dummy interface of the node.
pub fn a_cache_on_a_dummy_interface_keeps_its_pods() {
    let pod = Pod::behind_veth("veth0", 2);
    ip_each(&format!("link add nodelocaldns type dummy\naddress add {V4} dev nodelocaldns"));
    let before = ip("address show dev nodelocaldns");
    let server = sidecar().start();
    // It starts after us, so its port must still be free.
    let cache = Scripted::without_tcp(dns_address(V4), answer);
    wait_for_interface(&server, "veth0");

    let socket = client(&pod, V4);
    assert_answered_and_kept(&server, &socket, KEPT, OLD);
    assert_answered_and_kept(&server, &socket, API, "192.0.2.5");
    assert_eq!(dns::answers(&ask(&socket, &query(UNCACHED))), [OLD]);
    wait_until("the pod's own query", || {
        cache.received_for(&format!("{UNCACHED}.")).iter().any(|it| it.peer.ip().to_string() == POD)
    });

    for undo in [&[][..], &["--undo"]] {
        run(crate::site().command().args(["setup-node", "169.254.20.11"]).args(undo));
        assert_eq!(ip("address show dev nodelocaldns"), before);
    }
    assert!(!ip("link").contains("sidecar-dns"));
}
