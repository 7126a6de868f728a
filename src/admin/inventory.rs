//! Lists what the server holds, for `status` and `records`.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::report::{
    CacheStatus, RecordReport, SearchShortcutStatus, ServiceWatchStatus, SourceStatus, Status,
    UpstreamStatus,
};
use crate::app::Instance;
use crate::cache::Kind;
use crate::corefile::Severity;
use crate::directive::Ready;
use crate::pipeline::Pipeline;
use crate::source::{Feed, age_seconds};
use crate::upstream::Condition;
use crate::wire::NameRef;

pub(super) fn status(instance: &Instance, counted: &Mutex<ServedCounts>) -> Status {
    let pipeline = instance.pipeline.load_full();
    // Refresh the transparent cache first, since that adds its replies to the caches' hits.
    instance.running_kernel_cache().inspect(|it| it.refresh());
    let kernel_cache = instance.kernel_cache_status();
    let continuously = pipeline
        .blocks
        .iter()
        .any(|block| block.config.all::<Ready>().iter().any(|ready| ready.continuously));
    let unready = instance.unready(continuously);
    let missing = instance.addresses.states().into_iter().filter(|(_, state)| state.is_missing);
    let reload_error = instance.rejected_reload.lock().as_ref().and_then(|problems| {
        problems.iter().find(|problem| problem.severity == Severity::Error).map(Into::into)
    });
    let feeds = pipeline.feeds();
    let counts = counted.lock().get(&pipeline, &feeds);
    let sources = feeds.iter().zip(counts).map(|(feed, records)| {
        let (snapshot, condition) = (feed.snapshot(), feed.condition());
        let zone_file = pipeline.zone_files().find(|file| Arc::ptr_eq(&file.feed, feed));
        SourceStatus {
            kind: feed.kind,
            source: feed.label.clone(),
            zone: zone_file.map(|file| file.origin.clone()),
            records,
            held: condition.records,
            skipped: snapshot.skipped,
            age_seconds: age_seconds(condition.changed),
            trouble: condition.trouble.map(|trouble| trouble.cause),
        }
    });
    let caches = pipeline.blocks.iter().filter_map(|block| {
        let cache = block.engines.cache.as_ref()?;
        let [success, denial] = Kind::ALL.map(|kind| cache.held(kind));
        Some(CacheStatus {
            block: block.config.to_string(),
            entries: success.entries + denial.entries,
            bytes: success.bytes + denial.bytes,
            last_minute: cache.lookups.last_minute(),
        })
    });
    let resolvers = pipeline.blocks.iter().filter_map(|block| block.engines.resolver.as_ref());
    let mut upstreams: Vec<_> = resolvers.flat_map(|resolver| resolver.statuses(None)).collect();
    if instance.intercepts {
        // Queries that go on to CoreDNS use no `forward`. Only one `forward` surveys the replicas, so the others' idle
        // rows for the same address are left out.
        let is_idle = |it: &UpstreamStatus| {
            it.last_minute.queries == 0
                && matches!(it.state, Condition::Healthy | Condition::Silent)
        };
        let busy = upstreams.iter().filter(|it| !is_idle(it));
        let mut shown: HashSet<_> = busy.map(|it| it.address.clone()).collect();
        upstreams.retain(|it| !is_idle(it) || shown.insert(it.address.clone()));
    }
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        uptime_seconds: instance.started.elapsed().as_secs(),
        ready: unready.is_empty(),
        unready,
        listening: pipeline.routers.iter().map(|router| router.address).collect(),
        missing_addresses: missing.map(|(address, _)| address).collect(),
        fallback: instance.lease.lock().cause().map(Into::into),
        reload_error,
        sources: sources.collect(),
        upstreams,
        service_watch: pipeline.service_watch().map(|it| ServiceWatchStatus {
            lately_changed: it.changes().lately_changed(),
            trouble: it.trouble(),
        }),
        search_shortcut: pipeline
            .search_shortcut()
            .map(|it| it.off())
            .map(|cause| SearchShortcutStatus { on: cause.is_none(), cause }),
        caches: caches.collect(),
        kernel_cache,
    }
}

/// The last result of [`count_served`]. Counting reads every record, and a readiness probe runs `status`
/// every few seconds.
#[derive(Default)]
pub(super) struct ServedCounts {
    pipeline: Weak<Pipeline>,
    /// Each feed's version, read before its records were.
    versions: Vec<u64>,
    counts: Vec<usize>,
}

impl ServedCounts {
    /// Counts again only after a reload, or a change of some feed's records.
    fn get(&mut self, pipeline: &Arc<Pipeline>, feeds: &[&Arc<Feed>]) -> Vec<usize> {
        let versions: Vec<_> = feeds.iter().map(|feed| feed.condition().version).collect();
        let current = Arc::downgrade(pipeline);
        if !self.pipeline.ptr_eq(&current) || self.versions != versions {
            *self = Self { pipeline: current, versions, counts: count_served(pipeline, feeds) };
        }
        self.counts.clone()
    }
}

/// How many lines of [`served_records`] each feed has. It keeps only a hash of each, to save memory.
fn count_served(pipeline: &Pipeline, feeds: &[&Arc<Feed>]) -> Vec<usize> {
    let hasher = foldhash::quality::RandomState::default();
    let place = |feed: &Arc<Feed>| feeds.iter().position(|known| Arc::ptr_eq(known, feed));
    let mut hashes = vec![Vec::new(); feeds.len()];
    for block in &pipeline.blocks {
        let zones = &block.config.zones;
        if let Some(sources) = &block.engines.sources {
            sources.for_each_record(
                false,
                |record| zones.contains(record.name),
                |it| {
                    if let Some(place) = place(it.feed) {
                        hashes[place].push(hasher.hash_one((it.record, it.ttl, it.overridden)));
                    }
                },
            );
        }
        for source in &block.engines.zone_files {
            let zone = source.zone();
            let (Some(place), Some(zone)) = (place(&source.feed), &*zone) else { continue };
            let served = zone.records().filter(|(owner, _)| zones.contains(*owner));
            hashes[place].extend(served.map(|it| hasher.hash_one(it)));
        }
    }
    let count_distinct = |mut hashes: Vec<u64>| {
        hashes.sort_unstable();
        hashes.chunk_by(u64::eq).count()
    };
    hashes.into_iter().map(count_distinct).collect()
}

/// What the pipeline would answer with, by name. A record that several blocks serve is listed once.
pub(super) fn served_records(pipeline: &Pipeline, zone: NameRef<'_>) -> Vec<RecordReport> {
    let mut list = Vec::new();
    for block in &pipeline.blocks {
        let zones = &block.config.zones;
        let is_wanted = |name: NameRef<'_>| name.is_within(zone) && zones.contains(name);
        if let Some(sources) = &block.engines.sources {
            list.extend(sources.records(false, |record| is_wanted(record.name)));
        }
        list.extend(block.engines.zone_files.iter().flat_map(|source| source.records(is_wanted)));
    }
    list.sort_by_cached_key(|record| {
        let RecordReport { name, overridden, address, origin, ttl, .. } = record;
        (name.to_string(), *overridden, *address, origin.clone(), *ttl)
    });
    // Ages are ignored, since the clock may have ticked between reading two blocks.
    list.dedup_by(|later, first| {
        RecordReport { age_seconds: first.age_seconds, ..later.clone() } == *first
    });
    list
}
