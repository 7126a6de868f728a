//! Lists what the server holds, for `status` and `records`.

use super::report::{CacheStatus, RecordReport, SourceStatus, Status};
use super::{Instance, feeds};
use crate::cache::Kind;
use crate::pipeline::Service;
use crate::source::age_seconds;
use crate::wire::NameRef;

pub(super) fn status(instance: &Instance) -> Status {
    let service = instance.service.load();
    let continuously = service
        .blocks
        .iter()
        .any(|block| block.config.ready.as_ref().is_some_and(|ready| ready.continuously));
    let unready = match instance.waiting.lock().clone() {
        Some(cause) => vec![cause],
        None => instance.unready(continuously),
    };
    let missing = instance.addresses.states().into_iter().filter(|(_, state)| state.is_missing);
    let sources = feeds(&service).into_iter().map(|feed| {
        let (snapshot, condition) = (feed.snapshot(), feed.condition());
        SourceStatus {
            kind: feed.kind,
            source: feed.label.clone(),
            records: condition.records,
            skipped: snapshot.skipped,
            age_seconds: age_seconds(condition.changed),
            trouble: condition.trouble.map(|trouble| trouble.cause),
        }
    });
    let caches = service.blocks.iter().filter_map(|block| {
        let cache = block.engines.cache.as_ref()?;
        let [success, denial] = Kind::ALL.map(|kind| cache.store(kind).usage());
        Some(CacheStatus {
            block: block.config.to_string(),
            entries: success.entries + denial.entries,
            bytes: success.bytes + denial.bytes,
        })
    });
    let resolvers = service.blocks.iter().filter_map(|block| block.engines.resolver.as_ref());
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        uptime_seconds: instance.started.elapsed().as_secs(),
        ready: unready.is_empty(),
        unready,
        listening: service.routers.iter().map(|router| router.address).collect(),
        missing_addresses: missing.map(|(address, _)| address).collect(),
        sources: sources.collect(),
        upstreams: resolvers.flat_map(|resolver| resolver.statuses(None)).collect(),
        caches: caches.collect(),
        kernel_cache: instance.kernel_cache_status(),
    }
}

/// What the service would answer with, by name. A record that several blocks serve is listed once.
pub(super) fn served_records(service: &Service, zone: NameRef<'_>) -> Vec<RecordReport> {
    let mut list = Vec::new();
    for block in &service.blocks {
        let zones = block.config.zones();
        let is_wanted = |name: NameRef<'_>| name.is_within(zone) && zones.contains(name);
        if let Some(sources) = &block.engines.sources {
            list.extend(sources.records(false, |record| is_wanted(record.name)));
        }
        list.extend(block.engines.zone_files.iter().flat_map(|source| source.records(is_wanted)));
    }
    list.sort_by_cached_key(|record| {
        (record.name.to_string(), record.overridden, record.address, record.origin.clone())
    });
    list.dedup();
    list
}
