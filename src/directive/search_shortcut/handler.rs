//! Denies names for the clients of our own sockets, by what the cache holds for their parents.

use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;

use super::Shortcut;
use crate::cache::{Cache, Hit};
use crate::chain::{Driver, Handler, PerRoute, Reply, Resolution, Route, Step};
use crate::corefile::Zones;
use crate::metrics::Counter;
use crate::wire::{Class, Flags, Lookup, Name, NameRef, Rcode, RecordType, Ttl};

pub(super) struct Denier {
    pub shortcut: Arc<Shortcut>,
    /// Where names start to go to other upstreams.
    pub forward_zones: Zones,
    pub counters: PerRoute<Counter>,
    pub runtime: Handle,
}

/// One form for all clients, so that they share the entry.
fn probe(name: NameRef<'_>) -> Lookup<'_> {
    Lookup { name, record_type: RecordType::A, class: Class::IN, flags: Flags::RD, edns: None }
}

/// For how many more seconds `hit` proves that its name does not exist, if it ever did.
/// The cache's least TTL does not extend that.
fn denied_for(hit: &Hit) -> Option<u32> {
    let answer = hit.entry.answer.view();
    // With an alias, the code is about its target.
    let is_denial = answer.rcode == Rcode::NXDOMAIN && answer.counts.answer == 0;
    let until = u64::from(answer.negative_ttl()?.min(hit.entry.ttl));
    is_denial.then_some(until.saturating_sub(hit.age.as_secs()) as u32)
}

impl Handler for Arc<Denier> {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        // A client that validates needs a proof for its own name.
        let applies = self.shortcut.zones().contains(lookup.name) && !lookup.dnssec_ok();
        let Some(cache) = driver.cache.filter(|_| applies) else { return driver.next(lookup) };
        // Only a reply from an upstream can replace what is stored.
        let own = cache.lookup(lookup, driver.arrival.time);
        if own.as_ref().is_some_and(|hit| hit.entry.answer.view().rcode != Rcode::NXDOMAIN) {
            return driver.next(lookup);
        }
        let is_on = self.shortcut.is_on();
        let serves_stale = own.is_none()
            && cache.settings.serve_stale.is_some()
            && self.shortcut.holds_in_outage();
        let forward_zone = self.forward_zones.closest(lookup.name);
        let (mut unknown, mut fallback) = (Vec::new(), None);
        for parent in self.shortcut.parents(lookup.name) {
            if self.forward_zones.closest(parent) != forward_zone {
                continue;
            }
            let hit = cache.lookup(&probe(parent), driver.arrival.time);
            if is_on && hit.as_ref().is_none_or(Hit::is_stale) {
                unknown.push(parent.to_name());
            }
            let Some(hit) = hit else { continue };
            hit.entry.mark_used();
            match denied_for(&hit) {
                Some(ttl @ 1..) if is_on => {
                    return Step::Reply(self.deny(lookup, &hit, ttl, driver));
                }
                Some(_) if serves_stale && hit.is_stale() && hit.entry.is_failing(hit.age) => {
                    if !driver.is_dry() && cache.claim_refresh(&hit) {
                        self.fetch(parent, driver);
                    }
                    return Step::Reply(self.deny_stale(lookup, &hit, cache, driver));
                }
                Some(_) if serves_stale => fallback = Some(parent.to_name()),
                _ => {}
            }
        }
        if unknown.is_empty() && fallback.is_none() || driver.is_dry() {
            return driver.next(lookup);
        }
        let denier = self.clone();
        driver.then(lookup, driver.next(lookup), move |reply, lookup, driver| {
            // If this denial could not be stored, a parent's could not be either.
            if reply.rcode == Rcode::NXDOMAIN && reply.ttl != Ttl::Keep {
                unknown.iter().for_each(|parent| denier.fetch(parent.view(), driver));
            }
            let fallback = fallback.filter(|_| reply.answer().is_failure());
            let stale = fallback.and_then(|parent| denier.fall_back(lookup, &parent, driver));
            Step::Reply(stale.unwrap_or(reply))
        })
    }

    fn count_kernel_denial(&self, route: &Route) {
        self.counters.get(route).inspect(|counter| counter.increment());
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}

impl Denier {
    /// Has the cache store a parent's answer, with nobody waiting.
    fn fetch(&self, parent: NameRef<'_>, driver: &Driver<'_>) {
        if let Step::Wait(reply) = driver.next(&probe(parent)) {
            self.runtime.spawn(reply);
        }
    }

    /// The upstreams have failed for `lookup`, so the parent's other names need not wait for them.
    fn fall_back(&self, lookup: &Lookup<'_>, parent: &Name, driver: &Driver<'_>) -> Option<Reply> {
        let (cache, now) = (driver.cache?, Instant::now());
        let hit =
            cache.lookup(&probe(parent.view()), now).filter(|hit| denied_for(hit).is_some())?;
        cache.note_refresh(&hit.entry.question, None, now);
        Some(self.deny_stale(lookup, &hit, cache, driver))
    }

    fn deny_stale(
        &self,
        lookup: &Lookup<'_>,
        hit: &Hit,
        cache: &Cache,
        driver: &Driver<'_>,
    ) -> Reply {
        let ttl = cache.settings.serve_stale.map_or(0, |it| it.ttl);
        let mut reply = self.deny(lookup, hit, ttl, driver);
        reply.mark_stale();
        reply
    }

    fn deny(&self, lookup: &Lookup<'_>, hit: &Hit, ttl: u32, driver: &Driver<'_>) -> Reply {
        let parent = &hit.entry.question.name;
        driver.counters(&self.counters).inspect(|counter| counter.increment());
        driver.explain(|trace| {
            let reason = format!("`search_shortcut` denies it, since an upstream denied {parent}");
            trace.conclude(Resolution::Cached, reason);
        });
        let mut reply = Reply::relayed(hit.entry.answer.view(), Ttl::Exactly(ttl), driver.plugin);
        let mut sections = reply.sections(parent.view());
        sections.authority.retain(|record| record.record_type == RecordType::SOA);
        reply.flags = reply.flags.without(Flags::AD);
        reply.with_sections(lookup.name, sections)
    }
}
