//! The metrics that are states, read from the running pipeline at each scrape.

use std::collections::{BTreeMap, HashSet};
use std::time::{Instant, SystemTime};

use crate::app::Instance;
use crate::metrics::{FLOODS, Page, duration_bounds};
use crate::pipeline::{Block, Pipeline};
use crate::pods::{Totals, UNKNOWN_NAMESPACE};
use crate::source::SourceKind;
use crate::upstream::HealthState;
use crate::{directive, pod_names, traffic};

pub(super) fn render(instance: &Instance) -> String {
    let mut page = Page::default();
    let pipeline = instance.pipeline.load();
    let version = concat!("sidecar-dns-", env!("CARGO_PKG_VERSION"));
    let build = [("version", version), ("revision", ""), ("goversion", "")];
    page.gauge("coredns_build_info", &build, 1.0);
    page.gauge("sidecar_dns_tcp_connections", &[], instance.environment.connections.count() as f64);
    page.gauge("sidecar_dns_watchers", &[], traffic::watchers() as f64);
    page.gauge("sidecar_dns_intercepting", &[], instance.intercepts.into());
    page.gauge("sidecar_dns_fallen_back", &[], instance.lease.lock().cause().is_some().into());
    let is_rejected = instance.rejected_reload.lock().is_some();
    page.gauge("sidecar_dns_reload_rejected", &[], is_rejected.into());
    let busiest = FLOODS.busiest(Instant::now());
    let (client, rate) =
        busiest.map(|(client, rate)| (client.to_string(), rate)).unwrap_or_default();
    let pod = busiest.and_then(|(client, _)| pod_names::of(client)).map(|it| it.to_string());
    let labels = [("client", &*client), ("client_pod", pod.as_deref().unwrap_or_default())];
    page.gauge("sidecar_dns_busiest_client_misses", &labels, rate);
    if let Some(watch) = pipeline.service_watch() {
        page.gauge("sidecar_dns_service_watch_synced", &[], watch.trouble().is_none().into());
    }
    if let Some(shortcut) = pipeline.search_shortcut() {
        page.gauge("sidecar_dns_search_shortcut_on", &[], shortcut.is_on().into());
    }
    kernel_cache(&mut page, instance);
    addresses(&mut page, instance);
    sources(&mut page, &pipeline);
    upstreams(&mut page, &pipeline);
    for block in pipeline.blocks.iter().filter(|block| block.config.has::<directive::Prometheus>())
    {
        directives(&mut page, block);
    }
    directive::collect_queries(&mut page);
    // Two pods answer at one address during an upgrade, so each says which it is.
    let pod = std::env::var("POD_NAME").ok().filter(|it| !it.is_empty());
    page.render(pod.as_deref().map(|name| ("pod", name)))
}

fn kernel_cache(page: &mut Page, instance: &Instance) {
    let Some(status) = instance.kernel_cache_status() else { return };
    page.counter_at("sidecar_dns_kernel_cache_replies_total", &[], status.replies);
    page.counter_at("sidecar_dns_pod_retries_total", &[], status.retries);
    page.counter_at("sidecar_dns_pod_queries_saved_total", &[], status.saved);
    for (reason, count) in status.given_up {
        page.counter_at(
            "sidecar_dns_pod_queries_given_up_total",
            &[("reason", reason.as_str())],
            count,
        );
    }
    page.gauge("sidecar_dns_kernel_cache_working", &[], status.trouble.is_none().into());
    page.gauge("sidecar_dns_cluster_dns_down", &[], status.outage.into());
    page.gauge("sidecar_dns_kernel_cache_entries", &[], status.entries as f64);
    page.gauge("sidecar_dns_kernel_cache_interfaces", &[], status.interfaces.len() as f64);
    page.gauge("sidecar_dns_kernel_cache_pods", &[], status.pods as f64);
    page.gauge("sidecar_dns_kernel_cache_skipped_pods", &[], status.skipped_pods as f64);
    let left_out = status.left_out_pods + status.unidentified_pods;
    page.gauge("sidecar_dns_kernel_cache_left_out_pods", &[], left_out as f64);
    page.gauge("sidecar_dns_kernel_cache_observe_only", &[], status.observe_only.into());
    page.counter_at("sidecar_dns_kernel_cache_own_queries_total", &[], status.own_queries);
    let mut totals = instance.running_kernel_cache().map(|it| it.totals()).unwrap_or_default();
    // So that these metrics exist on a node that has had no pod yet.
    if totals.is_empty() {
        totals.insert(UNKNOWN_NAMESPACE.into(), Totals::default());
    }
    for (name, totals) in totals {
        namespace(page, &name, &totals);
    }
}

