//! Delivers marked packets for the `kube-dns` address to this node, though no interface has it.
//!
//! The packet rules mark only what our socket will take, so these routes affect nothing else, even
//! with a wrong address. The node's own queries are not marked, and go on to kube-proxy.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use futures_util::TryStreamExt;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{RouteMessage, RouteScope, RouteType};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{Handle, IpVersion, RouteMessageBuilder};
use rustix::io::Errno;

use super::Family;
use super::error::changed;
use super::netlink::{LOOPBACK, find_link, to_io};

/// One bit of the packet mark, below those of kube-proxy and the common network plugins.
pub const MARK: u32 = 0x20;
pub const TABLE: u32 = 5353;
/// Ahead of the rules that network plugins add for their pods.
const PRIORITY: u32 = 53;

pub struct Routing(pub Handle);

impl Routing {
    /// `ip route add local default dev lo table TABLE`. Whether it was missing.
    pub async fn add_route(&self, family: Family) -> io::Result<bool> {
        let result = self.0.route().add(local_route(family)?).execute().await;
        changed(result.map_err(to_io), &[Errno::EXIST])
    }

    /// `ip rule add to ADDRESS fwmark MARK/MARK lookup TABLE`. Whether it was missing.
    pub async fn add_rule(&self, address: IpAddr) -> io::Result<bool> {
        let family = Family::of(address);
        let request = self.0.rule().add().action(RuleAction::ToTable).table_id(TABLE);
        let mut request = request.priority(PRIORITY).fw_mark(MARK);
        let rule = request.message_mut();
        rule.header.dst_len = 8 * family.address_bytes();
        rule.header.family = match family {
            Family::V4 => AddressFamily::Inet,
            Family::V6 => AddressFamily::Inet6,
        };
        rule.attributes.extend([RuleAttribute::Destination(address), RuleAttribute::FwMask(MARK)]);
        changed(request.execute().await.map_err(to_io), &[Errno::EXIST])
    }

    /// Removes the route and every rule, an earlier setting's too. Whether there was any.
    pub async fn remove(&self, family: Family) -> io::Result<bool> {
        let rules = self.rules(family).await?;
        let had_rules = !rules.is_empty();
        for rule in rules {
            self.0.rule().del(rule).execute().await.map_err(to_io)?;
        }
        let result = self.0.route().del(local_route(family)?).execute().await;
        Ok(changed(result.map_err(to_io), &[Errno::SRCH, Errno::NOENT])? || had_rules)
    }

    async fn rules(&self, family: Family) -> io::Result<Vec<RuleMessage>> {
        let version = match family {
            Family::V4 => IpVersion::V4,
            Family::V6 => IpVersion::V6,
        };
        let mut rules: Vec<_> =
            self.0.rule().get(version).execute().try_collect().await.map_err(to_io)?;
        let ours = [RuleAttribute::Table(TABLE), RuleAttribute::FwMark(MARK)];
        rules.retain(|rule| ours.iter().all(|attribute| rule.attributes.contains(attribute)));
        Ok(rules)
    }
}

fn local_route(family: Family) -> io::Result<RouteMessage> {
    fn local<T>(route: RouteMessageBuilder<T>) -> io::Result<RouteMessage> {
        let route = route.kind(RouteType::Local).scope(RouteScope::Host).table_id(TABLE);
        Ok(route.output_interface(find_link(LOOPBACK)?).build())
    }
    match family {
        Family::V4 => local(RouteMessageBuilder::<Ipv4Addr>::new()),
        Family::V6 => local(RouteMessageBuilder::<Ipv6Addr>::new()),
    }
}
