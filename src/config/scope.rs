//! Zone arguments.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;

use super::syntax::Node;
use super::{Problem, Problems};
use crate::wire::{Name, NameRef};

/// A set of zones, with everything below them.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Zones(pub Vec<Name>);

impl Zones {
    pub fn everything() -> Self {
        Self(vec![Name::root()])
    }

    pub fn contains(&self, name: NameRef<'_>) -> bool {
        self.0.iter().any(|zone| name.is_within(zone.view()))
    }

    /// The zones that lie in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        let ours = self.0.iter().filter(|zone| other.contains(zone.view()));
        let theirs =
            other.0.iter().filter(|zone| self.contains(zone.view()) && !self.0.contains(zone));
        Self(ours.chain(theirs).cloned().collect())
    }

    /// `default` stands in if there are no arguments.
    pub(super) fn parse(node: &Node, texts: &[&str], default: &Self) -> Result<Self, Problem> {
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
pub(super) fn zone_names(text: &str) -> Result<Vec<Name>, String> {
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

/// A zone argument of `hosts` or `endpoints`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ZonePattern {
    /// Owned: its unknown names are denied.
    Zone(Name),
    /// `api.internal.*` owns nothing, and answers only the names that a source holds.
    Prefix(Name),
}

impl ZonePattern {
    pub fn matches(&self, name: NameRef<'_>) -> bool {
        match self {
            Self::Zone(zone) => name.is_within(zone.view()),
            Self::Prefix(prefix) => name.strip_prefix(prefix.view()).is_some(),
        }
    }

    pub fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let Some(prefix) = text.strip_suffix(".*").or_else(|| text.strip_suffix(".*.")) else {
            return Ok(zone_names(text)?.into_iter().map(Self::Zone).collect());
        };
        match Name::from_str(prefix) {
            Ok(name) if name.view().is_wildcard() || name.view().is_root() => {
                Err(format!("`{text}` is not a prefix pattern such as api.internal.*"))
            }
            Ok(name) => Ok(vec![Self::Prefix(name)]),
            Err(error) => Err(format!("`{text}` is not a prefix pattern: {error}")),
        }
    }
}

impl fmt::Display for ZonePattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Zone(zone) => write!(out, "{zone}"),
            Self::Prefix(prefix) => write!(out, "{prefix}.*"),
        }
    }
}

/// Which names a source answers for, and how.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scope {
    pub patterns: Vec<ZonePattern>,
    /// Where unknown names go on, although the zone is owned.
    pub fallthrough: Zones,
    /// A known name goes on when it is asked for a type other than A, AAAA and PTR.
    pub fallthrough_unsupported: bool,
    pub reverse: bool,
    pub ttl: u32,
}

impl Scope {
    pub(super) fn parse(
        node: &Node,
        texts: &[&str],
        block_zones: &Zones,
        ttl: u32,
        problems: &mut Problems,
    ) -> Self {
        let mut patterns = Vec::new();
        for text in texts {
            let parsed = ZonePattern::parse_all(text).map_err(|cause| node.error(cause));
            patterns.extend(problems.keep(parsed).unwrap_or_default());
        }
        if texts.is_empty() {
            patterns.extend(block_zones.0.iter().cloned().map(ZonePattern::Zone));
        }
        Self {
            patterns,
            fallthrough: Zones::default(),
            fallthrough_unsupported: false,
            reverse: true,
            ttl,
        }
    }

    pub(super) fn set_ttl(&mut self, option: &Node) -> Result<(), Problem> {
        self.ttl = option.number(option.single("SECONDS")?, 1..=65_535)?;
        Ok(())
    }

    pub(super) fn add_fallthrough(&mut self, option: &Node) -> Result<(), Problem> {
        self.fallthrough
            .0
            .extend(Zones::parse(option, &option.arguments(), &Zones::everything())?.0);
        Ok(())
    }

    pub fn covers(&self, name: NameRef<'_>) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(name))
    }

    pub fn zones(&self) -> impl Iterator<Item = &Name> {
        self.patterns.iter().filter_map(|pattern| match pattern {
            ZonePattern::Zone(zone) => Some(zone),
            ZonePattern::Prefix(_) => None,
        })
    }
}
