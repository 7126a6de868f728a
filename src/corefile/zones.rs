//! Zone arguments.

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use ipnet::IpNet;

use super::{Node, Problem};
use crate::wire::{Name, NameRef};

/// Up to this many, to compare each zone is quicker than to hash each ancestor of a name.
const FEW: usize = 6;

/// A set of zones, with everything below them. It keeps their order.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Zones(IndexSet<Name, RandomState>);

impl FromIterator<Name> for Zones {
    fn from_iter<I: IntoIterator<Item = Name>>(zones: I) -> Self {
        Self(zones.into_iter().collect())
    }
}

impl Zones {
    pub fn everything() -> Self {
        Self::from_iter([Name::root()])
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Name> {
        self.0.iter()
    }

    pub fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn only(&self) -> Option<NameRef<'_>> {
        self.0.first().filter(|_| self.0.len() == 1).map(Name::view)
    }

    #[inline]
    pub fn contains(&self, name: NameRef<'_>) -> bool {
        self.closest(name).is_some()
    }

    /// The longest zone that holds `name`, and its index.
    #[inline]
    pub fn closest(&self, name: NameRef<'_>) -> Option<(usize, NameRef<'_>)> {
        if self.0.len() > FEW {
            let found = name.ancestry().find_map(|ancestor| self.0.get_full(ancestor.wire()));
            return found.map(|(index, zone)| (index, zone.view()));
        }
        let zones = self.0.iter().map(Name::view).enumerate();
        zones.filter(|(_, zone)| name.is_within(*zone)).max_by_key(|(_, zone)| zone.wire().len())
    }

    /// The zones that lie in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        let ours = self.iter().filter(|zone| other.contains(zone.view()));
        ours.chain(other.iter().filter(|zone| self.contains(zone.view()))).cloned().collect()
    }

    /// Parses the zones of an option such as `fallthrough [ZONES...]`, where none means all.
    pub fn of_option(option: &Node) -> Result<Self, Problem> {
        Self::parse(option, &option.arguments(), &Self::everything())
    }

    /// `default` stands in if there are no arguments.
    pub fn parse(node: &Node, texts: &[&str], default: &Self) -> Result<Self, Problem> {
        if texts.is_empty() {
            return node.count_zones(default.0.len()).map(|()| default.clone());
        }
        let mut zones = Self::default();
        for text in texts {
            let names = zone_names(text).map_err(|cause| node.error(cause))?;
            node.count_zones(names.len())?;
            zones.0.extend(names);
        }
        Ok(zones)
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
