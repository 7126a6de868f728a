//! What the network interfaces of a pod, and of the node, say about them.

use std::collections::BTreeSet;
use std::io;

use rtnetlink::packet_route::address::{AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{
    InfoData, InfoIpVlan, InfoKind, IpVlanMode, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::net::netdevice;
use socket2::{Domain, Socket, Type};

use super::netlink::Netlink;

#[derive(Default)]
pub struct NetDevice {
    pub index: u32,
    name: String,
    is_ethernet: bool,
    kind: Option<InfoKind>,
    /// The index of its other end, or of the interface below it.
    peer: Option<u32>,
    /// Whether `peer` is in another network namespace.
    has_peer_outside: bool,
    /// Whether it belongs to a bridge or a bond, and so needs no address.
    pub is_port: bool,
    /// In this mode, ipvlan gives a pod its packets without showing them to the interface's programs.
    pub is_ipvlan_l3s: bool,
}

pub fn list(netlink: &Netlink) -> io::Result<Vec<NetDevice>> {
    let messages = netlink.list(RouteNetlinkMessage::GetLink(LinkMessage::default()))?;
    let links = messages.into_iter().filter_map(|message| match message {
        RouteNetlinkMessage::NewLink(link) => Some(NetDevice::from(link)),
        _ => None,
    });
    Ok(links.collect())
}

/// The indexes of the interfaces that have an IP address, other than the link-local one that the kernel adds.
pub fn with_addresses(netlink: &Netlink) -> io::Result<BTreeSet<u32>> {
    let messages = netlink.list(RouteNetlinkMessage::GetAddress(AddressMessage::default()))?;
    let addresses = messages.into_iter().filter_map(|message| match message {
        RouteNetlinkMessage::NewAddress(address) => Some(address.header),
        _ => None,
    });
    let assigned =
        addresses.filter(|it| (it.family, it.scope) != (AddressFamily::Inet6, AddressScope::Link));
    Ok(assigned.map(|it| it.index).collect())
}

impl From<LinkMessage> for NetDevice {
    fn from(LinkMessage { header, attributes, .. }: LinkMessage) -> Self {
        let is_ethernet = header.link_layer_type == LinkLayerType::Ether;
        let mut link = Self { index: header.index, is_ethernet, ..Self::default() };
        for attribute in attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Link(peer) => link.peer = Some(peer),
                LinkAttribute::LinkNetNsId(_) => link.has_peer_outside = true,
                LinkAttribute::Controller(_) => link.is_port = true,
                LinkAttribute::LinkInfo(all) => all.into_iter().for_each(|it| link.add(it)),
                _ => {}
            }
        }
        link
    }
}

impl NetDevice {
    fn add(&mut self, info: LinkInfo) {
        match info {
            LinkInfo::Kind(kind) => self.kind = Some(kind),
            LinkInfo::Data(InfoData::IpVlan(settings)) => {
                self.is_ipvlan_l3s = settings.contains(&InfoIpVlan::Mode(IpVlanMode::L3S));
            }
            _ => {}
        }
    }

    fn is_one_of_a_pair(&self) -> bool {
        matches!(self.kind, Some(InfoKind::Veth | InfoKind::Netkit))
    }

    /// Whether this interface of a pod leads out of the pod. A network card that was moved into the pod has no kind.
    pub fn leads_out(&self) -> bool {
        self.is_ethernet && (self.has_peer_outside || self.kind.is_none())
    }

    /// Whether this interface of the node leads to a pod. The uplink of a node that is a container is a veth too, and
    /// so is Cilium's interface for health probes.
    pub fn leads_to_pod(&self) -> bool {
        let is_for_node = self.name.starts_with("eth") || self.name == "lxc_health";
        self.is_one_of_a_pair() && self.has_peer_outside && !is_for_node
    }

    /// What `status` calls a pod's interface: a veth by the name of the node's end. To be called in the node's namespace.
    pub fn label(&self) -> String {
        let node_end = self.peer.filter(|_| self.is_one_of_a_pair()).and_then(|peer| {
            netdevice::index_to_name(Socket::new(Domain::UNIX, Type::DGRAM, None).ok()?, peer).ok()
        });
        node_end.unwrap_or_else(|| self.name.clone())
    }
}
