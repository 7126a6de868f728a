//! The packet rules. They never change: each query is ours if our socket exists at that moment.
//! So a server that dies leaves nothing to clean up, and the next query goes to CoreDNS.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::nftables::statement::Protocol::{Tcp, Udp};
use super::nftables::statement::Side::{Destination, Source};
use super::nftables::statement::{
    ConnectionSet, accept, add_mark, address, destination_is_local, from_this_node, jump, notrack,
    original_zone, port, return_to_caller, set_address, set_original_zone, socket_is_transparent,
    tcp_syn, track,
};
use super::nftables::{self, Attachment, Chain, InetHookNumber, Rule, Set, Table};
use super::{DNS_PORT, Family, routing};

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
const OUTPUT: &str = "output";

/// The addresses of one family.
pub struct Interception {
    /// The `kube-dns` Service's address, which is on no interface.
    pub cluster_dns: IpAddr,
    /// Our own addresses, which fall back to it.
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

    pub fn table(&self) -> Table {
        self.table_with(take)
    }

    /// It redirects nothing new, but lets replies and connections that are under way finish.
    pub fn draining_table(&self) -> Table {
        self.table_with(take_nothing_new)
    }

    fn table_with(&self, take: fn(ConnectionSet) -> Vec<Rule>) -> Table {
        let proxied = ConnectionSet { name: "proxied", family: self.family() };
        let hooked = |name, hook, priority, rules| Chain {
            name,
            attachment: Some(Attachment { hook, priority }),
            rules,
        };
        let to_port_53 =
            [Udp, Tcp].map(|each| vec![port(each, Destination, DNS_PORT), jump(QUERIES)]);
        let chains = vec![
            hooked("prerouting", InetHookNumber::PreRouting, BEFORE_RAW, to_port_53.into()),
            Chain { name: QUERIES, attachment: None, rules: self.queries() },
            Chain { name: TAKE, attachment: None, rules: take(proxied) },
            hooked(OUTPUT, InetHookNumber::LocalOut, BEFORE_RAW, self.output()),
            hooked(
                "postrouting",
                InetHookNumber::PostRouting,
                AFTER_SOURCE_NAT,
                self.postrouting(),
            ),
        ];
        let set = Set { connections: proxied, timeout: PROXIED_TIMEOUT, capacity: MAX_PROXIED };
        Table { family: self.family(), set, chains }
    }

    fn zones(&self) -> impl Iterator<Item = (IpAddr, u16)> {
        self.local.iter().copied().zip(FIRST_ZONE..)
    }

    /// A packet that [`take`] does not accept goes on to kube-proxy, as a query for the `kube-dns` address.
    fn queries(&self) -> Vec<Rule> {
        let mut rules = vec![
            // These are routed already, so they cannot be sent elsewhere.
            vec![from_this_node(), accept()],
            vec![address(Destination, self.cluster_dns), jump(TAKE)],
            // kube-proxy ignores untracked packets, which NodeLocal DNSCache's rules would make of these.
            vec![address(Destination, self.cluster_dns), track(), accept()],
        ];
        for (local, zone) in self.zones() {
            rules.push(vec![address(Destination, local), destination_is_local(true), jump(TAKE)]);
            rules.push(vec![
                address(Destination, local),
                set_address(Destination, self.cluster_dns),
                set_original_zone(zone),
                accept(),
            ]);
        }
        rules
    }

    /// Each rule begins with its address, for [`Self::installed`].
    fn output(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        for protocol in [Udp, Tcp] {
            let dns = |side, ip| [address(side, ip), port(protocol, side, DNS_PORT)].concat();
            rules.push(vec![dns(Source, self.cluster_dns), notrack()]);
            // Our own queries must reach CoreDNS, even past rules that NodeLocal DNSCache left behind.
            rules.push(vec![
                dns(Destination, self.cluster_dns),
                destination_is_local(false),
                track(),
            ]);
            for &local in &self.local {
                rules.extend([Source, Destination].map(|side| vec![dns(side, local), notrack()]));
            }
        }
        rules
    }

    /// CoreDNS's reply must seem to come from the address that was asked.
    fn postrouting(&self) -> Vec<Rule> {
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

/// Accepts a packet that our socket will take, and returns the others.
///
/// A TCP connection stays where it began. Our listener would match a packet of a connection to
/// CoreDNS, and reset it, so those connections are remembered in `proxied`.
fn take(proxied: ConnectionSet) -> Vec<Rule> {
    vec![
        // The client uses the same port again, for a connection that is ours.
        vec![tcp_syn(true), socket_is_transparent(true), proxied.delete()],
        vec![proxied.contains(), proxied.update(), return_to_caller()],
        vec![socket_is_transparent(true), notrack(), add_mark(routing::MARK), accept()],
        // Another server on this node had the connection before these rules came.
        vec![tcp_syn(false), socket_is_transparent(false), accept()],
        vec![proxied.update()],
    ]
}

/// In place of [`take`]. What it accepts unmarked goes where it would without our table.
fn take_nothing_new(proxied: ConnectionSet) -> Vec<Rule> {
    vec![
        vec![tcp_syn(true), proxied.delete()],
        vec![proxied.contains(), return_to_caller()],
        vec![tcp_syn(false), socket_is_transparent(true), notrack(), add_mark(routing::MARK)],
        vec![accept()],
    ]
}
