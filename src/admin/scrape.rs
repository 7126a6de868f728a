//! The metrics that are states, read from the running service at each scrape.

use std::sync::atomic::Ordering;

use std::collections::{BTreeMap, HashSet};
use std::time::{Instant, SystemTime};

use crate::app::Instance;
use crate::files::ORPHANED;
use crate::metrics::{FLOODS, Family, Page};
use crate::pipeline::{Block, Service};
use crate::source::SourceKind;
use crate::upstream::HealthState;
use crate::{directive, traffic};

pub(super) fn render(instance: &Instance) -> String {
    let mut page = Page::default();
    let service = instance.service.load();
    let version = concat!("sidecar-dns-", env!("CARGO_PKG_VERSION"));
    let family =
        Family { name: "coredns_build_info", help: "Always 1, with the version as a label." };
    page.gauge(family, &[("version", version), ("revision", ""), ("goversion", "")], 1.0);
    let family =
        Family { name: "sidecar_dns_tcp_connections", help: "Open DNS connections from clients." };
    page.gauge(family, &[], instance.environment.connections.count() as f64);
    let family =
        Family { name: "sidecar_dns_watchers", help: "Running `top` and `tail` commands." };
    page.gauge(family, &[], traffic::watchers() as f64);
    let family =
        Family { name: "sidecar_dns_intercepting", help: "Whether we serve with --intercept." };
    page.gauge(family, &[], instance.is_intercepting.load(Ordering::Relaxed).into());
    let family = Family {
        name: "sidecar_dns_fallen_back",
        help: "Whether pods' queries to our own address are left to the cluster's DNS.",
    };
    page.gauge(family, &[], instance.lease.lock().cause().is_some().into());
    let family = Family {
        name: "sidecar_dns_reload_rejected",
        help: "Whether the Corefile was rejected, and an older one is in service.",
    };
    page.gauge(family, &[], instance.rejected_reload.lock().is_some().into());
    let busiest = FLOODS.busiest(Instant::now());
    let (client, rate) =
        busiest.map(|(client, rate)| (client.to_string(), rate)).unwrap_or_default();
    let family = Family {
        name: "sidecar_dns_busiest_client_misses",
        help: "Queries a second that no cache answered, of the client with the most.",
    };
    page.gauge(family, &[("client", &client)], rate);
    if let Some(watch) = service.service_watch() {
        let family = Family {
            name: "sidecar_dns_service_watch_synced",
            help: "Whether we hear of every Service that changes.",
        };
        page.gauge(family, &[], watch.trouble().is_none().into());
    }
    kernel_cache(&mut page, instance);
    addresses(&mut page, instance);
    sources(&mut page, &service);
    upstreams(&mut page, &service);
    for block in service.blocks.iter().filter(|block| block.config.has::<directive::Prometheus>()) {
        directives(&mut page, block);
    }
    directive::collect_queries(&mut page);
    page.render()
}

/// Before the counters of queries, since it adds its replies to them.
fn kernel_cache(page: &mut Page, instance: &Instance) {
    let Some(status) = instance.kernel_cache_status() else { return };
    for (name, help, count) in [
        (
            "sidecar_dns_kernel_cache_replies_total",
            "Queries that were answered in the kernel.",
            status.replies,
        ),
        (
            "sidecar_dns_pod_retries_total",
            "Copies that were sent of pods' queries that seemed lost.",
            status.retries,
        ),
        (
            "sidecar_dns_pod_queries_saved_total",
            "Pods' queries whose answer came by such a copy.",
            status.saved,
        ),
    ] {
        page.counter_at(Family { name, help }, &[], count);
    }
    for (name, help, value) in [
        (
            "sidecar_dns_kernel_cache_working",
            "Whether the kernel cache serves every pod.",
            status.trouble.is_none().into(),
        ),
        (
            "sidecar_dns_cluster_dns_down",
            "Whether the cluster's DNS answers no pod.",
            status.outage.into(),
        ),
        ("sidecar_dns_kernel_cache_entries", "Replies that the kernel holds.", status.entries),
        (
            "sidecar_dns_kernel_cache_interfaces",
            "Interfaces that the kernel cache is on.",
            status.interfaces.len(),
        ),
        ("sidecar_dns_kernel_cache_pods", "Pods that the kernel cache is in.", status.pods),
        (
            "sidecar_dns_kernel_cache_skipped_pods",
            "Pods that the kernel cache could not be attached in.",
            status.skipped_pods,
        ),
    ] {
        page.gauge(Family { name, help }, &[], value as f64);
    }
}

fn addresses(page: &mut Page, instance: &Instance) {
    let missing = Family {
        name: "sidecar_dns_address_missing",
        help: "Whether an address that we listen on is on no interface.",
    };
    let losses = Family {
        name: "sidecar_dns_address_losses_total",
        help: "Times that an address that we listen on went missing.",
    };
    for (address, state) in instance.addresses.states() {
        let labels = [("address", &*address.to_string())];
        page.gauge(missing, &labels, state.is_missing.into());
        page.counter_at(losses, &labels, state.losses);
    }
}

