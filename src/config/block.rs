//! A server block: its zones and ports, and one field for each directive.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr};

use super::scope::zone_names;
use super::syntax::Node;
use super::{
    Acl, CacheSettings, Context, Endpoints, Errors, Forward, Health, Hosts, Located, Location,
    Problem, Problems, QueryLog, Ready, Reload, Scope, Zones, admin, bind, unsupported,
};
use crate::wire::{DEFAULT_DATAGRAM, MAX_DATAGRAM, MIN_DATAGRAM, Name};

pub const DIRECTIVES: &[&str] = &[
    "acl",
    "bind",
    "bufsize",
    "cache",
    "debug",
    "endpoints",
    "errors",
    "forward",
    "health",
    "hosts",
    "loadbalance",
    "log",
    "loop",
    "multisocket",
    "prometheus",
    "ready",
    "reload",
];
const REPEATABLE: &[&str] = &["acl", "bind", "forward", "hosts", "log"];
const MAX_SOCKETS: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BlockKey {
    pub zone: Name,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Block {
    pub at: Location,
    pub keys: Vec<BlockKey>,
    /// The names of the directives that the block has.
    pub directives: BTreeSet<&'static str>,
    /// Whether a directive or option is missing because it failed to parse.
    pub(super) is_incomplete: bool,
    pub acls: Vec<Acl>,
    /// With port 0. Empty for every address.
    pub bind: Vec<Located<SocketAddr>>,
    pub bufsize: Option<u16>,
    pub cache: Option<Located<CacheSettings>>,
    pub debug: bool,
    pub detect_loops: bool,
    pub endpoints: Option<Located<Endpoints>>,
    pub errors: Option<Errors>,
    pub forwards: Vec<Located<Forward>>,
    pub health: Option<Located<Health>>,
    pub hosts: Vec<Located<Hosts>>,
    pub loadbalance: bool,
    pub logs: Vec<QueryLog>,
    /// The inner value is absent for one socket a CPU.
    pub multisocket: Option<Option<usize>>,
    pub prometheus: Option<Located<SocketAddr>>,
    pub ready: Option<Located<Ready>>,
    pub reload: Option<Reload>,
}

impl Block {
    pub fn zones(&self) -> Zones {
        let zones: BTreeSet<_> = self.keys.iter().map(|key| key.zone.clone()).collect();
        Zones(zones.into_iter().collect())
    }

    /// Where a key is served, each with the line that says so.
    pub fn addresses(&self, key: &BlockKey) -> Vec<Located<SocketAddr>> {
        let mut addresses = self.bind.clone();
        if addresses.is_empty() {
            addresses
                .push(Located { value: (Ipv6Addr::UNSPECIFIED, 0).into(), at: self.at.clone() });
        }
        addresses.iter_mut().for_each(|address| address.value.set_port(key.port));
        addresses
    }

    /// [`Self::addresses`] of every key. Keys with one port repeat an address.
    pub fn all_addresses(&self) -> impl Iterator<Item = Located<SocketAddr>> {
        self.keys.iter().flat_map(|key| self.addresses(key))
    }

    pub fn addresses_match(&self, other: &Self) -> bool {
        self.bind
            .iter()
            .map(|address| address.value)
            .eq(other.bind.iter().map(|address| address.value))
    }

    /// The scope and place of `endpoints` and of each `hosts`, in their order of precedence.
    pub fn scopes(&self) -> impl Iterator<Item = (&Scope, &Location)> {
        let endpoints = self.endpoints.iter().map(|endpoints| (&endpoints.scope, &endpoints.at));
        endpoints.chain(self.hosts.iter().map(|hosts| (&hosts.scope, &hosts.at)))
    }

    pub(super) fn parse(node: &Node, context: &Context<'_>, problems: &mut Problems) -> Self {
        let mut block = Self {
            at: node.at.clone(),
            keys: Vec::new(),
            directives: BTreeSet::new(),
            is_incomplete: false,
            acls: Vec::new(),
            bind: Vec::new(),
            bufsize: None,
            cache: None,
            debug: false,
            detect_loops: false,
            endpoints: None,
            errors: None,
            forwards: Vec::new(),
            health: None,
            hosts: Vec::new(),
            loadbalance: false,
            logs: Vec::new(),
            multisocket: None,
            prometheus: None,
            ready: None,
            reload: None,
        };
        if node.body.is_none() || DIRECTIVES.contains(&node.name()) {
            problems.add(node.at.error(format!(
                "`{}` stands outside a server block such as `.:1053 {{ ... }}`",
                node.name()
            )));
            return block;
        }
        let mut keys = node
            .words
            .iter()
            .flat_map(|word| word.split(','))
            .filter(|text| !text.is_empty())
            .peekable();
        if keys.peek().is_none() {
            problems.add(node.at.error("this server block has no zone"));
        }
        for text in keys {
            let keys =
                BlockKey::parse(text, context.default_port).map_err(|cause| node.at.error(cause));
            block.keys.extend(problems.keep(keys).unwrap_or_default());
        }
        let zones = block.zones();
        let mut own = Problems::default();
        for directive in node.children() {
            let result = block.apply(directive, &zones, &mut own);
            own.keep(result);
        }
        block.is_incomplete = own.has_errors();
        own.iter().for_each(|problem| problems.add(problem.clone()));
        block
    }

    fn apply(
        &mut self,
        node: &Node,
        zones: &Zones,
        problems: &mut Problems,
    ) -> Result<(), Problem> {
        fn located<T>(node: &Node, value: T) -> Located<T> {
            Located { value, at: node.at.clone() }
        }
        let name = *DIRECTIVES
            .iter()
            .find(|name| **name == node.name())
            .ok_or_else(|| unsupported::explain(node))?;
        if !self.directives.insert(name) && !REPEATABLE.contains(&name) {
            return Err(node.error("it may stand only once in a server block"));
        }
        let optional = |usage| node.no_options().and_then(|()| node.optional(usage));
        match name {
            "acl" => self.acls.push(Acl::parse(node, zones, problems)?),
            "bind" => {
                for address in bind::parse(node, problems)? {
                    if self.bind.iter().all(|bound| bound.value != address) {
                        self.bind.push(located(node, address));
                    }
                }
            }
            "bufsize" => {
                let size = optional("[SIZE]")?
                    .map(|size| node.number(size, MIN_DATAGRAM..=MAX_DATAGRAM as u16));
                self.bufsize = Some(size.transpose()?.unwrap_or(DEFAULT_DATAGRAM));
            }
            "cache" => {
                self.cache = Some(located(node, CacheSettings::parse(node, zones, problems)?))
            }
            "debug" => self.debug = node.no_options().and_then(|()| node.flag())?,
            "endpoints" => {
                self.endpoints = Some(located(node, Endpoints::parse(node, zones, problems)?))
            }
            "errors" => self.errors = Some(Errors::parse(node, problems)?),
            "forward" => self.forwards.push(located(node, Forward::parse(node, problems)?)),
            "health" => self.health = Some(located(node, Health::parse(node, problems)?)),
            "hosts" => self.hosts.push(located(node, Hosts::parse(node, zones, problems)?)),
            "loadbalance" => match optional("[round_robin]")? {
                None | Some("round_robin") => self.loadbalance = true,
                Some(_) => return Err(node.usage("[round_robin]")),
            },
            "log" => self.logs.push(QueryLog::parse(node, problems)?),
            "loop" => self.detect_loops = node.no_options().and_then(|()| node.flag())?,
            "multisocket" => {
                self.multisocket = Some(
                    optional("[N]")?
                        .map(|count| node.number(count, 1..=MAX_SOCKETS))
                        .transpose()?,
                );
            }
            "prometheus" => self.prometheus = Some(located(node, admin::prometheus(node)?)),
            "ready" => self.ready = Some(located(node, Ready::parse(node, problems)?)),
            "reload" => self.reload = Some(Reload::parse(node)?),
            _ => unreachable!("`{name}` is listed but has no parser"),
        }
        Ok(())
    }
}

impl BlockKey {
    /// `[dns://]ZONE[:PORT]`. A CIDR may stand for several zones.
    fn parse(text: &str, default_port: u16) -> Result<Vec<Self>, String> {
        let rest = match text.split_once("://") {
            None => text,
            Some(("dns", rest)) => rest,
            Some((scheme, _)) => {
                return Err(format!(
                    "cannot listen on {scheme}://; only plain DNS (dns://) is served"
                ));
            }
        };
        if rest.ends_with('{') {
            return Err("`{` needs a space before it".into());
        }
        let (zone, port) = match rest.rsplit_once(':') {
            Some((zone, port)) if !port.contains('/') => {
                let number = port.parse().ok().filter(|port| *port != 0);
                (zone, number.ok_or_else(|| format!("`{port}` is not a port from 1 to 65535"))?)
            }
            _ => (rest, default_port),
        };
        if zone.parse::<std::net::IpAddr>().is_ok() {
            return Err(format!(
                "`{zone}` is an address, not a zone; to listen on it, put `bind {zone}` in the block"
            ));
        }
        let zones = zone_names(if zone.is_empty() { "." } else { zone })?;
        Ok(zones.into_iter().map(|zone| Self { zone, port }).collect())
    }
}

impl std::fmt::Display for BlockKey {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}:{}", self.zone, self.port)
    }
}

impl std::fmt::Display for Block {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let keys: Vec<_> = self.keys.iter().map(ToString::to_string).collect();
        write!(out, "{} ({})", keys.join(" "), self.at)
    }
}
