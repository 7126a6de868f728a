//! Reads CoreDNS's Corefile, to tell whether a zone is plain.
//!
//! In a plain zone, CoreDNS's `kubernetes` plugin gives every answer, the same to each client, and a name appears only
//! with an event that `service_watch` sees. The allowlists below follow CoreDNS 1.13. Any plugin or option that they do
//! not list makes a zone not plain.

use std::time::Duration;

use crate::corefile::{
    Location, Node, Problem, Problems, Zones, expand_foreign, go_duration, zone_names,
};
use crate::wire::{Name, NameRef};

/// The largest Corefile that is read. Real ones are under 2 KiB.
const MAX_SIZE: usize = 64 << 10;
/// Plugins that change no NXDOMAIN. `forward` and `grpc` run after `kubernetes`, which passes on none of its names.
const HARMLESS: &[&str] = &[
    "bind",
    "bufsize",
    "cancel",
    "debug",
    "dns64",
    "dnstap",
    "errors",
    "forward",
    "grpc",
    "health",
    "loadbalance",
    "log",
    "loop",
    "metadata",
    "multisocket",
    "pprof",
    "prometheus",
    "ready",
    "reload",
    "root",
    "timeouts",
    "trace",
];
const HARMLESS_IN_KUBERNETES: &[&str] =
    &["endpoint_pod_names", "namespaces", "noendpoints", "pods", "startup_timeout"];
const HARMLESS_IN_CACHE: &[&str] = &["prefetch", "servfail", "success"];

// CoreDNS's defaults.
const RELOAD_INTERVAL: Duration = Duration::from_secs(30);
const KUBERNETES_TTL: u32 = 5;
const LEAST_CACHE_TTL: u32 = 5;

pub(super) struct Reading {
    /// The longest that a replica takes to apply a changed file. Absent without `reload`.
    pub reload: Option<Duration>,
    pub verdict: Result<Plain, Problem>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Plain {
    /// How long a replica's own cache may keep a negative answer.
    pub denials_last: Duration,
}

/// `file` names the text in problems.
pub(super) fn read(text: &str, file: &str, zones: &Zones) -> Reading {
    let whole = Location::whole_file(file);
    if text.len() > MAX_SIZE {
        let problem = whole.error(format!("the Corefile has more than {} KiB", MAX_SIZE >> 10));
        return Reading { reload: None, verdict: Err(problem) };
    }
    let mut problems = Problems::default();
    let nodes = expand_foreign(text, file, &mut problems);
    let reloads = nodes.iter().flat_map(Node::children).filter(|it| it.name() == "reload");
    let reload = reloads.filter_map(reload_time).max();
    let judge = || {
        problems.first().cloned().map_or(Ok(()), Err)?;
        check_syntax(text, &nodes, &whole)?;
        let blocks = nodes.iter().map(Block::new).collect::<Result<Vec<_>, _>>()?;
        let mut seconds = 0;
        for zone in zones.iter() {
            seconds = seconds.max(judge_zone(&blocks, zone.view(), &whole)?);
        }
        reload.ok_or_else(|| {
            whole.error("without `reload`, a replica may run an earlier Corefile")
        })?;
        Ok(Plain { denials_last: Duration::from_secs(seconds.into()) })
    };
    Reading { reload, verdict: judge() }
}

/// The longest time between two of `reload`'s checks: the interval, plus jitter of up to half of it.
fn reload_time(node: &Node) -> Option<Duration> {
    let interval = node.words.get(1).map_or(Some(RELOAD_INTERVAL), |it| go_duration(it))?;
    Some(interval * 3 / 2)
}

/// Refuses text that CoreDNS would tokenize differently from this parser.
fn check_syntax(text: &str, nodes: &[Node], whole: &Location) -> Result<(), Problem> {
    fn check_braces(node: &Node) -> Result<(), Problem> {
        if node.words.iter().any(|it| it == "{" || it == "}") {
            return Err(node.at.error("a brace stands in quotes"));
        }
        node.children().iter().try_for_each(check_braces)
    }
    if let Some(index) = text.lines().position(|line| line.contains('\r')) {
        let at = Location::line_of(&whole.file, index as u32 + 1, "");
        return Err(at.error("a carriage return stands within the line"));
    }
    nodes.iter().try_for_each(check_braces)
}

struct Block<'a> {
    node: &'a Node,
    keys: Vec<Key<'a>>,
}