fn seconds(from: SystemTime, to: SystemTime) -> f64 {
    to.duration_since(from).unwrap_or_default().as_secs_f64()
}

fn sources(page: &mut Page, service: &Service) {
    let now = SystemTime::now();
    let mut hosts_changed = None;
    // Feeds may have the same labels, as a zone file's do for two zones. The last one written stands.
    let (troubled, synced): (Vec<_>, Vec<_>) =
        service.feeds().into_iter().partition(|feed| feed.condition().trouble.is_some());
    for feed in synced.into_iter().chain(troubled) {
        let (snapshot, condition) = (feed.snapshot(), feed.condition());
        let stale = condition.trouble.as_ref().map_or(0.0, |trouble| seconds(trouble.since, now));
        for (name, help, value) in [
            (
                "sidecar_dns_source_records",
                "Records that the source holds.",
                condition.records as f64,
            ),
            (
                "sidecar_dns_source_synced",
                "Whether the records are current.",
                condition.trouble.is_none().into(),
            ),
            (
                "sidecar_dns_source_stale_seconds",
                "How long the source has been out of sync.",
                stale,
            ),
            (
                "sidecar_dns_source_age_seconds",
                "Time since the records last changed.",
                seconds(condition.changed, now),
            ),
            (
                "sidecar_dns_source_skipped_entries",
                "Entries or objects left out as invalid.",
                snapshot.skipped as f64,
            ),
        ] {
            page.gauge(
                Family { name, help },
                &[("kind", feed.kind.as_str()), ("source", &feed.label)],
                value,
            );
        }
        if feed.kind == SourceKind::Hosts {
            let is_orphaned = condition.trouble.is_some_and(|trouble| trouble.cause == ORPHANED);
            for (name, help, value) in [
                ("coredns_hosts_entries", "Records in the hosts file.", condition.records as f64),
                (
                    "sidecar_dns_hosts_mount_deleted",
                    "Whether the file is a mount of a deleted file.",
                    is_orphaned.into(),
                ),
            ] {
                page.gauge(Family { name, help }, &[("hostsfile", &feed.label)], value);
            }
            hosts_changed = hosts_changed.max(Some(condition.changed));
        }
    }
    if let Some(changed) = hosts_changed {
        let family = Family {
            name: "coredns_hosts_reload_timestamp_seconds",
            help: "When a hosts file last changed.",
        };
        page.gauge(family, &[], seconds(SystemTime::UNIX_EPOCH, changed));
    }
}

fn upstreams(page: &mut Page, service: &Service) {
    let family = Family {
        name: "sidecar_dns_forwards_in_flight",
        help: "Queries that wait for an upstream.",
    };
    page.gauge(
        family,
        &[],
        service.forwarders().map(|forwarder| forwarder.in_flight()).sum::<usize>() as f64,
    );
    let family = Family {
        name: "sidecar_dns_upstream_failing",
        help: "Whether the upstream answers only with errors.",
    };
    let mut failing = BTreeMap::<_, bool>::new();
    for upstream in service.forwarders().flat_map(|forwarder| forwarder.upstreams().to_vec()) {
        *failing.entry(upstream.address.socket).or_default() |= upstream.is_failing();
    }
    for (address, is_failing) in failing {
        page.gauge(family, &[("to", &address.to_string())], is_failing.into());
    }
    let mut states = Vec::new();
    for forwarder in service.forwarders() {
        states.extend(
            forwarder
                .upstreams()
                .iter()
                .map(|upstream| (upstream.state(), upstream.address.socket)),
        );
    }
    // Where several directives share an upstream, the worst view is written last and stands.
    states.sort();
    for (state, address) in states {
        for (name, help, value) in [
            (
                "sidecar_dns_upstream_healthy",
                "Whether the upstream is in use.",
                state < HealthState::Down,
            ),
            (
                "sidecar_dns_upstream_looping",
                "Whether the upstream sends our queries back.",
                state == HealthState::Looping,
            ),
        ] {
            page.gauge(Family { name, help }, &[("to", &address.to_string())], value.into());
        }
    }
}

fn directives(page: &mut Page, block: &Block) {
    let help = "Always 1, for each directive of each block.";
    let family = Family { name: "coredns_plugin_enabled", help };
    let mut servers = HashSet::new();
    for (_, route) in &block.routes {
        for name in block.config.names() {
            page.gauge(family, &[&route.labels.all()[..], &[("name", name)]].concat(), 1.0);
        }
        if servers.insert(&route.labels.server) {
            route.chain.stages.iter().for_each(|stage| stage.handler.scrape(page, &route.labels));
        }
    }
}
