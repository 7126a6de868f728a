//! What each query counts. Every thread has counters of its own, which a scrape adds up.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::{DURATION_BUCKETS, FIRST_BUCKET, Family, Page, duration_bounds};
use crate::wire::{Protocol, Query, Rcode, RecordType, Written};

/// More threads than this share counters, which is slower but still right.
const SHARDS: usize = 128;
/// The types that CoreDNS names. The rest count as `other`.
const TYPES: [u16; 19] =
    [1, 28, 2, 5, 6, 12, 15, 16, 33, 43, 46, 47, 48, 50, 64, 65, 251, 252, 255];
const SIZE_BOUNDS: [usize; 14] =
    [0, 100, 200, 300, 400, 511, 1023, 2047, 4095, 8291, 16_000, 32_000, 48_000, 64_000];

/// Entries stay, so that counts survive a reload.
static ROUTES: Mutex<BTreeMap<RouteLabels, Arc<RouteMetrics>>> = Mutex::new(BTreeMap::new());

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteLabels {
    pub server: String,
    pub zone: String,
    pub cache_zones: Option<String>,
}

/// Who made a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plugin {
    None,
    Acl,
    Hosts,
    Endpoints,
    Cache,
    Forward,
}

const PLUGINS: [&str; 6] = ["", "acl", "hosts", "endpoints", "cache", "forward"];

impl Plugin {
    pub fn as_str(self) -> &'static str {
        PLUGINS[self as usize]
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Event {
    DnssecOk,
    AclBlocked,
    AclFiltered,
    AclDropped,
    CacheSuccess,
    CacheDenial,
    CacheMiss,
    CachePrefetch,
    CacheStale,
    /// A reply that was not stored.
    CacheDrop,
}

const EVENTS: usize = Event::CacheDrop as usize + 1;

#[derive(Default)]
struct Tally(AtomicU64);

impl Tally {
    fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}

#[derive(Default)]
struct Spread {
    counts: [Tally; DURATION_BUCKETS + 1],
    sum: Tally,
}

impl Spread {
    fn observe(&self, bucket: usize, value: u64) {
        self.counts[bucket].add(1);
        self.sum.add(value);
    }

    fn observe_size(&self, size: usize) {
        self.observe(SIZE_BOUNDS.iter().take_while(|bound| **bound < size).count(), size as u64);
    }
}

/// Aligned so that no two threads write to one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard {
    /// By protocol, address family and type.
    requests: [[[Tally; TYPES.len() + 1]; 2]; 2],
    responses: [[Tally; Rcode::BUCKETS]; PLUGINS.len()],
    nanoseconds: Spread,
    request_sizes: [Spread; 2],
    response_sizes: [Spread; 2],
    events: [Tally; EVENTS],
}

pub struct RouteMetrics {
    shards: [OnceLock<Box<Shard>>; SHARDS],
}

impl RouteMetrics {
    pub fn named(labels: RouteLabels) -> Arc<Self> {
        let new = || Arc::new(Self { shards: [const { OnceLock::new() }; SHARDS] });
        ROUTES.lock().entry(labels).or_insert_with(new).clone()
    }

    fn shard(&self) -> &Shard {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        self.shards[THREAD.with(|thread| *thread)].get_or_init(Box::default)
    }

    pub fn event(&self, event: Event) {
        self.shard().events[event as usize].add(1);
    }

    pub fn request(&self, query: &Query<'_>, protocol: Protocol, is_ipv6: bool) {
        let shard = self.shard();
        let record_type =
            TYPES.iter().position(|known| *known == query.record_type.0).unwrap_or(TYPES.len());
        shard.requests[protocol as usize][usize::from(is_ipv6)][record_type].add(1);
        shard.request_sizes[protocol as usize].observe_size(query.packet.len());
        if query.dnssec_ok() {
            shard.events[Event::DnssecOk as usize].add(1);
        }
    }

    pub fn response(&self, written: Written, plugin: Plugin, protocol: Protocol, took: Duration) {
        let shard = self.shard();
        shard.responses[plugin as usize][written.rcode.bucket()].add(1);
        shard.response_sizes[protocol as usize].observe_size(written.size);
        let nanoseconds = took.as_nanos() as u64;
        let steps = nanoseconds.saturating_sub(1) / FIRST_BUCKET.as_nanos() as u64;
        let bucket = (u64::BITS - steps.leading_zeros()) as usize;
        shard.nanoseconds.observe(bucket.min(DURATION_BUCKETS), nanoseconds);
    }

    fn total(&self, tally: impl Fn(&Shard) -> &Tally) -> u64 {
        self.shards.iter().filter_map(OnceLock::get).map(|shard| tally(shard).0.load(Relaxed)).sum()
    }

    /// The counts of the first `bounds + 1` buckets, and the sum.
    fn spread(&self, bounds: usize, spread: impl Fn(&Shard) -> &Spread) -> (Vec<u64>, f64) {
        let counts =
            (0..=bounds).map(|bucket| self.total(|shard| &spread(shard).counts[bucket])).collect();
        (counts, self.total(|shard| &spread(shard).sum) as f64)
    }
}

