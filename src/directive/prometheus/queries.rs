//! What each query counts. Every thread has counters of its own, which a scrape adds up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::chain::{Arrival, Exchange, Plugin};
use crate::directive::{TABLE, plugin_name};
use crate::metrics::{
    DURATION_BUCKETS, FIRST_BUCKET, Label, Page, PerThread, RouteLabels, Tally, TypeLabel,
    duration_bounds,
};
use crate::wire::{Protocol, Query, Rcode};

const SIZE_BOUNDS: [usize; 14] =
    [0, 100, 200, 300, 400, 511, 1023, 2047, 4095, 8291, 16_000, 32_000, 48_000, 64_000];
const PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];
/// The `family` label of IPv4 and of IPv6.
const FAMILIES: [&str; 2] = ["1", "2"];
/// One slot for each row of the table, and one for replies that no directive made.
const PLUGINS: usize = TABLE.len() + 1;

/// The metrics of every route. Entries are never removed, so that counts survive a reload.
static ROUTES: Mutex<BTreeMap<RouteLabels, Arc<QueryMetrics>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Histogram {
    counts: [Tally; DURATION_BUCKETS + 1],
    sum: Tally,
}

impl Histogram {
    fn observe(&self, bucket: usize, value: u64, times: u64) {
        self.counts[bucket].add(times);
        self.sum.add(value * times);
    }

    fn observe_size(&self, size: usize, times: u64) {
        let bucket = SIZE_BOUNDS.iter().take_while(|bound| **bound < size).count();
        self.observe(bucket, size as u64, times);
    }
}

struct Tallies {
    requests: [[[Tally; TypeLabel::COUNT]; FAMILIES.len()]; PROTOCOLS.len()],
    responses: [[Tally; Rcode::BUCKETS]; PLUGINS],
    dnssec_ok: Tally,
    nanoseconds: Histogram,
    request_sizes: [Histogram; PROTOCOLS.len()],
    response_sizes: [Histogram; PROTOCOLS.len()],
}

/// Not derived, since arrays have a default only up to 32 elements.
impl Default for Tallies {
    fn default() -> Self {
        Self {
            requests: Default::default(),
            responses: std::array::from_fn(|_| Default::default()),
            dnssec_ok: Tally::default(),
            nanoseconds: Histogram::default(),
            request_sizes: Default::default(),
            response_sizes: Default::default(),
        }
    }
}

#[derive(Default)]
pub(super) struct QueryMetrics(PerThread<Tallies>);

impl QueryMetrics {
    pub fn named(labels: &RouteLabels) -> Arc<Self> {
        ROUTES.lock().entry(labels.clone()).or_default().clone()
    }

    #[inline]
    pub fn count_query(&self, query: &Query<'_>, arrival: &Arrival, times: u64) {
        let (counts, protocol) = (self.0.own(), arrival.protocol as usize);
        let family = usize::from(arrival.client_ip().is_ipv6());
        counts.requests[protocol][family][TypeLabel::of(query.record_type).0].add(times);
        counts.request_sizes[protocol].observe_size(query.packet.len(), times);
        if query.dnssec_ok() {
            counts.dnssec_ok.add(times);
        }
    }

    #[inline]
    pub fn count_reply(&self, exchange: &Exchange<'_>, took: Duration, times: u64) {
        let (counts, Exchange { arrival, reply, written, .. }) = (self.0.own(), exchange);
        counts.responses[usize::from(reply.plugin.0)][written.rcode.bucket()].add(times);
        counts.response_sizes[arrival.protocol as usize].observe_size(written.size, times);
        let nanoseconds = took.as_nanos() as u64;
        let steps = nanoseconds.saturating_sub(1) / FIRST_BUCKET.as_nanos() as u64;
        let bucket = (u64::BITS - steps.leading_zeros()) as usize;
        counts.nanoseconds.observe(bucket.min(DURATION_BUCKETS), nanoseconds, times);
    }

    fn collect_counters(&self, page: &mut Page, base: &[Label<'_>]) {
        // As in CoreDNS, a series appears with its first count.
        let mut count = |name, more: &[Label<'_>], value| {
            if value > 0 {
                page.counter(name, &[base, more].concat(), value);
            }
        };
        for protocol in PROTOCOLS {
            for (family, family_name) in FAMILIES.into_iter().enumerate() {
                for index in 0..TypeLabel::COUNT {
                    let value = self.0.total(|it| &it.requests[protocol as usize][family][index]);
                    let name = TypeLabel(index).text();
                    let more =
                        [("proto", protocol.as_str()), ("family", family_name), ("type", &name)];
                    count("coredns_dns_requests_total", &more, value);
                }
            }
        }
        for plugin in 0..PLUGINS {
            let name = plugin_name(Plugin(plugin as u8));
            for rcode in 0..Rcode::BUCKETS {
                let more = [("rcode", Rcode::bucket_name(rcode)), ("plugin", name)];
                let value = self.0.total(|it| &it.responses[plugin][rcode]);
                count("coredns_dns_responses_total", &more, value);
            }
        }
        let dnssec_ok = self.0.total(|it| &it.dnssec_ok);
        count("coredns_dns_do_requests_total", &[], dnssec_ok);
    }

    fn collect_histograms(&self, page: &mut Page, base: &[Label<'_>]) {
        let (counts, nanoseconds) = self.histogram(DURATION_BUCKETS, |it| &it.nanoseconds);
        page.histogram(
            "coredns_dns_request_duration_seconds",
            base,
            duration_bounds(),
            &counts,
            nanoseconds / 1e9,
        );
        for protocol in PROTOCOLS {
            let index = protocol as usize;
            let requests = self.histogram(SIZE_BOUNDS.len(), |it| &it.request_sizes[index]);
            let responses = self.histogram(SIZE_BOUNDS.len(), |it| &it.response_sizes[index]);
            for ((counts, sum), name) in [
                (requests, "coredns_dns_request_size_bytes"),
                (responses, "coredns_dns_response_size_bytes"),
            ] {
                let labels = [base, &[("proto", protocol.as_str())]].concat();
                let bounds = SIZE_BOUNDS.map(|bound| bound as f64).into();
                page.histogram(name, &labels, bounds, &counts, sum);
            }
        }
    }

    /// The counts of the first `bounds + 1` buckets, and the sum.
    fn histogram(&self, bounds: usize, pick: impl Fn(&Tallies) -> &Histogram) -> (Vec<u64>, f64) {
        let counts = (0..=bounds).map(|bucket| self.0.total(|it| &pick(it).counts[bucket]));
        (counts.collect(), self.0.total(|it| &pick(it).sum) as f64)
    }
}

pub fn collect(page: &mut Page) {
    for (labels, metrics) in ROUTES.lock().iter() {
        metrics.collect_counters(page, &labels.all());
        metrics.collect_histograms(page, &labels.all());
    }
}