/// The label is not `namespace`, because Prometheus puts the sidecar-dns pod's namespace there.
fn namespace(page: &mut Page, name: &str, Totals { counts, waits, waited }: &Totals) {
    let label = ("client_namespace", name);
    for (way, count) in [
        ("kernel", counts.kernel),
        ("server", counts.server),
        ("cluster", counts.cluster),
        ("elsewhere", counts.elsewhere),
    ] {
        page.counter_at("sidecar_dns_namespace_queries_total", &[label, ("to", way)], count);
    }
    page.counter_at("sidecar_dns_namespace_avoidable_queries_total", &[label], counts.avoidable);
    page.counter_at("sidecar_dns_namespace_rescued_queries_total", &[label], counts.rescued);
    page.counter_at("sidecar_dns_namespace_lost_queries_total", &[label], counts.lost);
    let seconds = waited.as_secs_f64();
    page.histogram(
        "sidecar_dns_namespace_wait_seconds",
        &[label],
        duration_bounds(),
        waits,
        seconds,
    );
}

fn addresses(page: &mut Page, instance: &Instance) {
    for (address, state) in instance.addresses.states() {
        let labels = [("address", &*address.to_string())];
        page.gauge("sidecar_dns_address_missing", &labels, state.is_missing.into());
        page.counter_at("sidecar_dns_address_losses_total", &labels, state.losses);
    }
}

fn seconds(from: SystemTime, to: SystemTime) -> f64 {
    to.duration_since(from).unwrap_or_default().as_secs_f64()
}

fn sources(page: &mut Page, pipeline: &Pipeline) {
    let now = SystemTime::now();
    let mut hosts_changed = None;
    // Feeds may share labels, as one zone file does for two zones. The last write wins, so those with trouble go last.
    let (troubled, synced): (Vec<_>, Vec<_>) =
        pipeline.feeds().into_iter().partition(|feed| feed.condition().trouble.is_some());
    for feed in synced.into_iter().chain(troubled) {
        let (snapshot, condition) = (feed.snapshot(), feed.condition());
        let stale = condition.trouble.as_ref().map_or(0.0, |trouble| seconds(trouble.since, now));
        let labels = [("kind", feed.kind.as_str()), ("source", &feed.label)];
        page.gauge("sidecar_dns_source_records", &labels, condition.records as f64);
        page.gauge("sidecar_dns_source_synced", &labels, condition.trouble.is_none().into());
        page.gauge("sidecar_dns_source_stale_seconds", &labels, stale);
        page.gauge("sidecar_dns_source_age_seconds", &labels, seconds(condition.changed, now));
        page.gauge("sidecar_dns_source_skipped_entries", &labels, snapshot.skipped as f64);
        if feed.kind == SourceKind::Hosts {
            let is_orphaned = condition.trouble.is_some_and(|trouble| trouble.is_orphan);
            let labels = [("hostsfile", &*feed.label)];
            page.gauge("coredns_hosts_entries", &labels, condition.records as f64);
            page.gauge("sidecar_dns_hosts_mount_deleted", &labels, is_orphaned.into());
            hosts_changed = hosts_changed.max(Some(condition.changed));
        }
    }
    if let Some(changed) = hosts_changed {
        page.gauge(
            "coredns_hosts_reload_timestamp_seconds",
            &[],
            seconds(SystemTime::UNIX_EPOCH, changed),
        );
    }
}

fn upstreams(page: &mut Page, pipeline: &Pipeline) {
    let in_flight: usize = pipeline.forwarders().map(|forwarder| forwarder.in_flight()).sum();
    page.gauge("sidecar_dns_forwards_in_flight", &[], in_flight as f64);
    // Where several directives share an upstream, the worst state is reported.
    let mut worst = BTreeMap::new();
    for upstream in pipeline.forwarders().flat_map(|forwarder| forwarder.upstreams().to_vec()) {
        let (state, is_failing, is_slow) =
            (upstream.state(), upstream.is_failing(), upstream.is_slow_to_probes());
        let known = worst.entry(upstream.address.socket).or_insert((state, is_failing, is_slow));
        *known = (state.max(known.0), is_failing || known.1, is_slow || known.2);
    }
    for (address, (state, is_failing, is_slow)) in worst {
        let labels = [("to", &*address.to_string())];
        page.gauge("sidecar_dns_upstream_slow_to_probes", &labels, is_slow.into());
        page.gauge("sidecar_dns_upstream_failing", &labels, is_failing.into());
        page.gauge("sidecar_dns_upstream_healthy", &labels, (state < HealthState::Down).into());
        page.gauge("sidecar_dns_upstream_looping", &labels, (state == HealthState::Looping).into());
    }
}

fn directives(page: &mut Page, block: &Block) {
    let mut servers = HashSet::new();
    for (_, route) in &block.routes {
        for name in block.config.names() {
            let labels = [&route.labels.all()[..], &[("name", name)]].concat();
            page.gauge("coredns_plugin_enabled", &labels, 1.0);
        }
        if servers.insert(&route.labels.server) {
            route.chain.stages.iter().for_each(|stage| stage.handler.scrape(page, &route.labels));
        }
    }
}
