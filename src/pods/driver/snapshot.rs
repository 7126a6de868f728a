//! What the driver publishes for `status`, the probes and the metrics.

use std::collections::BTreeMap;

use super::usage::Totals;
use crate::pods::attach::Scan;
use crate::pods::core::ClusterDns;
use crate::pods::status::{GiveUp, KernelCacheStatus};

#[derive(Default)]
pub struct DriverSnapshot {
    /// Its `trouble` has only what the driver knows of.
    pub status: KernelCacheStatus,
    /// By the label of each namespace.
    pub totals: BTreeMap<String, Totals>,
    /// The folder of namespaces has been read.
    pub has_found_pods: bool,
    /// The program's tables of servers and names have been written.
    pub is_routed: bool,
}

/// What a snapshot is made from, beside the core's counts.
#[derive(Default)]
pub struct SnapshotInputs {
    pub scan: Option<Scan>,
    pub cluster: ClusterDns,
    pub is_routed: bool,
    pub is_outage: bool,
    /// Whether the program has reported any reply on its way into a pod.
    pub has_seen_reply: bool,
    pub names_trouble: Option<String>,
    pub servers_trouble: Option<String>,
    pub live_entries: usize,
    /// Replies from entries, as far as they have been counted.
    pub replays: u64,
    /// Retries and probes that were sent in pods' names.
    pub queries_as_pods: u64,
    pub given_up: BTreeMap<GiveUp, u64>,
    pub denials: u64,
}
