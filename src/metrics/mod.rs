//! Counters, and the page that shows them.
//!
//! What every query counts is kept for each thread (`counter`). What is rare, or off the hit path, is an
//! ordinary shared counter (here). What is a state rather than an event is read when the page is made.
//! `help.txt` has a line for each metric: its name, and what it means.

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
pub use page::Page;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry};
pub use upstream::{PoolMetrics, UpstreamMetrics};

/// The first latency bucket. As in CoreDNS, each later one is twice as large.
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

fn help(name: &str) -> &'static str {
    let mut lines = include_str!("help.txt").lines();
    let text = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    text.expect("help.txt has every metric")
}

fn register<T: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<T>,
) -> T {
    let metric = metric.expect("a valid name");
    registry.register(Box::new(metric.clone())).expect("a unique name");
    metric
}

impl Global {
    fn new() -> Self {
        let registry = Registry::new();
        registry.register(Box::new(ProcessCollector::for_self())).expect("a unique name");
        let options = |name| Opts::new(name, help(name));
        let counter = |name| register(&registry, IntCounter::with_opts(options(name)));
        let counters =
            |name, labels: &[&str]| register(&registry, IntCounterVec::new(options(name), labels));
        let dropped = counters("sidecar_dns_dropped_packets_total", &["reason"]);
        let durations = HistogramOpts::from(options("coredns_proxy_request_duration_seconds"));
        let durations =
            HistogramVec::new(durations.buckets(duration_bounds()), &["proxy_name", "to", "rcode"]);
        let (by_upstream, by_proto) = (["proxy_name", "to"], ["proxy_name", "to", "proto"]);
        Self {
            panics: counter("coredns_panics_total"),
            failed_reloads: counter("coredns_reload_failed_total"),
            reloads: counter("sidecar_dns_reloads_total"),
            all_upstreams_down: counter("coredns_forward_healthcheck_broken_total"),
            concurrency_rejects: counter("coredns_forward_max_concurrent_rejects_total"),
            dropped_log_lines: counter("sidecar_dns_dropped_log_lines_total"),
            evicted_connections: counter("sidecar_dns_tcp_evictions_total"),
            dropped_packets: Dropped::LABELS.map(|reason| dropped.with_label_values(&[reason])),
            rejected_queries: counters("sidecar_dns_rejected_queries_total", &["rcode"]),
            upstream_durations: register(&registry, durations),
            upstream_timeouts: counters("sidecar_dns_upstream_timeouts_total", &["to"]),
            health_failures: counters("coredns_proxy_healthcheck_failures_total", &by_upstream),
            connection_hits: counters("coredns_proxy_conn_cache_hits_total", &by_proto),
            connection_misses: counters("coredns_proxy_conn_cache_misses_total", &by_proto),
            loops: counters("sidecar_dns_loops_total", &["to"]),
            registry,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    /// Some metrics appear only in states that no other test scrapes.
    #[test]
    fn the_help_is_for_just_the_metrics_that_the_source_names() {
        let literal = regex::Regex::new(r#""((?:coredns|sidecar_dns)_\w+)""#).unwrap();
        let mut named = BTreeSet::new();
        for path in glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/src/**/*.rs")).unwrap() {
            let text = std::fs::read_to_string(path.unwrap()).unwrap();
            named.extend(literal.captures_iter(&text).map(|it| it[1].to_owned()));
        }
        let lines = include_str!("help.txt").lines();
        assert_eq!(named, lines.map(|line| line.split(' ').next().unwrap().to_owned()).collect());
    }
}
