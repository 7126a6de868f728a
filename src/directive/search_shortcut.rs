//! `search_shortcut`: denies the names of a pod's search list without asking the cluster's DNS.
//!
//! Below a name that does not exist, nothing does (RFC 8020). CoreDNS's `kubernetes` plugin keeps that rule for
//! `LABEL.ZONE`, `LABEL.svc.ZONE` and `LABEL.NAMESPACE.svc.ZONE`, and for no deeper name.

use tokio::runtime::Handle;

use super::{BlockSettings, Directive, Startup};
use crate::cache::Hit;
use crate::chain::{Driver, Handler, PerRoute, Reply, Resolution, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::metrics::{Counter, Series};
use crate::wire::{Class, Flags, Lookup, Name, NameRef, Rcode, RecordType, Ttl};

const DENIALS: &str = "sidecar_dns_search_shortcut_denials_total";

#[derive(Debug, Clone, PartialEq)]
pub struct SearchShortcut(Zones);

impl Directive for SearchShortcut {
    const NAME: &'static str = "search_shortcut";

    fn parse(node: &Node, block: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        let mut zones = Zones::parse(node, &node.arguments(), &block.zones)?;
        // The plugin denies every ancestor of an address's reverse name.
        let is_reverse = |zone: &Name| zone.view().labels().last() == Some(b"arpa");
        if node.arguments().is_empty() {
            zones = zones.iter().filter(|zone| !is_reverse(zone)).cloned().collect();
        }
        if zones.is_empty() || zones.iter().any(is_reverse) || zones.contains(NameRef::ROOT) {
            return Err(
                node.error("name the cluster's domain, as in `search_shortcut cluster.local`")
            );
        }
        Ok(Self(zones))
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        let Located { value: Self(zones), at } = &all[0];
        block.warn_of_outside_zones(zones.iter(), at, problems);
        if block.cache.is_none() || block.forwards.is_empty() {
            problems
                .add(at.warning("`search_shortcut` has no effect without `cache` and `forward`"));
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let forwards = startup.block.forwards.iter();
        let forward_zones = forwards.flat_map(|it| it.from.iter().chain(it.except.iter())).cloned();
        let counters = startup
            .counters(|route| Counter::new([Series::new(DENIALS, &route.all()).shown_at_zero()]));
        startup.add_handler(Shortcut {
            zones: all[0].0.clone(),
            forward_zones: forward_zones.collect(),
            counters,
            runtime: startup.runtime.clone(),
        });
        Ok(())
    }
}

struct Shortcut {
    zones: Zones,
    /// Where names start to go to other upstreams.
    forward_zones: Zones,
    counters: PerRoute<Counter>,
    runtime: Handle,
}

/// The ancestors of `name` whose absence would prove its own, from the top down.
fn deciding_ancestors<'a>(name: NameRef<'a>, zone: NameRef<'_>) -> Vec<NameRef<'a>> {
    let mut below: Vec<_> = name.ancestry().skip(1).take_while(|it| it.is_within(zone)).collect();
    below.pop();
    below.reverse();
    match below.first().and_then(|top| top.labels().next()) {
        Some(b"svc") => below.into_iter().skip(1).take(2).collect(),
        // The plugin denies `dns.ZONE`, but has `ns.dns.ZONE`.
        Some(b"dns") | None => Vec::new(),
        Some(_) => vec![below[0]],
    }
}

/// One form for all clients, so that they share the entry.
fn probe(name: NameRef<'_>) -> Lookup<'_> {
    Lookup { name, record_type: RecordType::A, class: Class::IN, flags: Flags::RD, edns: None }
}

/// The age up to which `hit` proves that its name does not exist. The cache's least TTL does not extend it.
fn denied_until(hit: &Hit) -> Option<u32> {
    let answer = hit.entry.answer.view();
    // With an alias, the code is about its target.
    let is_denial = answer.rcode == Rcode::NXDOMAIN && answer.counts.answer == 0;
    let until = answer.negative_ttl()?.min(hit.entry.ttl);
    (is_denial && hit.age.as_secs() < until.into()).then_some(until)
}

impl Handler for Shortcut {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        // A client that validates needs a proof for its own name.
        let zone = self.zones.closest(lookup.name).filter(|_| !lookup.dnssec_ok());
        let (Some((_, zone)), Some(cache)) = (zone, driver.cache) else {
            return driver.next(lookup);
        };
        // Only a reply from an upstream can replace what is stored.
        let own = cache.lookup(lookup, driver.arrival.time);
        if own.is_some_and(|hit| hit.entry.answer.view().rcode != Rcode::NXDOMAIN) {
            return driver.next(lookup);
        }
        let forward_zone = self.forward_zones.closest(lookup.name);
        let mut unknown = Vec::new();
        for ancestor in deciding_ancestors(lookup.name, zone) {
            if self.forward_zones.closest(ancestor) != forward_zone {
                continue;
            }
            match cache.lookup(&probe(ancestor), driver.arrival.time).filter(|hit| !hit.is_stale())
            {
                None => unknown.push(ancestor.to_name()),
                Some(hit) => {
                    hit.entry.mark_used();
                    if let Some(until) = denied_until(&hit) {
                        return self.deny(lookup, &hit, until, driver);
                    }
                }
            }
        }
        if unknown.is_empty() || driver.is_dry() {
            return driver.next(lookup);
        }
        let runtime = self.runtime.clone();
        driver.then(lookup, driver.next(lookup), move |reply, _, driver| {
            // If this denial could not be stored, an ancestor's could not be either.
            if reply.rcode == Rcode::NXDOMAIN && reply.ttl != Ttl::Keep {
                for ancestor in &unknown {
                    if let Step::Wait(reply) = driver.next(&probe(ancestor.view())) {
                        runtime.spawn(reply);
                    }
                }
            }
            Step::Reply(reply)
        })
    }

    fn role(&self) -> Role {
        Role::Edits
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}

impl Shortcut {
    fn deny(&self, lookup: &Lookup<'_>, hit: &Hit, until: u32, driver: &Driver<'_>) -> Step {
        let ancestor = &hit.entry.question.name;
        driver.counters(&self.counters).inspect(|counter| counter.increment());
        driver.explain(|trace| {
            let reason =
                format!("`search_shortcut` denies it, since an upstream denied {ancestor}");
            trace.conclude(Resolution::Cached, reason);
        });
        let ttl = Ttl::Exactly(until - hit.age.as_secs() as u32);
        let mut reply = Reply::relayed(hit.entry.answer.view(), ttl, driver.plugin);
        let mut sections = reply.sections(ancestor.view());
        sections.authority.retain(|record| record.record_type == RecordType::SOA);
        reply.flags = reply.flags.without(Flags::AD);
        Step::Reply(reply.with_sections(lookup.name, sections))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn only_three_shapes_of_ancestor_tell() {
        for (below, expected) in [
            ("www.example.com", &["com"][..]),
            ("www.example.com.svc", &["com.svc", "example.com.svc"]),
            ("www.example.com.shop.svc", &["shop.svc", "com.shop.svc"]),
            ("_http._tcp.web.shop.svc", &["shop.svc", "web.shop.svc"]),
            ("web.shop.svc", &["shop.svc"]),
            ("192-0-2-1.shop.pod", &["pod"]),
            ("shop.svc", &[]),
            ("com", &[]),
            ("ns.dns", &[]),
        ] {
            let (full, zone) = (|text| name(&format!("{text}.c.local")), name("c.local"));
            let asked = full(below);
            let found =
                deciding_ancestors(asked.view(), zone.view()).into_iter().map(NameRef::to_name);
            assert_eq!(
                Vec::from_iter(found),
                Vec::from_iter(expected.iter().copied().map(full)),
                "{below}"
            );
        }
    }

    #[test]
    fn problems() {
        assert_errors(&[
            ("search_shortcut", "name the cluster's domain"),
            ("search_shortcut cluster.local in-addr.arpa", "name the cluster's domain"),
            ("search_shortcut a..b", "is not a zone"),
        ]);
        assert_warning(
            "search_shortcut cluster.local",
            2,
            "no effect without `cache` and `forward`",
        );
    }
}
