//! Answers NXDOMAIN for a name whose parent has a cached NXDOMAIN. It serves the clients of the server's own sockets.

use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;

use crate::cache::{Cache, Hit};
use crate::chain::{Driver, Handler, PerRoute, Reply, Resolution, Route, Step};
use crate::corefile::Zones;
use crate::metrics::Counter;
use crate::shortcut::Shortcut;
use crate::wire::{Class, Flags, Lookup, Name, NameRef, Rcode, RecordType, Ttl};

pub(super) struct Denier {
    pub shortcut: Arc<Shortcut>,
    /// The zones of the block's `forward` lines. A parent in another zone may have other upstreams, and proves nothing.
    pub forward_zones: Zones,
    pub counters: PerRoute<Counter>,
    pub runtime: Handle,
}

/// The lookup for a parent. It is the same for all clients, so that they share the cache entry.
fn probe(name: NameRef<'_>) -> Lookup<'_> {
    Lookup { name, record_type: RecordType::A, class: Class::IN, flags: Flags::RD, edns: None }
}

/// For how many more seconds `hit` proves that its name does not exist, or `None` if it is no such proof. The cache's
/// `min_ttl` does not extend that time.
fn denied_for(hit: &Hit) -> Option<u32> {
    let answer = hit.entry.answer.view();
    // After a CNAME, the rcode is about the target.
    let is_denial = answer.rcode == Rcode::NXDOMAIN && answer.counts.answer == 0;
    let until = u64::from(answer.negative_ttl()?.min(hit.entry.ttl));
    is_denial.then_some(until.saturating_sub(hit.age.as_secs()) as u32)
}

impl Handler for Arc<Denier> {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        // A client that validates needs a proof for its own name.
        let applies = self.shortcut.zones().contains(lookup.name) && !lookup.dnssec_ok();
        let Some(cache) = driver.cache.filter(|_| applies) else { return driver.next(lookup) };
        // A cached answer that the name exists can only be replaced by an upstream's reply.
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
            // If this NXDOMAIN could not be cached, a parent's could not be either.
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
    /// Fetches a parent's answer into the cache, in the background.
    fn fetch(&self, parent: NameRef<'_>, driver: &Driver<'_>) {
        if let Step::Wait(reply) = driver.next(&probe(parent)) {
            self.runtime.spawn(reply);
        }
    }

    /// Answers from the parent's stale NXDOMAIN after the upstreams have failed, and marks that entry as failing so
    /// that other names below it need not wait.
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
