//! The metrics of `cache`.

use crate::cache::{Cache, Kind};
use crate::corefile::Zones;
use crate::metrics::{Counter, Page, RouteLabels, Series};

pub(super) struct Counters {
    pub successes: Counter,
    pub denials: Counter,
    pub misses: Counter,
    pub prefetches: Counter,
    pub stale: Counter,
    pub drops: Counter,
}

fn zones_label(zones: &Zones) -> String {
    zones.iter().map(|zone| zone.view().fqdn()).collect::<Vec<_>>().join(",")
}

impl Counters {
    pub fn new(server: &str, zones: &Zones) -> Self {
        let zones = zones_label(zones);
        let base = [("server", server), ("zones", &zones), ("view", "")];
        let series = |name| Series::new(name, &base).shown_at_zero();
        let requests = series("coredns_cache_requests_total");
        let hits = |kind: Kind| {
            let labels = [&base[..], &[("type", kind.as_str())]].concat();
            let hits = Series::new("coredns_cache_hits_total", &labels).shown_at_zero();
            Counter::new([hits, requests.clone()])
        };
        let misses = series("coredns_cache_misses_total");
        let counter = |name| Counter::new([series(name)]);
        Self {
            successes: hits(Kind::Success),
            denials: hits(Kind::Denial),
            misses: Counter::new([misses, requests]),
            prefetches: counter("coredns_cache_prefetch_total"),
            stale: counter("coredns_cache_served_stale_total"),
            drops: counter("coredns_cache_drops_total"),
        }
    }
}

pub(super) fn usage(page: &mut Page, route: &RouteLabels, cache: &Cache) {
    let zones = zones_label(&cache.settings.zones);
    for kind in Kind::ALL {
        let (held, evictions) = (cache.held(kind), cache.store(kind).usage().evictions);
        let labels =
            [("server", &*route.server), ("zones", &zones), ("view", ""), ("type", kind.as_str())];
        page.gauge("coredns_cache_entries", &labels, held.entries as f64);
        page.gauge("sidecar_dns_cache_bytes", &labels, held.bytes as f64);
        page.counter_at("coredns_cache_evictions_total", &labels, evictions);
    }
}
