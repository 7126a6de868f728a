//! The packet rules. They are static: a query to one of the server's addresses reaches it only while it renews its
//! lease. So a server that dies or hangs leaves nothing to clean up, and the next query goes to CoreDNS.

use std::io;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use super::nftables::statement::Side::{Destination, Source};
use super::nftables::statement::{
    accept, address, destination_is_local, drop, from_this_node, has_socket, jump, masquerade,
    notrack, original_zone, port, return_to_caller, set_address, set_original_zone, tcp_syn, track,
    udp_payload_size,
};
use super::nftables::{self, ChainHook, InetHookNumber, Key, Rule, RuleChain, Ruleset, Set};
use super::{DNS_PORT, Family};
use crate::wire::Protocol::{Tcp, Udp};

/// How long a lease lasts after its last renewal.
pub const LEASE_TIME: Duration = Duration::from_millis(300);
/// The discard port. A datagram from the node to it renews a lease, so renewing takes no capability.
const LEASE_PORT: u16 = 9;
const MAX_LEASES: u32 = 1024;
/// Ahead of iptables' raw table, where NodeLocal DNSCache has its rules.
const BEFORE_RAW: i32 = libc::NF_IP_PRI_RAW - 10;
const AFTER_SOURCE_NAT: i32 = libc::NF_IP_PRI_NAT_SRC + 10;
/// The conntrack zone of the first local address. It tells a reply which address was asked.
const FIRST_ZONE: u16 = 53;
/// Far longer than CoreDNS keeps an idle connection.
const PROXIED_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PROXIED: u32 = 65_535;

const QUERIES: &str = "queries";
const TAKE: &str = "take";
const NODE_QUERIES: &str = "node-queries";
const NODE_TAKE: &str = "node-take";
const OUTPUT: &str = "output";

/// The two kinds of client. Each has a lease of its own, since CoreDNS may accept only pods.
#[derive(Clone, Copy, PartialEq)]
pub enum Clients {
    Node,
    Pods,
}

impl Clients {
    pub const ALL: [Self; 2] = [Self::Node, Self::Pods];

    /// The payload of a renewal. Its size says whose lease it renews.
    fn renewal(self) -> &'static [u8] {
        match self {
            Self::Node => &[],
            Self::Pods => &[0],
        }
    }

    fn leases(self, family: Family) -> Set {
        let name = if self == Self::Node { "held-for-node" } else { "held-for-pods" };
        Set { name, family, key: Key::Destination, timeout: LEASE_TIME, capacity: MAX_LEASES }
    }

    /// `socket` is bound to the address whose lease is renewed.
    pub fn renew_lease(self, socket: &UdpSocket) {
        // The rules drop the datagram, so the send reports an error.
        let _ = socket
            .local_addr()
            .and_then(|it| socket.send_to(self.renewal(), (it.ip(), LEASE_PORT)));
    }
}

/// The addresses of one family.
pub struct Interception {
    /// The `kube-dns` Service's address, which is put on no interface.
    pub cluster_dns: IpAddr,
    /// The server's own addresses, which fall back to `cluster_dns`.
    pub local: Vec<IpAddr>,
}

impl Interception {
    /// What the node's rules were written for, if it has any.
    pub fn installed(family: Family) -> io::Result<Option<Self>> {
        let addresses = nftables::matched_addresses(family, OUTPUT)?;
        let Some(&cluster_dns) = addresses.first() else { return Ok(None) };
        let mut installed = Self { cluster_dns, local: Vec::new() };
        installed.add_local(addresses);
        Ok(Some(installed))
    }

    pub fn add_local(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        for address in addresses {
            let is_new = address != self.cluster_dns && !self.local.contains(&address);
            if is_new && Family::of(address) == self.family() {
                self.local.push(address);
            }
        }
    }

    pub fn family(&self) -> Family {
        Family::of(self.cluster_dns)
    }

    pub fn table(&self) -> Ruleset {
        self.table_with(take)
    }

    /// A table that redirects nothing new, but lets replies and connections that are under way finish.
    pub fn draining_table(&self) -> Ruleset {
        self.table_with(take_nothing_new)
    }