pub(super) fn collect(page: &mut Page) {
    for (labels, route) in ROUTES.lock().iter() {
        collect_queries(page, labels, route);
        if let Some(zones) = &labels.cache_zones {
            collect_cache(
                page,
                [("server", &labels.server), ("zones", zones), ("view", "")],
                route,
            );
        }
    }
}

type Label<'a> = (&'static str, &'a str);

fn collect_queries(page: &mut Page, labels: &RouteLabels, route: &RouteMetrics) {
    let base: [Label<'_>; 3] = [("server", &labels.server), ("zone", &labels.zone), ("view", "")];
    // As in CoreDNS, a series appears with its first count.
    let mut count = |name, help, more: &[Label<'_>], value| {
        if value > 0 {
            page.counter(Family { name, help }, &[&base, more].concat(), value);
        }
    };
    let protocols = [Protocol::Udp, Protocol::Tcp];
    let types = TYPES.map(|code| RecordType(code).to_string());
    for protocol in protocols {
        for (family, family_name) in ["1", "2"].into_iter().enumerate() {
            for (index, name) in types.iter().map(String::as_str).chain(["other"]).enumerate() {
                let value = route.total(|shard| &shard.requests[protocol as usize][family][index]);
                let more = [("proto", protocol.as_str()), ("family", family_name), ("type", name)];
                count("coredns_dns_requests_total", "Queries received.", &more, value);
            }
        }
    }
    for (plugin, plugin_name) in PLUGINS.into_iter().enumerate() {
        for rcode in 0..Rcode::BUCKETS {
            let more = [("rcode", Rcode::bucket_name(rcode)), ("plugin", plugin_name)];
            count(
                "coredns_dns_responses_total",
                "Replies sent.",
                &more,
                route.total(|shard| &shard.responses[plugin][rcode]),
            );
        }
    }
    for (event, name, help) in [
        (Event::DnssecOk, "coredns_dns_do_requests_total", "Queries with the DO bit."),
        (Event::AclBlocked, "coredns_acl_blocked_requests_total", "Queries that acl refused."),
        (
            Event::AclFiltered,
            "coredns_acl_filtered_requests_total",
            "Queries that acl answered empty.",
        ),
        (
            Event::AclDropped,
            "coredns_acl_dropped_requests_total",
            "Queries that acl left unanswered.",
        ),
    ] {
        count(name, help, &[], route.total(|shard| &shard.events[event as usize]));
    }

    let (counts, nanoseconds) = route.spread(DURATION_BUCKETS, |shard| &shard.nanoseconds);
    let family = Family {
        name: "coredns_dns_request_duration_seconds",
        help: "Time from a query to its reply.",
    };
    page.histogram(family, &base, duration_bounds(), &counts, nanoseconds / 1e9);
    for protocol in protocols {
        let requests =
            route.spread(SIZE_BOUNDS.len(), |shard| &shard.request_sizes[protocol as usize]);
        let responses =
            route.spread(SIZE_BOUNDS.len(), |shard| &shard.response_sizes[protocol as usize]);
        for ((counts, sum), name, help) in [
            (requests, "coredns_dns_request_size_bytes", "Sizes of queries."),
            (responses, "coredns_dns_response_size_bytes", "Sizes of replies."),
        ] {
            let labels = [&base[..], &[("proto", protocol.as_str())]].concat();
            page.histogram(
                Family { name, help },
                &labels,
                SIZE_BOUNDS.map(|bound| bound as f64).into(),
                &counts,
                sum,
            );
        }
    }
}

fn collect_cache(page: &mut Page, base: [Label<'_>; 3], route: &RouteMetrics) {
    use Event::{CacheDenial, CacheDrop, CacheMiss, CachePrefetch, CacheStale, CacheSuccess};
    let total = |events: &[Event]| {
        events.iter().map(|event| route.total(|shard| &shard.events[*event as usize])).sum()
    };
    for (event, kind) in [(CacheSuccess, "success"), (CacheDenial, "denial")] {
        let family =
            Family { name: "coredns_cache_hits_total", help: "Queries answered from the cache." };
        page.counter(family, &[&base[..], &[("type", kind)]].concat(), total(&[event]));
    }
    for (events, name, help) in [
        (
            &[CacheSuccess, CacheDenial, CacheMiss][..],
            "coredns_cache_requests_total",
            "Queries that came to the cache.",
        ),
        (&[CacheMiss], "coredns_cache_misses_total", "Queries that the cache passed on."),
        (
            &[CachePrefetch],
            "coredns_cache_prefetch_total",
            "Entries fetched again before they expired.",
        ),
        (&[CacheStale], "coredns_cache_served_stale_total", "Replies from expired entries."),
        (&[CacheDrop], "coredns_cache_drops_total", "Upstream replies that could not be cached."),
    ] {
        page.counter(Family { name, help }, &base, total(events));
    }
}
