//! The sidecar-dns nftables table. It is written by netlink, because the image has no `nft`.

mod socket;
pub mod statement;

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use netlink_packet_netfilter::NetfilterProtoFamily;
pub use netlink_packet_netfilter::nftables::InetHookNumber;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute,
    SetDescription, SetFlags, SetMessage, TableAttribute, TableMessage,
};
use rustix::io::Errno;
use socket::Ending;
use statement::Statement;

use super::Family;
use super::error::changed;

pub const TABLE: &str = "sidecar-dns";

pub struct Ruleset {
    pub family: Family,
    pub sets: Vec<Set>,
    pub chains: Vec<RuleChain>,
}

/// A dynamic set: rules add its elements, and each expires after `timeout`.
#[derive(Clone, Copy)]
pub struct Set {
    pub name: &'static str,
    pub family: Family,
    pub key: Key,
    pub timeout: Duration,
    pub capacity: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Key {
    /// `ip daddr`
    Destination,
    /// `ip saddr . ip daddr . tcp sport`, for TCP connections to one port.
    Connection,
}

pub struct RuleChain {
    pub name: &'static str,
    /// Absent for a chain that is jumped to.
    pub attachment: Option<ChainHook>,
    pub rules: Vec<Rule>,
}

pub struct ChainHook {
    /// `filter` or `nat`.
    pub kind: &'static str,
    pub hook: InetHookNumber,
    pub priority: i32,
}

pub type Rule = Vec<Statement>;

/// The kernel's number for a rule. Within a table, none is used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RuleHandle(u64);

impl Ruleset {
    /// Whether the kernel would take the table. It changes nothing.
    pub fn check(&self) -> io::Result<()> {
        socket::transact(self.family.into(), self.changes(), Ending::Abort)
    }

    /// Replaces the rules in one step. Chains and sets stay, so that no packet misses them.
    pub fn write(&self) -> io::Result<()> {
        socket::transact(self.family.into(), self.changes(), Ending::Commit)
    }

    fn changes(&self) -> Vec<NfTablesMessage> {
        let mut changes =
            vec![NfTablesMessage::NewTable(our_table()), NfTablesMessage::DeleteRule(our_rules())];
        changes.extend(self.sets.iter().zip(1..).map(|(set, id)| set.create(id)));
        changes.extend(self.chains.iter().map(RuleChain::create));
        changes.extend(self.chains.iter().flat_map(RuleChain::append_rules));
        changes
    }
}

impl Set {
    fn create(&self, id: u32) -> NfTablesMessage {
        // The key's type matters only to `nft list`. These are nft's type numbers, with six bits for each part of a
        // key.
        let (address, port) = (if self.family == Family::V4 { 7 } else { 8 }, 13);
        let address_length = u32::from(self.family.address_bytes());
        let (key_type, key_length) = match self.key {
            Key::Destination => (address, address_length),
            // Each part of a key fills whole 32-bit registers.
            Key::Connection => (address << 12 | address << 6 | port, 2 * address_length + 4),
        };
        let attributes = vec![
            SetAttribute::Table(TABLE.into()),
            SetAttribute::Name(self.name.into()),
            SetAttribute::Id(id),
            SetAttribute::Flags(SetFlags::Timeout | SetFlags::Eval),
            SetAttribute::KeyType(key_type),
            SetAttribute::KeyLen(key_length),
            SetAttribute::Timeout(self.timeout.as_millis() as u64),
            SetAttribute::Description(vec![SetDescription::Size(self.capacity)]),
        ];
        NfTablesMessage::NewSet(SetMessage { attributes })
    }
}

impl RuleChain {
    fn create(&self) -> NfTablesMessage {
        let mut attributes =
            vec![ChainAttribute::Table(TABLE.into()), ChainAttribute::Name(self.name.into())];
        if let Some(ChainHook { kind, hook, priority }) = self.attachment {
            let hook = vec![Hook::Number(hook.into()), Hook::Priority(priority.cast_unsigned())];
            attributes.extend([ChainAttribute::Type(kind.into()), ChainAttribute::Hook(hook)]);
        }
        NfTablesMessage::NewChain(ChainMessage { attributes })
    }

