//! Zone arguments.

use ipnet::IpNet;

use super::{Node, Problem};
use crate::wire::{Name, NameRef};

/// A set of zones, with everything below them.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Zones(pub Vec<Name>);

impl Zones {
    pub fn everything() -> Self {
        Self(vec![Name::root()])
    }

    #[inline]
    pub fn contains(&self, name: NameRef<'_>) -> bool {
        self.0.iter().any(|zone| name.is_within(zone.view()))
    }

    /// The longest zone that holds `name`.
    pub fn closest(&self, name: NameRef<'_>) -> Option<&Name> {
        let holders = self.0.iter().filter(|zone| name.is_within(zone.view()));
        holders.max_by_key(|zone| zone.view().wire().len())
    }

    /// Adds the zones of an option such as `fallthrough [ZONES...]`, where none means all.
    pub fn extend_from(&mut self, option: &Node) -> Result<(), Problem> {
        self.0.extend(Self::parse(option, &option.arguments(), &Self::everything())?.0);
        Ok(())
    }

    /// The zones that lie in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        let ours = self.0.iter().filter(|zone| other.contains(zone.view()));
        let theirs =
            other.0.iter().filter(|zone| self.contains(zone.view()) && !self.0.contains(zone));
        Self(ours.chain(theirs).cloned().collect())
    }

    /// `default` stands in if there are no arguments.
    pub fn parse(node: &Node, texts: &[&str], default: &Self) -> Result<Self, Problem> {
        if texts.is_empty() {
            return Ok(default.clone());
        }
        let mut zones = Vec::new();
        for text in texts {
            zones.extend(zone_names(text).map_err(|cause| node.error(cause))?);
        }
        Ok(Self(zones))
    }
}

/// A name, or the reverse zones that cover a CIDR.
pub fn zone_names(text: &str) -> Result<Vec<Name>, String> {
    // CoreDNS ignores a scheme and a port here.
    let text = text.strip_prefix("dns://").unwrap_or(text);
    let with_port = text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let text = with_port.map_or(text, |(zone, _)| zone);
    if let Ok(network) = text.parse::<IpNet>() {
        return Ok(reverse_zones(network));
    }
    if text.ends_with(".*") {
        return Err(format!(
            "`{text}` is a prefix pattern, which only `hosts` and `endpoints` take; use a zone here"
        ));
    }
    let zone = text.strip_prefix("*.").unwrap_or(text);
    match zone.parse::<Name>() {
        Ok(name) if name.view().is_wildcard() => {
            Err(format!("`{text}` is not a zone; the root zone is `.`"))
        }
        Ok(name) if zone.contains('/') && !name.view().is_reverse() => {
            Err(format!("`{text}` is not a zone or a CIDR"))
        }
        Ok(name) => Ok(vec![name]),
        Err(error) => Err(format!("`{text}` is not a zone: {error}")),
    }
}

/// A prefix that ends inside a label becomes one zone for each value of that label.
fn reverse_zones(network: IpNet) -> Vec<Name> {
    let label_bits = if network.addr().is_ipv4() { 8 } else { 4 };
    let prefix = network.prefix_len().next_multiple_of(label_bits);
    let host_labels = usize::from((network.max_prefix_len() - prefix) / label_bits);
    let zone = |subnet: IpNet| {
        Some(Name::reverse(subnet.network()).view().ancestry().nth(host_labels)?.to_name())
    };
    network.subnets(prefix).into_iter().flatten().filter_map(zone).collect()
}
