//! The metrics that are states, read from the running service at each scrape.

use std::time::SystemTime;

use super::{Instance, Service};
use crate::cache::Kind;
use crate::forward::Standing;
use crate::metrics::{Family, Page};
use crate::pipeline::Route;
use crate::source::SourceKind;
use crate::source::hosts::ORPHANED;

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
    sources(&mut page, &service);
    upstreams(&mut page, &service);
    for route in service
        .routers
        .iter()
        .flat_map(|router| &router.routes)
        .filter(|route| route.block.config.prometheus.is_some())
    {
        directives(&mut page, route);
    }
    page.render()
}

fn seconds(from: SystemTime, to: SystemTime) -> f64 {
    to.duration_since(from).unwrap_or_default().as_secs_f64()
}

fn sources(page: &mut Page, service: &Service) {
    let now = SystemTime::now();
    let mut hosts_changed = None;
    for feed in service.feeds() {
        let (snapshot, condition) = (feed.snapshot(), feed.condition());
        let stale = condition.trouble.as_ref().map_or(0.0, |trouble| seconds(trouble.since, now));
        for (name, help, value) in [
            (
                "sidecar_dns_source_records",
                "Records that the source holds.",
                snapshot.records.len() as f64,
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
                (
                    "coredns_hosts_entries",
                    "Records in the hosts file.",
                    snapshot.records.len() as f64,
                ),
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
    let forwarders = || service.blocks.iter().flat_map(|block| &block.resolver.forwarders);
    let family = Family {
        name: "sidecar_dns_forwards_in_flight",
        help: "Queries that wait for an upstream.",
    };
    page.gauge(
        family,
        &[],
        forwarders().map(|forwarder| forwarder.in_flight()).sum::<usize>() as f64,
    );
    let mut standings = Vec::new();
    for forwarder in forwarders() {
        standings.extend(
            forwarder
                .upstreams()
                .iter()
                .map(|upstream| (upstream.standing(), upstream.address.socket)),
        );
    }
    // Where several directives share an upstream, the worst view is written last and stands.
    standings.sort();
    for (standing, address) in standings {
        for (name, help, value) in [
            (
                "sidecar_dns_upstream_healthy",
                "Whether the upstream is in use.",
                standing < Standing::Down,
            ),
            (
                "sidecar_dns_upstream_looping",
                "Whether the upstream sends our queries back.",
                standing == Standing::Looping,
            ),
        ] {
            page.gauge(Family { name, help }, &[("to", &address.to_string())], value.into());
        }
    }
}

fn directives(page: &mut Page, route: &Route) {
    let labels = &route.metric_labels;
    for name in &route.block.config.directives {
        let family = Family {
            name: "coredns_plugin_enabled",
            help: "Always 1, for each directive of each block.",
        };
        page.gauge(
            family,
            &[("server", &labels.server), ("zone", &labels.zone), ("view", ""), ("name", name)],
            1.0,
        );
    }
    let (Some(cache), Some(zones)) = (&route.block.resolver.cache, &labels.cache_zones) else {
        return;
    };
    for kind in Kind::ALL {
        let usage = cache.store(kind).usage();
        let labels = [
            ("server", labels.server.as_str()),
            ("zones", zones),
            ("view", ""),
            ("type", kind.as_str()),
        ];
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
