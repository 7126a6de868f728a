//! Makes a new snapshot, and logs when the cache's trouble changes.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{info, warn};

use super::snapshot::{DriverSnapshot, SnapshotInputs};
use super::state::PodDriver;
use crate::pods::kernel::Time;
use crate::pods::status::{GiveUp, KernelCacheStatus};

impl PodDriver {
    pub(super) fn publish(&mut self) {
        self.take_counts();
        let (figures, counts, now) = (&self.figures, self.core.queries().counts(), Time::now());
        let mut interfaces: Vec<_> = self.interfaces.values().flatten().cloned().collect();
        interfaces.sort();
        let scan = figures.scan.clone().unwrap_or_default();
        let status = KernelCacheStatus {
            interfaces,
            pods: self.interfaces.values().filter(|it| !it.is_empty()).count(),
            skipped_pods: scan.skipped,
            left_out_pods: scan.left_out,
            unidentified_pods: scan.unidentified,
            observe_only: self.only_observes(),
            entries: figures.live_entries,
            replies: figures.replays + figures.denials,
            denied_parents: self.core.denied_parents(now),
            retries: counts.retries,
            saved: counts.rescued,
            own_queries: figures.queries_as_pods + self.prober.sent,
            given_up: figures.given_up.clone(),
            last_minute: self.usage.last_minute(now),
            namespaces: self.usage.last_minute_by_namespace(now),
            other_servers: self.resolvers.other_servers(),
            outage: counts.is_outage,
            trouble: scan.trouble.or_else(|| self.trouble()),
            policy_trouble: None,
        };
        match (&self.snapshot.load().status.trouble, &status.trouble) {
            (before, Some(cause)) if *before != status.trouble => warn!("the kernel cache {cause}"),
            (Some(_), None) => info!("the kernel cache serves all of its pods again"),
            _ => {}
        }
        let (has_found_pods, is_routed) = (figures.scan.is_some(), figures.is_routed);
        let totals = self.usage.totals();
        self.snapshot.store(Arc::new(DriverSnapshot { status, totals, has_found_pods, is_routed }));
    }

    fn take_counts(&mut self) {
        for pod in Vec::from_iter(self.interfaces.keys().copied()) {
            self.take_program_s_counts(pod);
        }
        let (shared, figures) = (self.kernel.shared(), &mut self.figures);
        let take = |count: &AtomicU32| u64::from(count.swap(0, Relaxed));
        figures.denials += take(&shared.denials);
        for reason in GiveUp::ALL {
            *figures.given_up.entry(reason).or_default() += match reason {
                GiveUp::NoHeartbeat => take(&shared.given_up_without_heartbeat),
                GiveUp::RingFull => take(&shared.given_up_with_full_ring),
                _ => 0,
            };
        }
    }

    /// The cache's current problem, worded to complete the sentence "the kernel cache ...".
    fn trouble(&self) -> Option<String> {
        let SnapshotInputs { names_trouble, servers_trouble, cluster, has_seen_reply, .. } =
            &self.figures;
        let is_bypassed = || {
            let (other, ours) =
                (self.resolvers.preferred_other()?, cluster.addresses.first()?.ip());
            let hint = match cluster.namespace {
                Some(_) => "the kubelet's clusterDNS may name another cache",
                None => {
                    "if that is a replica, as under Cilium's socket load balancing, use --intercept NAMESPACE/SERVICE"
                }
            };
            Some(format!(
                "is not used: pods send their queries to {other}, and none to {ours}; {hint}"
            ))
        };
        let sees_no_reply = || {
            let causes = "the cluster's DNS may be unreachable, or the network plugin may hide replies from us";
            (self.resolvers.have_lost_queries() && !has_seen_reply)
                .then(|| format!("sees pods' queries, but has seen no reply; {causes}"))
        };
        names_trouble
            .clone()
            .or_else(|| servers_trouble.clone())
            .or_else(is_bypassed)
            .or_else(sees_no_reply)
    }
}
