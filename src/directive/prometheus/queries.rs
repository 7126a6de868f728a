//! What each query counts. Every thread has counters of its own, which a scrape adds up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::chain::{Arrival, Exchange, Plugin};
use crate::directive::{TABLE, plugin_name};
use crate::metrics::{
    DURATION_BUCKETS, FIRST_BUCKET, Family, Label, Page, PerThread, RouteLabels, Tally, TypeLabel,
    duration_bounds,
};
use crate::wire::{Protocol, Query, Rcode, Written};

const SIZE_BOUNDS: [usize; 14] =
    [0, 100, 200, 300, 400, 511, 1023, 2047, 4095, 8291, 16_000, 32_000, 48_000, 64_000];
const PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];
/// The `family` label of IPv4 and of IPv6.
const FAMILIES: [&str; 2] = ["1", "2"];
/// Each row of the table, and no directive.
const PLUGINS: usize = TABLE.len() + 1;

/// Entries stay, so that counts survive a reload.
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

/// What is counted of a query.
#[derive(Clone, Copy)]
struct Request {
    protocol: Protocol,
    is_ipv6: bool,
    record_type: TypeLabel,
    size: usize,
    dnssec_ok: bool,
}

impl Request {
    #[inline]
    fn of(query: &Query<'_>, arrival: &Arrival) -> Self {
        Self {
            protocol: arrival.protocol,
            is_ipv6: arrival.client_ip().is_ipv6(),
            record_type: TypeLabel::of(query.record_type),
            size: query.packet.len(),
            dnssec_ok: query.dnssec_ok(),
        }
    }
}

struct Counts {
    requests: [[[Tally; TypeLabel::COUNT]; FAMILIES.len()]; PROTOCOLS.len()],
    responses: [[Tally; Rcode::BUCKETS]; PLUGINS],
    dnssec_ok: Tally,
    nanoseconds: Histogram,
    request_sizes: [Histogram; PROTOCOLS.len()],
    response_sizes: [Histogram; PROTOCOLS.len()],
}

/// Not derived, since arrays have a default only up to 32 elements.
impl Default for Counts {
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

impl Counts {
    #[inline]
    fn add_request(&self, request: Request, times: u64) {
        let (protocol, family) = (request.protocol as usize, usize::from(request.is_ipv6));
        self.requests[protocol][family][request.record_type.0].add(times);
        self.request_sizes[protocol].observe_size(request.size, times);
        if request.dnssec_ok {
            self.dnssec_ok.add(times);
        }
    }

    #[inline]
    fn add_response(
        &self,
        protocol: Protocol,
        plugin: Plugin,
        written: &Written,
        time: Duration,
        times: u64,
    ) {
        self.responses[usize::from(plugin.0)][written.rcode.bucket()].add(times);
        self.response_sizes[protocol as usize].observe_size(written.size, times);
        let nanoseconds = time.as_nanos() as u64;
        let steps = nanoseconds.saturating_sub(1) / FIRST_BUCKET.as_nanos() as u64;
        let bucket = (u64::BITS - steps.leading_zeros()) as usize;
        self.nanoseconds.observe(bucket.min(DURATION_BUCKETS), nanoseconds, times);
    }
}

#[derive(Default)]
pub(super) struct QueryMetrics(PerThread<Counts>);

impl QueryMetrics {
    pub fn named(labels: &RouteLabels) -> Arc<Self> {
        ROUTES.lock().entry(labels.clone()).or_default().clone()
    }

    pub fn count_query(&self, query: &Query<'_>, arrival: &Arrival) {
        self.0.own().add_request(Request::of(query, arrival), 1);
    }

    pub fn count_reply(&self, Exchange { arrival, reply, written, .. }: &Exchange<'_>) {
        self.0.own().add_response(
            arrival.protocol,
            reply.plugin,
            written,
            arrival.time.elapsed(),
            1,
        );
    }

    /// The kernel takes less time than it would take to measure it.
    pub fn count_repeats(
        &self,
        Exchange { query, arrival, reply, written }: &Exchange<'_>,
        times: u64,
    ) {
        self.0.own().add_request(Request::of(query, arrival), times);
        self.0.own().add_response(arrival.protocol, reply.plugin, written, Duration::ZERO, times);
    }

    fn collect_counters(&self, page: &mut Page, base: &[Label<'_>]) {
        // As in CoreDNS, a series appears with its first count.
        let mut count = |name, help, more: &[Label<'_>], value| {
            if value > 0 {
                page.counter(Family { name, help }, &[base, more].concat(), value);
            }
        };
        for protocol in PROTOCOLS {
            for (family, family_name) in FAMILIES.into_iter().enumerate() {
                for index in 0..TypeLabel::COUNT {
                    let value = self.0.total(|it| &it.requests[protocol as usize][family][index]);
                    let name = TypeLabel(index).text();
                    let more =
                        [("proto", protocol.as_str()), ("family", family_name), ("type", &name)];
                    count("coredns_dns_requests_total", "Queries received.", &more, value);
                }
            }
        }
        for plugin in 0..PLUGINS {
            let name = plugin_name(Plugin(plugin as u8));
            for rcode in 0..Rcode::BUCKETS {
                let more = [("rcode", Rcode::bucket_name(rcode)), ("plugin", name)];
                let value = self.0.total(|it| &it.responses[plugin][rcode]);
                count("coredns_dns_responses_total", "Replies sent.", &more, value);
            }
        }
        let dnssec_ok = self.0.total(|it| &it.dnssec_ok);
        count("coredns_dns_do_requests_total", "Queries with the DO bit.", &[], dnssec_ok);
    }

    fn collect_histograms(&self, page: &mut Page, base: &[Label<'_>]) {
        let (counts, nanoseconds) = self.histogram(DURATION_BUCKETS, |it| &it.nanoseconds);
        let help = "Time from a query to its reply.";
        let family = Family { name: "coredns_dns_request_duration_seconds", help };
        page.histogram(family, base, duration_bounds(), &counts, nanoseconds / 1e9);
        for protocol in PROTOCOLS {
            let index = protocol as usize;
            let requests = self.histogram(SIZE_BOUNDS.len(), |it| &it.request_sizes[index]);
            let responses = self.histogram(SIZE_BOUNDS.len(), |it| &it.response_sizes[index]);
            for ((counts, sum), name, help) in [
                (requests, "coredns_dns_request_size_bytes", "Sizes of queries."),
                (responses, "coredns_dns_response_size_bytes", "Sizes of replies."),
            ] {
                let labels = [base, &[("proto", protocol.as_str())]].concat();
                let bounds = SIZE_BOUNDS.map(|bound| bound as f64).into();
                page.histogram(Family { name, help }, &labels, bounds, &counts, sum);
            }
        }
    }

    /// The counts of the first `bounds + 1` buckets, and the sum.
    fn histogram(&self, bounds: usize, pick: impl Fn(&Counts) -> &Histogram) -> (Vec<u64>, f64) {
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
