//! What `hosts` and `endpoints` share: their zone arguments, and the handler that serves their names.

use std::sync::Arc;

use super::block::OwnedZones;
use super::{BlockSettings, Startup, has_answers_after, plugin_named};
use crate::chain::{Driver, Handler, Plugin, Reply, Resolution, Role, Step, Trace};
use crate::cluster::Kubeconfig;
use crate::corefile::{Location, Node, Problem, Problems, Zones};
use crate::source::{SourceKind, Sources};
use crate::wire::{Lookup, Name, NameRef};
use crate::zone::{Finding, Reason, Scope, ZonePattern};

pub(super) const NOTHING_TO_FALL_TO: &str = "`fallthrough` has no `forward` to fall to, so unknown names get SERVFAIL; remove it for NXDOMAIN";

pub(super) fn parse_scope(
    node: &Node,
    texts: &[&str],
    block: &BlockSettings,
    ttl: u32,
    problems: &mut Problems,
) -> Scope {
    let (mut zones, mut prefixes) = (Vec::new(), Vec::new());
    for text in texts {
        let parsed = ZonePattern::parse_all(text).map_err(|cause| node.error(cause));
        let parsed = problems.keep(parsed).unwrap_or_default();
        if problems.keep(node.count_zones(parsed.len())).is_none() {
            break;
        }
        for pattern in parsed {
            match pattern {
                ZonePattern::Zone(zone) => zones.push(zone),
                ZonePattern::Prefix(prefix) => prefixes.push(prefix),
            }
        }
    }
    let zones = match texts {
        [] => problems.keep(Zones::parse(node, &[], &block.zones)).unwrap_or_default(),
        _ => zones.into_iter().collect(),
    };
    let fallthrough = Zones::default();
    Scope { zones, prefixes, fallthrough, fallthrough_unsupported: false, reverse: true, ttl }
}

pub(super) fn parse_kubeconfig(
    option: &Node,
    block: &BlockSettings,
) -> Result<Kubeconfig, Problem> {
    let (path, context) = match option.arguments()[..] {
        [path] => (path, None),
        [path, context] => (path, Some(context.to_owned())),
        _ => return Err(option.usage("FILE [CONTEXT]")),
    };
    Ok(Kubeconfig { path: block.root.join(path), context })
}

pub(super) fn parse_ttl(option: &Node) -> Result<u32, Problem> {
    option.number(option.single("SECONDS")?, 1..=65_535)
}

pub(super) fn owned_zones(scope: &Scope) -> OwnedZones {
    OwnedZones { zones: scope.zones.clone(), fallthrough: scope.fallthrough.clone() }
}

pub(super) fn validate(
    scope: &Scope,
    at: &Location,
    block: &BlockSettings,
    problems: &mut Problems,
) {
    let has_reverse_zone = block.keys.iter().any(|key| key.zone.view().is_reverse());
    // A reverse zone's block must list the zones of the names that its PTR records give.
    let is_for_ptr = |zone: &&Name| has_reverse_zone && !zone.view().is_reverse();
    block.warn_of_outside_zones(scope.zones.iter().filter(|zone| !is_for_ptr(zone)), at, problems);
    if !scope.fallthrough.is_empty() && !has_answers_after(block, "hosts") {
        problems.add(at.warning(NOTHING_TO_FALL_TO));
    }
}

/// Warns of a name that a directive lists but cannot serve.
pub(super) fn warn_if_unserved(name: &Name, scope: &Scope, at: &Location, problems: &mut Problems) {
    if !scope.covers(name.view()) {
        let message = format!("`{name}` is outside this directive's zones, so it is not served");
        problems.add(at.warning(message));
    }
}

/// One handler serves both directives, since a name of one can be the parent of a name of the other.
pub(super) fn serve(startup: &mut Startup<'_>) {
    if startup.bindings.is_empty() {
        return;
    }
    let sources = Arc::new(Sources::new(std::mem::take(&mut startup.bindings)));
    startup.engines.sources = Some(sources.clone());
    let [hosts, endpoints] =
        [SourceKind::Hosts, SourceKind::Endpoints].map(|kind| plugin_named(kind.as_str()));
    startup.add_handler(SourceHandler { sources, hosts, endpoints });
}

struct SourceHandler {
    sources: Arc<Sources>,
    hosts: Plugin,
    endpoints: Plugin,
}

impl Handler for SourceHandler {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let on_loopback = driver.arrival.client_ip().is_loopback();
        driver.explain(|trace| self.note_sources(lookup.name, trace));
        let tables = self.sources.tables();
        let Some(finding) = tables.find(lookup.name, lookup.record_type, on_loopback) else {
            drop(tables);
            return driver.next(lookup);
        };
        driver.explain(|trace| self.describe(lookup.name, &finding, on_loopback, trace));
        let plugin = if finding.source == SourceKind::Hosts { self.hosts } else { self.endpoints };
        Step::Reply(Reply::new(finding.answer, plugin))
    }

    fn role(&self) -> Role {
        Role::Serves(self.sources.bindings().flat_map(|it| it.scope.all_patterns()).collect())
    }

    fn depends_on_client(&self) -> bool {
        self.sources.bindings().any(|binding| binding.depends_on_client())
    }
}

impl SourceHandler {
    #[cold]
    fn note_sources(&self, name: NameRef<'_>, trace: &mut Trace) {
        for binding in self.sources.bindings() {
            let feed = binding.feed();
            if binding.scope.covers(name) {
                trace.notes.extend(feed.trouble_note());
            } else if let Some(record) = feed.snapshot().records.iter().find(|it| it.name == name) {
                let provenance = record.provenance;
                trace.note(format!(
                    "{provenance} has the name, but it is outside that directive's zones"
                ));
            }
        }
    }

    #[cold]
    fn describe(
        &self,
        name: NameRef<'_>,
        finding: &Finding<'_>,
        on_loopback: bool,
        trace: &mut Trace,
    ) {
        let source = finding.source.as_str();
        let but = if finding.answer.counts.answer == 0 { ", but not with this type" } else { "" };
        let reason = match finding.reason {
            Reason::Held => format!("`{source}` holds the name{but}"),
            Reason::Wildcard => format!("a wildcard in `{source}` matches the name{but}"),
            Reason::Apex => format!("the name is the top of a zone that `{source}` owns"),
            Reason::OnlyDescendants => format!(
                "`{source}` owns the zone, and has addresses only below this name or for other clients"
            ),
            Reason::Unknown => format!("`{source}` owns the zone, and no source holds the name"),
            Reason::NotSynced => {
                format!("`{source}` has not synced yet, so the name cannot be denied")
            }
        };
        trace.conclude(Resolution::Local, reason);
        trace.records.extend(self.sources.records(on_loopback, |record| match finding.reason {
            Reason::Wildcard => record.name.is_wildcard() && record.name.parent() == name.parent(),
            Reason::Held if name.is_reverse() => Name::reverse(record.address).view() == name,
            _ => record.name == name,
        }));
    }
}
