//! The node's addresses, routes and packet rules.

use std::net::UdpSocket;

use serde_json::Value;

use super::client::client;
use crate::node::CLUSTER_DNS;
use crate::node::network::{CLUSTER_DNS_V6, ip, ip_batch};
use crate::node::pod::Pod;
use crate::process::{command, run};

/// The addresses of the `kube-dns` Service.
pub const V4: &str = CLUSTER_DNS;
pub const V6: &str = CLUSTER_DNS_V6;
/// The address of the pod that asks.
pub const POD: &str = "203.0.113.2";
/// The address of the cluster DNS's pod.
pub const COREDNS: &str = "203.0.113.53";
/// The node's addresses for a server that pods ask directly.
pub const LOCAL_IP: &str = "169.254.20.11";
pub const LOCAL_IP_V6: &str = "2001:db8:9::11";
pub const LOCAL_IPS: [&str; 2] = [LOCAL_IP, LOCAL_IP_V6];

/// Adds the cluster DNS's pod, NAT rules as kube-proxy would write them, and empty chains for policies.
pub(super) fn add_dns_pod() -> Pod {
    let pod = Pod::behind_veth("vethdns", 53);
    for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        std::fs::write(format!("/proc/sys/net/{setting}"), "1").unwrap();
    }
    ip_batch(
        "address add 2001:db8:1::1 dev vethdns nodad
        route add default dev vethdns
        route add ::/0 dev vethdns",
    );
    // Or Go would take the pod to have no IPv6.
    ip("-netns vethdns link set lo up");
    let rules =
        format!("ip daddr {V4} dnat ip to {COREDNS}; ip6 daddr {V6} dnat ip6 to 2001:db8:1::53;");
    nft(&format!(
        "table inet proxy {{
            chain prerouting {{ type nat hook prerouting priority -100; {rules} }}
            chain output {{ type nat hook output priority -100; {rules} }}
        }}
        table inet policies {{
            chain pods {{ type filter hook forward priority 0; }}
            chain node {{ type filter hook postrouting priority 0; }}
        }}"
    ));
    pod
}

/// The pod that the `kube-dns` addresses lead to.
pub fn dns_pod() -> Pod {
    Pod::named("vethdns")
}

pub fn nft(rules: &str) {
    run(command("nft").arg(rules));
}

/// Stands in for a NetworkPolicy that allows the pod behind `interface` nothing.
pub fn deny(interface: &str) {
    nft(&format!("add rule inet policies pods iifname {interface} drop"));
}

/// Stands in for one that lets only pods reach CoreDNS.
pub fn deny_the_node() {
    nft(
        "add rule inet policies node iif 0 oifname vethdns meta l4proto { tcp, udp } th dport 53 drop",
    );
}

/// A socket whose queries are lost, as when its port leads to a dead replica.
pub fn unlucky_client(pod: &Pod, server: &str) -> UdpSocket {
    let socket = client(pod, server);
    let port = socket.local_addr().unwrap().port();
    nft(&format!("add rule inet policies pods udp sport {port} drop"));
    socket
}

/// Counts the packets that come to the node and match a rule, before any NAT.
pub struct Counter(&'static str);

impl Counter {
    pub fn new(name: &'static str, rule: &str) -> Self {
        nft(&format!(
            "table inet {name} {{
                counter seen {{ }}
                chain pods {{ type filter hook prerouting priority -300; {rule} counter name seen; }}
            }}"
        ));
        Self(name)
    }

    pub fn packets(&self) -> u64 {
        let listing =
            run(command("nft").args(["--json", "list", "counter", "inet", self.0, "seen"]));
        let listing: Value = serde_json::from_str(&listing).unwrap();
        listing["nftables"][1]["counter"]["packets"].as_u64().unwrap()
    }
}

/// How many "destination unreachable" messages have reached the pod, on both families.
pub fn icmp_errors(pod: &Pod) -> u64 {
    let read = |file| {
        pod.run(|| std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap())
    };
    let (v4, v6) = (read("snmp"), read("snmp6"));
    let mut rows = v4.lines().filter(|it| it.starts_with("Icmp:")).map(str::split_whitespace);
    let v4 = rows.next().unwrap().zip(rows.next().unwrap());
    let all = v4.chain(v6.lines().filter_map(|it| it.split_once(char::is_whitespace)));
    let errors = all.filter(|(name, _)| matches!(*name, "InDestUnreachs" | "Icmp6InDestUnreachs"));
    errors.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum()
}

/// Everything that `setup-node` could leave behind. kube-proxy's tables are there by name only.
pub fn node_state() -> String {
    let listings = ["-4 rule", "-6 rule", "-4 route show table all", "-6 route show table all"];
    let tables = run(command("nft").args(["list", "tables"]));
    listings.map(ip).concat() + &ip("-brief address") + &tables
}
