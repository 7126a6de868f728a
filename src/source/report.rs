//! Lists the records of sources, for `records` and `explain`.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Feed, SourceKind, Sources, ZoneFile};
use crate::wire::{Name, NameRef};
use crate::zone::Record;
use crate::zone::file::data_text;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RecordReport {
    pub name: Name,
    /// Absent for a zone file's records of other types than A and AAAA.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// Only a zone file's records have these.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub record_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
    pub ttl: u32,
    pub kind: SourceKind,
    /// `FILE:LINE`, or the EndpointSlice.
    pub origin: String,
    /// The time since the source last changed.
    pub age_seconds: u64,
    /// A source that comes first has the same name, so this record is not served.
    pub overridden: bool,
}

pub fn age_seconds(time: SystemTime) -> u64 {
    time.elapsed().unwrap_or_default().as_secs()
}

/// A record as one directive serves it.
pub struct ServedRecord<'a> {
    pub record: Record<'a>,
    pub ttl: u32,
    pub overridden: bool,
    pub feed: &'a Arc<Feed>,
}

impl Sources {
    pub fn for_each_record(
        &self,
        to_loopback: bool,
        is_wanted: impl Fn(Record<'_>) -> bool,
        mut visit: impl FnMut(ServedRecord<'_>),
    ) {
        let snapshots: Vec<_> = self.bindings().map(|binding| binding.feed().snapshot()).collect();
        let mut from_endpoints = HashSet::new();
        for (binding, snapshot) in self.bindings().zip(&snapshots) {
            let feed = binding.feed();
            for input in binding.inputs(snapshot) {
                let served = input.records.iter().filter_map(|it| input.served(it, to_loopback));
                for record in served.filter(|record| is_wanted(*record)) {
                    if feed.kind == SourceKind::Endpoints {
                        from_endpoints.insert(record.name);
                    }
                    let overridden =
                        feed.kind == SourceKind::Hosts && from_endpoints.contains(&record.name);
                    visit(ServedRecord { record, ttl: binding.scope.ttl, overridden, feed });
                }
            }
        }
    }

    pub fn records(
        &self,
        to_loopback: bool,
        is_wanted: impl Fn(Record<'_>) -> bool,
    ) -> Vec<RecordReport> {
        let (mut list, now) = (Vec::new(), SystemTime::now());
        self.for_each_record(
            to_loopback,
            is_wanted,
            |ServedRecord { record, ttl, overridden, feed }| {
                list.push(RecordReport {
                    name: record.name.to_name(),
                    address: Some(record.address),
                    record_type: None,
                    data: None,
                    ttl,
                    kind: feed.kind,
                    origin: record.provenance.to_string(),
                    age_seconds: now
                        .duration_since(feed.condition().changed)
                        .unwrap_or_default()
                        .as_secs(),
                    overridden,
                });
            },
        );
        list
    }
}

impl ZoneFile {
    pub fn records(&self, is_wanted: impl Fn(NameRef<'_>) -> bool) -> Vec<RecordReport> {
        let (zone, age_seconds) = (self.zone(), age_seconds(self.feed.condition().changed));
        let Some(zone) = &*zone else { return Vec::new() };
        let wanted = zone.records().filter(|(owner, _)| is_wanted(*owner));
        let reports = wanted.map(|(owner, stored)| {
            let record = stored.owned_by(owner);
            RecordReport {
                address: record.address(),
                record_type: Some(record.record_type.to_string()),
                data: Some(data_text(&record)),
                ttl: record.ttl,
                kind: SourceKind::File,
                origin: format!("{}:{}", zone.files[usize::from(stored.file)], stored.line),
                age_seconds,
                overridden: false,
                name: record.owner,
            }
        });
        reports.collect()
    }
}
