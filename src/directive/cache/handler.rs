//! What `cache` does with a lookup.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

use super::metrics::{self, Counters};
use crate::cache::{Cache, CacheSettings, Hit, Kind, Refresh};
use crate::chain::{
    Driver, Handler, PerRoute, Plugin, Reply, Resolution, Route, Step, Trace, within,
};
use crate::metrics::{Page, RouteLabels};
use crate::wire::{Lookup, NameRef, Rcode, Ttl};

pub(super) struct Cached {
    pub cache: Arc<Cache>,
    pub counters: PerRoute<Arc<Counters>>,
    pub runtime: Handle,
}

impl Handler for Cached {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let cache = &self.cache;
        if !cache.settings.zones.contains(lookup.name) || !driver.uses_cache() {
            return driver.next(lookup);
        }
        let Some(hit) = cache.lookup(lookup, driver.arrival.time) else {
            return self.fetch(lookup, driver, None);
        };
        let counters = driver.counters(&self.counters);
        if driver.is_dry() {
            driver.explain(|trace| self.describe(&hit, trace));
            // So that `forward` lists its upstreams.
            drop(driver.with_cache(cache).next(lookup));
        } else {
            hit.entry.mark_used();
            if cache.must_verify(&hit) {
                return self.fetch(lookup, driver, Some(&hit));
            }
            if cache.claim_refresh(&hit) {
                self.refresh(lookup, driver, &hit);
            }
            self.count(driver.route, Some(hit.kind), 1);
        }
        Step::Reply(reply_from(cache, &hit, counters, driver.plugin))
    }

    /// An ECS option is part of the query, and so of the cache key.
    fn depends_on_client(&self) -> bool {
        false
    }

    /// With `keepttl`, a reply's TTL does not show how long the entry has left.
    fn is_repeatable(&self, _: &Lookup<'_>) -> bool {
        !self.cache.settings.keep_ttl
    }

    fn count_lookups(&self, route: &Route, name: NameRef<'_>, hit: Option<Kind>, times: u64) {
        if self.cache.settings.zones.contains(name) {
            self.count(route, hit, times);
        }
    }

    fn scrape(&self, page: &mut Page, route: &RouteLabels) {
        metrics::usage(page, route, &self.cache);
    }
}

impl Cached {
    #[inline]
    fn count(&self, route: &Route, hit: Option<Kind>, times: u64) {
        let lookups = &self.cache.lookups;
        if hit.is_some() { &lookups.hits } else { &lookups.misses }.add(times);
        if let Some(counters) = self.counters.get(route) {
            let counter = match hit {
                Some(Kind::Success) => &counters.successes,
                Some(Kind::Denial) => &counters.denials,
                None => &counters.misses,
            };
            counter.add(times);
        }
    }

    /// Refreshes an entry in the background.
    #[cold]
    fn refresh(&self, lookup: &Lookup<'_>, driver: &Driver<'_>, hit: &Hit) {
        let Step::Wait(reply) = driver.with_cache(&self.cache).next(lookup) else { return };
        self.runtime.spawn(reply);
        if let Some(counters) = driver.counters(&self.counters).filter(|_| !hit.is_stale()) {
            counters.prefetches.increment();
        }
    }

    /// Passes the lookup on. If that fails, the client gets a stale answer if one can still be served.
    fn fetch(&self, lookup: &Lookup<'_>, driver: &Driver<'_>, stale: Option<&Hit>) -> Step {
        let (counters, plugin) = (driver.counters(&self.counters), driver.plugin);
        if !driver.is_dry() {
            self.count(driver.route, None, 1);
        }
        let reply = match (driver.with_cache(&self.cache).next(lookup), stale) {
            (Step::Wait(reply), _) => reply,
            (Step::Reply(reply), Some(hit)) if reply.rcode == Rcode::REFUSED => {
                return Step::Reply(reply_from(&self.cache, hit, counters, plugin));
            }
            (step, _) => return step,
        };
        let reply: BoxFuture<'_, _> = match self.cache.settings.serve_stale.map(|it| it.refresh) {
            Some(Refresh::Verify { timeout: Some(timeout) }) if stale.is_some() => {
                Box::pin(within(driver.arrival.time + timeout, reply, plugin))
            }
            _ => reply,
        };
        let (cache, counters, lookup) = (self.cache.clone(), counters.cloned(), lookup.to_stored());
        Step::Wait(reply).map(move |reply| {
            // `forward` overrides the TTL only of a reply that it has cached.
            let was_stored = reply.ttl != Ttl::Keep;
            if !was_stored
                && let Some(hit) = cache.lookup(&lookup.view(), Instant::now())
                && cache.prefers(&hit, reply.answer())
            {
                return reply_from(&cache, &hit, counters.as_ref(), plugin);
            }
            if let Some(counters) = counters.filter(|_| reply.is_relayed && !was_stored) {
                counters.drops.increment();
            }
            reply
        })
    }

    fn describe(&self, hit: &Hit, trace: &mut Trace) {
        let state = match hit.is_stale() {
            false => format!("it expires in {} s", hit.remaining()),
            true if self.cache.must_verify(hit) => {
                "it has expired, and is served if the upstream fails".into()
            }
            true => "it has expired, and is served while it is fetched again".into(),
        };
        let age = hit.age.as_secs();
        let from = hit.entry.from.map_or("an upstream".into(), |it| format!("upstream {it}"));
        trace.conclude(Resolution::Cached, format!("{from} said so {age} s ago; {state}"));
    }
}

#[inline(always)]
fn reply_from(cache: &Cache, hit: &Hit, counters: Option<&Arc<Counters>>, plugin: Plugin) -> Reply {
    let reply = Reply::relayed(hit.entry.answer.view(), cache.ttl(hit), plugin);
    if hit.is_stale() { mark_stale(reply, counters) } else { reply }
}

#[cold]
fn mark_stale(mut reply: Reply, counters: Option<&Arc<Counters>>) -> Reply {
    reply.mark_stale();
    if let Some(counters) = counters {
        counters.stale.increment();
    }
    reply
}

/// Caps the TTLs of local answers, which are never cached.
pub(super) struct TtlCap(pub CacheSettings);

impl Handler for TtlCap {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let CacheSettings { zones, success, denial, .. } = &self.0;
        let (success, denial, name) = (success.max_ttl, denial.max_ttl, lookup.name);
        match driver.next(lookup) {
            step @ Step::Reply(Reply { is_relayed: true, .. }) => step,
            step if !zones.contains(name) => step,
            step => step.map(move |mut reply| {
                if !reply.is_relayed {
                    let has_records = reply.answer().counts.answer > 0;
                    reply.ttl = Ttl::AtMost(if has_records { success } else { denial });
                }
                reply
            }),
        }
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}