    fn append_rules(&self) -> impl Iterator<Item = NfTablesMessage> {
        self.rules.iter().map(|rule| {
            let expressions = rule.concat().into_iter().map(Into::into).collect();
            let mut rule = our_rules();
            rule.attributes.push(RuleAttribute::Chain(self.name.into()));
            rule.attributes.push(RuleAttribute::Expressions(expressions));
            NfTablesMessage::NewRule(rule)
        })
    }
}

/// Deletes the table, and returns whether there was one.
pub fn delete_table(family: Family) -> io::Result<bool> {
    let deletion = vec![NfTablesMessage::DeleteTable(our_table())];
    let result = socket::transact(family.into(), deletion, Ending::Commit);
    changed(result, &[Errno::NOENT, Errno::OPNOTSUPP, Errno::PROTONOSUPPORT])
}

/// The rules that the sidecar-dns table has now.
pub fn rule_handles(family: Family) -> io::Result<Vec<RuleHandle>> {
    let attributes = list_rules(family, our_rules())?;
    let handles = attributes.filter_map(|attribute| match attribute {
        RuleAttribute::Handle(handle) => Some(RuleHandle(handle)),
        _ => None,
    });
    Ok(handles.collect())
}

/// For each rule of a chain whose rules all begin with [`statement::address`], that address.
pub fn matched_addresses(family: Family, chain: &str) -> io::Result<Vec<IpAddr>> {
    let mut selection = our_rules();
    selection.attributes.push(RuleAttribute::Chain(chain.into()));
    let addresses = list_rules(family, selection)?.filter_map(|attribute| match attribute {
        RuleAttribute::Expressions(rule) => statement::leading_address(&rule),
        _ => None,
    });
    Ok(addresses.collect())
}

fn list_rules(
    family: Family,
    selection: RuleMessage,
) -> io::Result<impl Iterator<Item = RuleAttribute>> {
    let replies = socket::list(family.into(), NfTablesMessage::GetRule(selection))?;
    Ok(replies.into_iter().flat_map(|reply| match reply {
        NfTablesMessage::NewRule(rule) => rule.attributes,
        _ => Vec::new(),
    }))
}

/// Whether some table's input chain drops what its rules do not accept.
pub fn input_is_dropped_by_default(family: Family) -> io::Result<bool> {
    let drops = ChainAttribute::Policy(libc::NF_DROP as u32);
    let is_input = |attribute: &ChainAttribute| {
        matches!(attribute, ChainAttribute::Hook(parts) if parts.iter().any(|part| {
            matches!(part, Hook::Number(hook) if u32::from(*hook) == libc::NF_INET_LOCAL_IN as u32)
        }))
    };
    let mut chains = Vec::new();
    for family in [family.into(), NetfilterProtoFamily::Inet] {
        let every_chain = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
        chains.extend(socket::list(family, every_chain)?);
    }
    Ok(chains.iter().any(|chain| {
        matches!(chain, NfTablesMessage::NewChain(ChainMessage { attributes })
            if attributes.contains(&drops) && attributes.iter().any(is_input))
    }))
}

fn our_table() -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] }
}

fn our_rules() -> RuleMessage {
    RuleMessage { attributes: vec![RuleAttribute::Table(TABLE.into())] }
}

impl From<Family> for NetfilterProtoFamily {
    fn from(family: Family) -> Self {
        match family {
            Family::V4 => Self::IPv4,
            Family::V6 => Self::IPv6,
        }
    }
}

#[cfg(test)]
mod tests {
    use testbed::namespace::isolated;
    use testbed::process::{command, run};

    use super::*;
    use crate::node::rules::Interception;
    use crate::node::{Error, preflight};

    #[test]
    #[ignore = "needs namespaces nft"]
    fn a_kernel_that_lacks_an_expression_is_found_out_and_left_unchanged() {
        isolated(|| {
            let cluster_dns = [198, 51, 100, 10].into();
            let mut table = Interception { cluster_dns, local: Vec::new() }.table();
            preflight::check_kernel(&table).unwrap();

            table.chains[0].rules.push(vec![vec![statement::other("no-such", [])]]);
            let error = preflight::check_kernel(&table).unwrap_err();
            assert!(matches!(error, Error::Unsupported { .. }), "{error}");
            table.write().unwrap_err();
            assert_eq!(run(command("nft").args(["list", "ruleset"])), "");
        });
    }
}