struct Key<'a> {
    zone: Name,
    /// The scheme and the port, as they are written. A missing port is whichever a flag of CoreDNS names.
    listener: (&'a str, &'a str),
}

impl<'a> Block<'a> {
    fn new(node: &'a Node) -> Result<Self, Problem> {
        let mut keys = Vec::new();
        for word in &node.words {
            let word = word.strip_suffix(',').unwrap_or(word);
            let (scheme, rest) = word.split_once("://").unwrap_or(("dns", word));
            let with_port = rest.rsplit_once(':').filter(|(_, port)| !port.contains('/'));
            let (zone, port) = with_port.unwrap_or((rest, ""));
            let zones = zones_in(node, &[if zone.is_empty() { "." } else { zone }])?;
            keys.extend(zones.into_iter().map(|zone| Key { zone, listener: (scheme, port) }));
        }
        Ok(Self { node, keys })
    }

    /// With `bind`, a block shares no listener with the others.
    fn is_bound(&self) -> bool {
        self.node.children().iter().any(|it| it.name() == "bind")
    }

    /// The zones in a directive's arguments, which default to the block's.
    fn zones(&self, node: &Node, arguments: &[&str]) -> Result<Vec<Name>, Problem> {
        match arguments {
            [] => {
                node.count_zones(self.keys.len())?;
                Ok(self.keys.iter().map(|key| key.zone.clone()).collect())
            }
            _ => zones_in(node, arguments),
        }
    }
}

fn zones_in(node: &Node, words: &[&str]) -> Result<Vec<Name>, Problem> {
    let mut zones = Vec::new();
    for word in words {
        // A placeholder could stand for any zone.
        let is_literal = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c));
        let names = zone_names(word).ok().filter(|_| is_literal);
        let names =
            names.ok_or_else(|| node.at.error(format!("cannot tell which zone `{word}` is")))?;
        node.count_zones(names.len())?;
        zones.extend(names);
    }
    Ok(zones)
}

fn overlaps(others: &[Name], zone: NameRef<'_>) -> bool {
    others.iter().any(|it| it.view().is_within(zone) || zone.is_within(it.view()))
}

