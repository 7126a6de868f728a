//! Denies names for the clients of our own sockets, by what the cache holds for their parents.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::Shortcut;
use crate::cache::Hit;
use crate::chain::{Driver, Handler, PerRoute, Reply, Resolution, Step};
use crate::corefile::Zones;
use crate::metrics::Counter;
use crate::wire::{Class, Flags, Lookup, NameRef, Rcode, RecordType, Ttl};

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

/// The age up to which `hit` proves that its name does not exist. The cache's least TTL does not extend it.
fn denied_until(hit: &Hit) -> Option<u32> {
    let answer = hit.entry.answer.view();
    // With an alias, the code is about its target.
    let is_denial = answer.rcode == Rcode::NXDOMAIN && answer.counts.answer == 0;
    let until = answer.negative_ttl()?.min(hit.entry.ttl);
    (is_denial && hit.age.as_secs() < until.into()).then_some(until)
}

impl Handler for Denier {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        // A client that validates needs a proof for its own name.
        let applies = self.shortcut.is_on()
            && self.shortcut.zones().contains(lookup.name)
            && !lookup.dnssec_ok();
        let Some(cache) = driver.cache.filter(|_| applies) else {
            return driver.next(lookup);
        };
        // Only a reply from an upstream can replace what is stored.
        let own = cache.lookup(lookup, driver.arrival.time);
        if own.is_some_and(|hit| hit.entry.answer.view().rcode != Rcode::NXDOMAIN) {
            return driver.next(lookup);
        }
        let forward_zone = self.forward_zones.closest(lookup.name);
        let mut unknown = Vec::new();
        for ancestor in self.shortcut.parents(lookup.name) {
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

    fn depends_on_client(&self) -> bool {
        false
    }
}

impl Denier {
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
