//! What the driver publishes for `status`, the probes and the metrics.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::pods::attach::Scan;
use crate::pods::core::Core;
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::{PodSerial, Shared};
use crate::pods::status::{GiveUp, KernelCacheStatus};

#[derive(Default)]
pub struct Snapshot {
    /// Its `trouble` has only what the driver knows of.
    pub status: KernelCacheStatus,
    /// The folder of namespaces has been read.
    pub has_found_pods: bool,
    /// The program has had its tables.
    pub is_routed: bool,
    /// Whether any pod has been seen to ask a server that the program knows.
    pub has_seen_query: bool,
}

/// What a snapshot is made from, beside the core's counts.
#[derive(Default)]
pub struct Figures {
    pub scan: Option<Scan>,
    pub is_routed: bool,
    pub has_seen_query: bool,
    pub is_outage: bool,
    pub names_trouble: Option<String>,
    pub servers_trouble: Option<String>,
    pub live_entries: usize,
    /// Replies from entries, as far as they have been counted.
    pub replays: u64,
    pub given_up: BTreeMap<GiveUp, u64>,
    denials: u64,
}

impl Figures {
    pub fn snapshot(
        &mut self,
        core: &Core,
        shared: &Shared,
        pods: &BTreeMap<PodSerial, Vec<String>>,
    ) -> Snapshot {
        let counts = core.queries().counts();
        let take = |count: &AtomicU32| u64::from(count.swap(0, Relaxed));
        self.denials += take(&shared.denials);
        for reason in GiveUp::ALL {
            *self.given_up.entry(reason).or_default() += match reason {
                GiveUp::NoHeartbeat => take(&shared.given_up_without_heartbeat),
                GiveUp::RingFull => take(&shared.given_up_with_full_ring),
                _ => 0,
            };
        }
        let mut interfaces: Vec<_> = pods.values().flatten().cloned().collect();
        interfaces.sort();
        let scan = self.scan.as_ref();
        let troubles = [&self.names_trouble, &self.servers_trouble];
        let status = KernelCacheStatus {
            interfaces,
            pods: pods.values().filter(|it| !it.is_empty()).count(),
            skipped_pods: scan.map_or(0, |it| it.skipped),
            entries: self.live_entries,
            replies: self.replays + self.denials,
            denied_parents: core.denied_parents(Time::now()),
            retries: counts.retries,
            saved: counts.rescued,
            given_up: self.given_up.clone(),
            outage: counts.is_outage,
            trouble: scan.map(|it| &it.trouble).into_iter().chain(troubles).find_map(Clone::clone),
            policy_trouble: None,
        };
        Snapshot {
            status,
            has_found_pods: scan.is_some(),
            is_routed: self.is_routed,
            has_seen_query: self.has_seen_query,
        }
    }
}
