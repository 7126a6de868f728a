//! Counters, and the page that shows them.
//!
//! What every query counts is kept for each thread (`counter`). What is rare, or off the hit path, is an
//! ordinary shared counter (here). What is a state rather than an event is read when the page is made.

mod counter;
mod floods;
mod labels;
mod page;
mod upstream;

use std::sync::LazyLock;
use std::time::Duration;

pub use counter::{Counter, PerThread, Series, Tally};
pub use floods::FLOODS;
pub use labels::{Label, RouteLabels, TypeLabel};
pub use page::{Family, Page};
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry};
pub use upstream::{PoolMetrics, UpstreamMetrics};

/// CoreDNS's buckets: from this, doubling.
pub const FIRST_BUCKET: Duration = Duration::from_micros(250);
pub const DURATION_BUCKETS: usize = 16;

pub static GLOBAL: LazyLock<Global> = LazyLock::new(Global::new);

pub struct Global {
    registry: Registry,
    pub panics: IntCounter,
    pub failed_reloads: IntCounter,
    pub reloads: IntCounter,
    pub all_upstreams_down: IntCounter,
    pub concurrency_rejects: IntCounter,
    pub dropped_log_lines: IntCounter,
    pub evicted_connections: IntCounter,
    dropped_packets: [IntCounter; Dropped::LABELS.len()],
    pub rejected_queries: IntCounterVec,
    upstream_durations: HistogramVec,
    upstream_timeouts: IntCounterVec,
    health_failures: IntCounterVec,
    connection_hits: IntCounterVec,
    connection_misses: IntCounterVec,
    loops: IntCounterVec,
}

/// Why a packet got no reply, or was not used.
#[derive(Debug, Clone, Copy)]
pub enum Dropped {
    TooShort,
    Response,
    SendFailed,
    UnexpectedReply,
}

impl Dropped {
    const LABELS: [&str; 4] = ["too_short", "response", "send_failed", "unexpected_reply"];

    pub fn count(self) {
        GLOBAL.dropped_packets[self as usize].inc();
    }
}

/// For reports, to the microsecond.
pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

pub fn duration_bounds() -> Vec<f64> {
    (0..DURATION_BUCKETS).map(|step| (FIRST_BUCKET * (1 << step)).as_secs_f64()).collect()
}

impl Global {
    fn new() -> Self {
        let registry = Registry::new();
        fn add<T: Collector + Clone + 'static>(
            registry: &Registry,
            metric: prometheus::Result<T>,
        ) -> T {
            let metric = metric.expect("a valid name");
            registry.register(Box::new(metric.clone())).expect("a unique name");
            metric
        }
        let counter = |name, help| add(&registry, IntCounter::new(name, help));
        let counters = |name, help, labels: &[&str]| {
            add(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        registry.register(Box::new(ProcessCollector::for_self())).expect("a unique name");
        let dropped = counters(
            "sidecar_dns_dropped_packets_total",
            "Packets that were dropped.",
            &["reason"],
        );
        let durations = HistogramOpts::new(
            "coredns_proxy_request_duration_seconds",
            "Time that upstreams took to reply.",
        );
        let by_proto = ["proxy_name", "to", "proto"];
        Self {
            panics: counter("coredns_panics_total", "Panics, each of which is a bug."),
            failed_reloads: counter(
                "coredns_reload_failed_total",
                "Reloads that left the old configuration in place.",
            ),
            reloads: counter("sidecar_dns_reloads_total", "Reloads that took effect."),
            all_upstreams_down: counter(
                "coredns_forward_healthcheck_broken_total",
                "Queries that found every upstream down.",
            ),
            concurrency_rejects: counter(
                "coredns_forward_max_concurrent_rejects_total",
                "Queries past max_concurrent.",
            ),
            dropped_log_lines: counter(
                "sidecar_dns_dropped_log_lines_total",
                "Log lines that the reader was too slow for.",
            ),
            evicted_connections: counter(
                "sidecar_dns_tcp_evictions_total",
                "TCP connections closed to make room.",
            ),
            dropped_packets: Dropped::LABELS.map(|reason| dropped.with_label_values(&[reason])),
            rejected_queries: counters(
                "sidecar_dns_rejected_queries_total",
                "Malformed or unsupported queries.",
                &["rcode"],
            ),
            upstream_durations: add(
                &registry,
                HistogramVec::new(
                    durations.buckets(duration_bounds()),
                    &["proxy_name", "to", "rcode"],
                ),
            ),
            upstream_timeouts: counters(
                "sidecar_dns_upstream_timeouts_total",
                "Queries that an upstream did not answer in time.",
                &["to"],
            ),
            health_failures: counters(
                "coredns_proxy_healthcheck_failures_total",
                "Failed health checks.",
                &["proxy_name", "to"],
            ),
            connection_hits: counters(
                "coredns_proxy_conn_cache_hits_total",
                "Upstream queries on an open socket.",
                &by_proto,
            ),
            connection_misses: counters(
                "coredns_proxy_conn_cache_misses_total",
                "Upstream queries that opened a socket.",
                &by_proto,
            ),
            loops: counters(
                "sidecar_dns_loops_total",
                "Forwarding loops that were found.",
                &["to"],
            ),
            registry,
        }
    }
}