/// Checks that the zone is plain, and returns the seconds for which a replica may cache a negative answer.
fn judge_zone(blocks: &[Block<'_>], zone: NameRef<'_>, whole: &Location) -> Result<u32, Problem> {
    let mut takers = Vec::new();
    for block in blocks {
        for key in &block.keys {
            if zone.is_within(key.zone.view()) {
                takers.push((block, key));
            } else if key.zone.view().is_within(zone) {
                return Err(block.node.at.error(format!("this block serves a part of {zone}")));
            }
        }
    }
    // On one listener, the longest zone takes the query.
    let is_hidden = |block: &Block<'_>, key: &Key<'_>| {
        takers.iter().any(|(other, longer)| {
            longer.listener == key.listener
                && !key.zone.view().is_within(longer.zone.view())
                && !block.is_bound()
                && !other.is_bound()
        })
    };
    if takers.len() > 16 {
        return Err(whole.error(format!("too many blocks serve {zone}")));
    }
    let mut longest = None;
    for (block, _) in takers.iter().filter(|(block, key)| !is_hidden(block, key)) {
        longest = longest.max(Some(judge_block(block, zone)?));
    }
    longest.ok_or_else(|| whole.error(format!("no block serves {zone}")))
}

fn judge_block(block: &Block<'_>, zone: NameRef<'_>) -> Result<u32, Problem> {
    let (mut ttl, mut least_cache_ttl) = (None, None);
    for node in block.node.children() {
        let arguments = node.arguments();
        let is_elsewhere = |skipped: usize| {
            let zones = block.zones(node, arguments.get(skipped..).unwrap_or_default())?;
            Ok::<_, Problem>(!overlaps(&zones, zone))
        };
        match (node.name(), &arguments[..]) {
            ("kubernetes", _) if is_elsewhere(0)? => {}
            ("kubernetes", _) => ttl = Some(judge_kubernetes(block, node, zone)?),
            ("cache", _) => least_cache_ttl = least_cache_ttl.max(judge_cache(node, zone)?),
            ("k8s_external", _) if is_elsewhere(0)? => {}
            ("hosts" | "file", _) if is_elsewhere(1)? => {}
            ("template", _) if is_elsewhere(2)? => {}
            ("rewrite", ["stop" | "continue", rule @ ..] | rule)
                if rewrites_another_name(rule, zone) => {}
            (name, _) if HARMLESS.contains(&name) => {}
            _ => return Err(may_change(node, zone)),
        }
    }
    let lacks =
        || block.node.at.error(format!("this block takes {zone}, but has no `kubernetes` for it"));
    let ttl = ttl.ok_or_else(lacks)?;
    Ok(least_cache_ttl.map_or(0, |least| ttl.max(least)))
}

fn may_change(node: &Node, zone: NameRef<'_>) -> Problem {
    node.at.error(format!("`{}` may change which names exist in {zone}", node.name()))
}

/// Whether the rule matches one exact name, outside the zone.
fn rewrites_another_name(rule: &[&str], zone: NameRef<'_>) -> bool {
    let (["name", "exact", from, _] | ["name", from, _]) = rule else { return false };
    !from.contains('{') && from.parse::<Name>().is_ok_and(|it| !it.view().is_within(zone))
}

/// Checks the options of `kubernetes`, and returns the TTL of its negative answers.
fn judge_kubernetes(block: &Block<'_>, node: &Node, zone: NameRef<'_>) -> Result<u32, Problem> {
    // The plugin parses a name relative to its longest matching zone, so that must be exactly this one.
    let zones = block.zones(node, &node.arguments())?;
    let mut within = zones.iter().map(Name::view).filter(|it| it.is_within(zone)).peekable();
    if within.peek().is_none() || within.any(|it| it != zone) {
        return Err(node
            .at
            .error(format!("`kubernetes` has another zone than {zone} for its names")));
    }
    let mut ttl = KUBERNETES_TTL;
    for option in node.children() {
        match (option.name(), &option.arguments()[..]) {
            ("ttl", [seconds]) => ttl = option.number(seconds, 0..=3600)?,
            ("fallthrough" | "multicluster", zones @ [_, ..])
                if !overlaps(&zones_in(option, zones)?, zone) => {}
            (name, _) if HARMLESS_IN_KUBERNETES.contains(&name) => {}
            _ => return Err(may_change(option, zone)),
        }
    }
    Ok(ttl)
}

/// Checks the options of `cache`. If it caches the zone's negative answers, returns their minimum TTL.
fn judge_cache(node: &Node, zone: NameRef<'_>) -> Result<Option<u32>, Problem> {
    let (mut least, mut is_disabled) = (LEAST_CACHE_TTL, false);
    for option in node.children() {
        match (option.name(), &option.arguments()[..]) {
            ("denial", [_, _, seconds]) => least = option.number(seconds, 0..=u32::MAX)?,
            // A later line replaces an earlier one.
            ("disable", ["denial", zones @ ..]) => {
                let zones = zones_in(option, zones)?;
                is_disabled = zones.is_empty() || zones.iter().any(|it| zone.is_within(it.view()));
            }
            ("denial", _) | ("disable", ["success", ..]) => {}
            (name, _) if HARMLESS_IN_CACHE.contains(&name) => {}
            (name, _) => {
                return Err(option.at.error(format!("`{name}` may prolong a denial in {zone}")));
            }
        }
    }
    Ok((!is_disabled).then_some(least))
}

#[cfg(test)]
mod tests;
