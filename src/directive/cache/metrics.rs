//! The metrics of `cache`.

use crate::cache::{Cache, Kind};
use crate::corefile::Zones;
use crate::metrics::{Counter, Family, Page, RouteLabels, Series};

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
        let series = |name, help| Series::new(Family { name, help }, &base).shown_at_zero();
        let requests = series("coredns_cache_requests_total", "Queries that came to the cache.");
        let hits = |kind: Kind| {
            let family = Family {
                name: "coredns_cache_hits_total",
                help: "Queries answered from the cache.",
            };
            let labels = [&base[..], &[("type", kind.as_str())]].concat();
            Counter::new([Series::new(family, &labels).shown_at_zero(), requests.clone()])
        };
        let misses = series("coredns_cache_misses_total", "Queries that the cache passed on.");
        let counter = |name, help| Counter::new([series(name, help)]);
        Self {
            successes: hits(Kind::Success),
            denials: hits(Kind::Denial),
            misses: Counter::new([misses, requests]),
            prefetches: counter(
                "coredns_cache_prefetch_total",
                "Entries fetched again before they expired.",
            ),
            stale: counter("coredns_cache_served_stale_total", "Replies from expired entries."),
            drops: counter(
                "coredns_cache_drops_total",
                "Upstream replies that could not be cached.",
            ),
        }
    }
}

pub(super) fn usage(page: &mut Page, route: &RouteLabels, cache: &Cache) {
    let zones = zones_label(&cache.settings.zones);
    for kind in Kind::ALL {
        let usage = cache.store(kind).usage();
        let labels =
            [("server", &*route.server), ("zones", &zones), ("view", ""), ("type", kind.as_str())];
        page.gauge(
            Family { name: "coredns_cache_entries", help: "Entries in the cache." },
            &labels,
            usage.entries as f64,
        );
        page.gauge(
            Family { name: "sidecar_dns_cache_bytes", help: "Size of the cache's entries." },
            &labels,
            usage.bytes as f64,
        );
        page.counter_at(
            Family { name: "coredns_cache_evictions_total", help: "Entries removed to make room." },
            &labels,
            usage.evictions,
        );
    }
}
