//! The `acl` directive.

use std::net::IpAddr;

use ipnet::IpNet;

use super::syntax::Node;
use super::{Problem, Problems, Zones};
use crate::wire::RecordType;

#[derive(Debug, Clone, PartialEq)]
pub struct Acl {
    pub zones: Zones,
    pub policies: Vec<Policy>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Policy {
    pub action: Action,
    /// Absent for every type.
    pub types: Option<Vec<RecordType>>,
    /// Absent for every client.
    pub networks: Option<Vec<IpNet>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allow,
    Block,
    Filter,
    Drop,
}

impl Acl {
    pub(super) fn parse(
        node: &Node,
        block_zones: &Zones,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let mut policies = Vec::new();
        node.each_option(problems, |option| {
            policies.push(Policy::parse(node, option)?);
            Ok(())
        });
        Ok(Self { zones: Zones::parse(node, &node.arguments(), block_zones)?, policies })
    }
}

impl Policy {
    pub fn matches(&self, record_type: RecordType, client: IpAddr) -> bool {
        self.types.as_ref().is_none_or(|types| types.contains(&record_type))
            && self
                .networks
                .as_ref()
                .is_none_or(|networks| networks.iter().any(|network| network.contains(&client)))
    }

    fn parse(node: &Node, option: &Node) -> Result<Self, Problem> {
        let action = match option.name() {
            "allow" => Action::Allow,
            "block" => Action::Block,
            "filter" => Action::Filter,
            "drop" => Action::Drop,
            _ => return Err(node.unknown_option(option, &["allow", "block", "filter", "drop"])),
        };
        let mut policy = Self { action, types: None, networks: None };
        for section in option.arguments().chunk_by(|_, next| !matches!(*next, "type" | "net")) {
            match section {
                ["type" | "net", values @ ..] if values.contains(&"*") => {}
                ["type", types @ ..] if !types.is_empty() => {
                    policy
                        .types
                        .get_or_insert_default()
                        .extend(option.values::<RecordType>(types, "a record type")?);
                }
                ["net", networks @ ..] if !networks.is_empty() => {
                    for text in networks {
                        let single = text.parse::<IpAddr>().map(IpNet::from);
                        let network =
                            single.or_else(|_| option.value(text, "an address or a CIDR"))?;
                        policy.networks.get_or_insert_default().push(network);
                    }
                }
                _ => return Err(option.usage("[type TYPE...] [net CIDR...]")),
            }
        }
        Ok(policy)
    }
}
