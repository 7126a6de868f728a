//! Lists the records of sources, for `records` and `explain`.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{SourceKind, Sources};
use crate::wire::Name;
use crate::zone::Record;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RecordReport {
    pub name: Name,
    pub address: IpAddr,
    pub ttl: u32,
    pub kind: SourceKind,
    /// `FILE:LINE`, or the EndpointSlice.
    pub origin: String,
    /// Since the source last changed.
    pub age_seconds: u64,
    /// A source that comes first has the same name, so this record is not served.
    pub overridden: bool,
}

pub fn age_seconds(time: SystemTime) -> u64 {
    time.elapsed().unwrap_or_default().as_secs()
}

impl Sources {
    pub fn records(
        &self,
        to_loopback: bool,
        is_wanted: impl Fn(Record<'_>) -> bool,
    ) -> Vec<RecordReport> {
        let mut list = Vec::new();
        let mut from_endpoints = HashSet::new();
        for binding in self.bindings() {
            let feed = binding.feed();
            let snapshot = feed.snapshot();
            let age_seconds = age_seconds(feed.condition().changed);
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
                        overridden: feed.kind == SourceKind::Hosts
                            && from_endpoints.contains(&name),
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
}