    fn table_with(&self, take: fn(Set, Set, Rule) -> Vec<Rule>) -> Ruleset {
        let family = self.family();
        let (timeout, capacity) = (PROXIED_TIMEOUT, MAX_PROXIED);
        let proxied = Set { name: "proxied", family, key: Key::Connection, timeout, capacity };
        let [node, pods] = Clients::ALL.map(|clients| clients.leases(family));
        let plain = |name, rules| RuleChain { name, attachment: None, rules };
        let hooked = |name, kind, hook, priority, rules| RuleChain {
            name,
            attachment: Some(ChainHook { kind, hook, priority }),
            rules,
        };
        let filter = |name, hook, priority, rules| hooked(name, "filter", hook, priority, rules);
        let to_port_53 =
            [Udp, Tcp].map(|each| vec![port(each, Destination, DNS_PORT), jump(QUERIES)]);
        let chains = vec![
            filter("prerouting", InetHookNumber::PreRouting, BEFORE_RAW, to_port_53.into()),
            plain(QUERIES, self.queries()),
            // The socket match notices a killed server at once, but works only for packets that arrive.
            plain(TAKE, take(proxied, pods, vec![has_socket()])),
            filter(OUTPUT, InetHookNumber::LocalOut, BEFORE_RAW, self.output()),
            plain(NODE_QUERIES, self.take_or_fall_back(NODE_TAKE)),
            plain(NODE_TAKE, take(proxied, node, Vec::new())),
            hooked(
                "masquerading",
                "nat",
                InetHookNumber::PostRouting,
                libc::NF_IP_PRI_NAT_SRC,
                self.masquerading(),
            ),
            filter("postrouting", InetHookNumber::PostRouting, AFTER_SOURCE_NAT, self.replies()),
            filter("input", InetHookNumber::LocalIn, AFTER_SOURCE_NAT, self.replies()),
        ];
        Ruleset { family, sets: vec![proxied, node, pods], chains }
    }

    fn zones(&self) -> impl Iterator<Item = (IpAddr, u16)> {
        self.local.iter().copied().zip(FIRST_ZONE..)
    }

    fn queries(&self) -> Vec<Rule> {
        let mut rules = vec![
            // The output chain has handled the node's own queries.
            vec![from_this_node(), accept()],
            // Force conntrack, since NodeLocal DNSCache's rules would mark these `notrack`, and kube-proxy ignores
            // untracked packets.
            vec![address(Destination, self.cluster_dns), track(), accept()],
        ];
        rules.extend(self.take_or_fall_back(TAKE));
        rules
    }

    /// A packet that [`take`] does not accept goes on to kube-proxy, as a query for the `kube-dns` address.
    fn take_or_fall_back(&self, take: &str) -> Vec<Rule> {
        let rules = self.zones().flat_map(|(local, zone)| {
            let (asked, fallback) =
                (address(Destination, local), set_address(Destination, self.cluster_dns));
            [
                vec![asked.clone(), destination_is_local(), jump(take)],
                vec![asked, fallback, set_original_zone(zone), accept()],
            ]
        });
        rules.collect()
    }

    /// Each rule begins with its address, for [`Self::installed`].
    fn output(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        for protocol in [Udp, Tcp] {
            let dns = |side, ip| [address(side, ip), port(protocol, side, DNS_PORT)].concat();
            // The server's queries must reach CoreDNS, even past the rules and address that NodeLocal DNSCache left.
            rules.push(vec![dns(Destination, self.cluster_dns), track()]);
            for &local in &self.local {
                rules.push(vec![dns(Source, local), notrack()]);
                rules.push(vec![dns(Destination, local), jump(NODE_QUERIES)]);
            }
        }
        for &local in &self.local {
            rules.extend(Clients::ALL.map(|clients| {
                vec![
                    address(Destination, local),
                    port(Udp, Destination, LEASE_PORT),
                    udp_payload_size(clients.renewal().len() as u16),
                    clients.leases(self.family()).update(),
                    drop(),
                ]
            }));
        }
        rules
    }

    /// The node's query to a local address has that address as its source too, to which CoreDNS on another node could
    /// not reply.
    fn masquerading(&self) -> Vec<Rule> {
        let rule = |(local, zone)| vec![address(Source, local), original_zone(zone), masquerade()];
        // NodeLocal DNSCache may have put the `kube-dns` address on the node.
        self.zones()
            .map(rule)
            .chain([vec![address(Source, self.cluster_dns), masquerade()]])
            .collect()
    }

    /// CoreDNS's reply must seem to come from the address that was asked.
    fn replies(&self) -> Vec<Rule> {
        let rules = self.zones().flat_map(|(local, zone)| {
            [Udp, Tcp].map(|protocol| {
                vec![
                    address(Source, self.cluster_dns),
                    port(protocol, Source, DNS_PORT),
                    original_zone(zone),
                    set_address(Source, local),
                ]
            })
        });
        rules.collect()
    }
}

/// Accepts a packet that is for the server's socket, and returns the others. `is_open` must hold besides the lease.
///
/// A TCP connection stays where it began. The server's listener would reset a connection to CoreDNS, so those are
/// remembered in `proxied`.
fn take(proxied: Set, leases: Set, is_open: Rule) -> Vec<Rule> {
    let is_open = is_open.concat();
    vec![
        // The client reuses a port for a new connection, which goes to the server.
        vec![tcp_syn(true), leases.contains(), is_open.clone(), proxied.delete()],
        vec![proxied.contains(), proxied.update(), return_to_caller()],
        vec![leases.contains(), is_open.clone(), notrack(), accept()],
        vec![tcp_syn(false), is_open, notrack(), accept()],
        vec![proxied.update()],
    ]
}

/// Replaces [`take`] while draining. What it accepts goes where it would without this table.
fn take_nothing_new(proxied: Set, _: Set, _: Rule) -> Vec<Rule> {
    vec![
        vec![tcp_syn(true), proxied.delete()],
        vec![proxied.contains(), return_to_caller()],
        vec![accept()],
    ]
}
