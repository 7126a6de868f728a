//! Lists what the server holds, for `status`, `records` and `explain`.

use std::collections::HashSet;
use std::time::SystemTime;

use super::report::{CacheStatus, RecordReport, SourceStatus, Status, UpstreamStatus};
use super::{Instance, Service};
use crate::cache::Kind;
use crate::forward::Forwarder;
use crate::pipeline::Block;
use crate::wire::NameRef;
use crate::zone::{Record, SourceKind};

fn age(time: SystemTime) -> u64 {
    time.elapsed().unwrap_or_default().as_secs()
}

pub(super) fn status(instance: &Instance) -> Status {
    let service = instance.service.load();
    let continuously = service
        .blocks
        .iter()
        .any(|block| block.config.ready.as_ref().is_some_and(|ready| ready.continuously));
    let unready = instance.unready(continuously);
    let sources = service.feeds().into_iter().map(|feed| {
        let (snapshot, condition) = (feed.snapshot(), feed.condition());
        SourceStatus {
            kind: feed.kind,
            source: feed.label.clone(),
            records: snapshot.records.len(),
            skipped: snapshot.skipped,
            age_seconds: age(condition.changed),
            trouble: condition.trouble.map(|trouble| trouble.cause),
        }
    });
    let caches = service.blocks.iter().filter_map(|block| {
        let cache = block.resolver.cache.as_ref()?;
        let [success, denial] = Kind::ALL.map(|kind| cache.store(kind).usage());
        Some(CacheStatus {
            block: block.config.to_string(),
            entries: success.entries + denial.entries,
            bytes: success.bytes + denial.bytes,
        })
    });
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        uptime_seconds: instance.started.elapsed().as_secs(),
        ready: unready.is_empty(),
        unready,
        listening: service.routers.iter().map(|router| router.address).collect(),
        sources: sources.collect(),
        upstreams: service.blocks.iter().flat_map(|block| upstreams(block, |_| true)).collect(),
        caches: caches.collect(),
    }
}

pub(super) fn upstreams(
    block: &Block,
    is_wanted: impl Fn(&Forwarder) -> bool,
) -> Vec<UpstreamStatus> {
    let mut list = Vec::new();
    for (forwarder, directive) in block
        .resolver
        .forwarders
        .iter()
        .zip(&block.config.forwards)
        .filter(|(forwarder, _)| is_wanted(forwarder))
    {
        list.extend(forwarder.upstreams().iter().map(|upstream| UpstreamStatus {
            directive: directive.at.to_string(),
            address: upstream.address.to_string(),
            standing: upstream.standing(),
        }));
    }
    list
}

/// What the service would answer with, by name. A record that several blocks serve is listed once.
pub(super) fn served_records(service: &Service, zone: NameRef<'_>) -> Vec<RecordReport> {
    let mut list = Vec::new();
    for block in &service.blocks {
        let zones = block.config.zones();
        list.extend(records(block, false, |record| {
            record.name.is_within(zone) && zones.contains(record.name)
        }));
    }
    list.sort_by_cached_key(|record| {
        (record.name.to_string(), record.overridden, record.address, record.origin.clone())
    });
    list.dedup();
    list
}

pub(super) fn records(
    block: &Block,
    to_loopback: bool,
    is_wanted: impl Fn(Record<'_>) -> bool,
) -> Vec<RecordReport> {
    let mut list = Vec::new();
    let mut from_endpoints = HashSet::new();
    for binding in block.sources.bindings() {
        let feed = binding.feed();
        let snapshot = feed.snapshot();
        let age_seconds = age(feed.condition().changed);
        for input in binding.inputs(&snapshot) {
            for record in input
                .records
                .iter()
                .filter_map(|record| input.served(record, to_loopback))
                .filter(|record| is_wanted(*record))
            {
                let name = record.name.to_name();
                if feed.kind == SourceKind::Endpoints {
                    from_endpoints.insert(name.clone());
                }
                list.push(RecordReport {
                    overridden: feed.kind == SourceKind::Hosts && from_endpoints.contains(&name),
                    name,
                    address: record.address,
                    ttl: binding.scope.ttl,
                    kind: feed.kind,
                    origin: record.origin.to_string(),
                    age_seconds,
                });
            }
        }
    }
    list
}
