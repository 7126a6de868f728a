//! `rewrite edns0`: rules for a query's EDNS options.

use std::net::IpAddr;

use data_encoding::HEXLOWER_PERMISSIVE;
use ipnet::IpNet;

use super::{Edit, Rewritten};
use crate::chain::Driver;
use crate::corefile::{Node, Problem};
use crate::wire::{Lookup, OptionCode};

const MAX_DATA: usize = 1024;
const VARIABLES: [(&str, Value); 7] = [
    ("{qname}", Value::Name),
    ("{qtype}", Value::Type),
    ("{client_ip}", Value::ClientIp),
    ("{client_port}", Value::ClientPort),
    ("{protocol}", Value::Protocol),
    ("{server_ip}", Value::ServerIp),
    ("{server_port}", Value::ServerPort),
];

#[derive(Debug, Clone, PartialEq)]
pub(super) struct OptionRule {
    code: OptionCode,
    action: Action,
    value: Value,
    /// Whether the option in the reply is restored to what the client sent.
    reverts: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Action {
    Set,
    Append,
    Replace,
    Unset,
}

#[derive(Debug, Clone, PartialEq)]
enum Value {
    Constant(Vec<u8>),
    /// An ECS option for the client's address, with these prefix lengths.
    Subnet {
        ipv4: u8,
        ipv6: u8,
    },
    Name,
    Type,
    ClientIp,
    ClientPort,
    Protocol,
    ServerIp,
    ServerPort,
}

impl OptionRule {
    /// `words` follow `edns0`.
    pub fn parse(node: &Node, words: &[&str]) -> Result<Self, Problem> {
        let usage = || {
            node.usage("edns0 local|nsid|subnet set|append|replace|unset [CODE DATA|IPV4_BITS IPV6_BITS] [revert]")
        };
        let without_revert = words.strip_suffix(&["revert"]);
        let [kind, action, rest @ ..] = without_revert.unwrap_or(words) else {
            return Err(usage());
        };
        let action = match &*action.to_ascii_lowercase() {
            "set" => Action::Set,
            "append" => Action::Append,
            "replace" => Action::Replace,
            "unset" => Action::Unset,
            _ => return Err(usage()),
        };
        let empty = Value::Constant(Vec::new());
        let (code, value) = match (&*kind.to_ascii_lowercase(), action, rest) {
            ("nsid", _, []) => (OptionCode::NSID, empty),
            ("subnet", Action::Unset, []) => (OptionCode::CLIENT_SUBNET, empty),
            ("local", Action::Unset, [code]) => (parse_code(node, code)?, empty),
            (_, Action::Unset, _) => return Err(usage()),
            ("subnet", _, [ipv4, ipv6]) => {
                let (ipv4, ipv6) = (node.number(ipv4, 0..=32)?, node.number(ipv6, 0..=128)?);
                (OptionCode::CLIENT_SUBNET, Value::Subnet { ipv4, ipv6 })
            }
            ("local", _, [code, data]) => (parse_code(node, code)?, parse_value(node, data)?),
            _ => return Err(usage()),
        };
        if code.is_hop_by_hop() && action != Action::Unset {
            return Err(
                node.error(format!("option {} is for one hop, and is never sent on", code.0))
            );
        }
        // A reply must have the subnet of its query, or none (RFC 7871 section 7.2.1).
        let reverts = without_revert.is_some() || code == OptionCode::CLIENT_SUBNET;
        Ok(Self { code, action, value, reverts })
    }

    /// Returns whether the rule matched.
    pub fn apply(&self, new: &mut Rewritten, asked: &Lookup<'_>, driver: &Driver<'_>) -> bool {
        let options = new.options.as_deref().or(asked.edns.map(|edns| edns.options));
        let options = || OptionCode::split(options.unwrap_or_default());
        let old = options().find(|option| self.code.starts(option));
        // As in CoreDNS, `append` repeats an option only with constant data.
        let is_constant = matches!(self.value, Value::Constant(_));
        match (self.action, old) {
            (Action::Replace, None) => return false,
            (Action::Append, Some(_)) if !is_constant => return false,
            (Action::Unset, None) => return true,
            _ => {}
        }
        let stays = |option: &&[u8]| self.action == Action::Append || !self.code.starts(option);
        let mut changed: Vec<u8> = options().filter(stays).flatten().copied().collect();
        if self.action != Action::Unset {
            self.code.append(&self.data(new, driver), &mut changed);
        }
        let sent = old.map(|option| option[4..].to_vec());
        new.edits.extend(self.reverts.then_some(Edit::Option { code: self.code, sent }));
        new.options = Some(changed);
        true
    }

    fn data(&self, lookup: &Rewritten, driver: &Driver<'_>) -> Vec<u8> {
        let (arrival, client) = (driver.arrival, driver.arrival.client_ip());
        match self.value {
            Value::Constant(ref data) => data.clone(),
            // RFC 7871 section 6.
            Value::Subnet { ipv4, ipv6 } => {
                let (family, bits) = if client.is_ipv4() { (1, ipv4) } else { (2, ipv6) };
                let network = octets(IpNet::new_assert(client, bits).network());
                [&[0, family, bits, 0], &network[..bits.div_ceil(8).into()]].concat()
            }
            Value::Name => lookup.name.clone().into(),
            Value::Type => lookup.record_type.0.to_be_bytes().into(),
            Value::ClientIp => octets(client),
            Value::ClientPort => arrival.client.port().to_be_bytes().into(),
            Value::Protocol => arrival.protocol.as_str().into(),
            Value::ServerIp => octets(arrival.local.to_canonical()),
            Value::ServerPort => driver.route.port.to_be_bytes().into(),
        }
    }

    pub fn depends_on_client(&self) -> bool {
        !matches!(self.value, Value::Constant(_) | Value::Name | Value::Type | Value::ServerPort)
    }

    pub fn differs_for_each_query(&self) -> bool {
        self.value == Value::ClientPort
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn parse_code(node: &Node, text: &str) -> Result<OptionCode, Problem> {
    let code = text.strip_prefix("0x").map_or(text.parse(), |hex| u16::from_str_radix(hex, 16));
    code.map(OptionCode).map_err(|_| node.error(format!("`{text}` is not a code such as 0xffee")))
}

fn parse_value(node: &Node, text: &str) -> Result<Value, Problem> {
    if text.starts_with('{') && text.ends_with('}') {
        let known = VARIABLES.map(|(name, _)| name).join(", ");
        let found = VARIABLES.into_iter().find(|(name, _)| *name == text);
        return Ok(found.ok_or_else(|| node.error(format!("`{text}` is not one of {known}")))?.1);
    }
    let hex = text.strip_prefix("0x").map(|digits| HEXLOWER_PERMISSIVE.decode(digits.as_bytes()));
    let data = hex.map_or(Some(text.into()), Result::ok).filter(|data| data.len() <= MAX_DATA);
    let expected = format!("expected text, or `0x` and pairs of digits, of up to {MAX_DATA} bytes");
    data.map(Value::Constant).ok_or_else(|| node.error(expected))
}
