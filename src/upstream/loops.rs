//! Detects forwarding loops: upstreams that send this server's queries back to it.
//!
//! Each upstream is asked for a random name. If that name then arrives as a query, there is a loop.

use std::collections::HashMap;
use std::mem::replace;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, info};

use super::Upstream;
use super::policy::HasStanding;
use super::set::UpstreamSet;
use crate::corefile::Zones;
use crate::wire::{Lookup, Name, Protocol, Question, RecordType};

const ROUTINE_INTERVAL: Duration = Duration::from_secs(60);
/// The time between rounds of probes while a loop lasts or queries stall.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// Caps the zones probed. A CIDR can expand to a hundred reverse zones, which are all forwarded the same way.
const MAX_ZONES: usize = 4;

pub(super) struct LoopGuard {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Shared {
    probes: Mutex<HashMap<Name, LoopProbe>>,
    wake: Notify,
}

struct LoopProbe {
    upstream: Arc<Upstream>,
    came_back: bool,
}

impl LoopGuard {
    /// The first round waits for [`Self::check_soon`], since no probe can come back before the server listens.
    pub fn start(zones: Zones, set: Arc<UpstreamSet>, runtime: &Handle) -> Self {
        let shared = Arc::new(Shared::default());
        let task = runtime.spawn(shared.clone().check_forever(zones, set));
        Self { shared, _task: AbortOnDropHandle::new(task) }
    }

    pub fn check_soon(&self) {
        self.shared.wake.notify_one();
    }

    pub fn catch(&self, lookup: &Lookup<'_>) -> bool {
        if lookup.record_type != RecordType::HINFO {
            return false;
        }
        let mut probes = self.shared.probes.lock();
        let Some(probe) = probes.get_mut(&lookup.name.to_name()) else { return false };
        probe.came_back = true;
        if !probe.upstream.standing(|it| replace(&mut it.health.is_looping, true)) {
            probe.upstream.metrics.loops.inc();
            error!(
                "forwarding loop: upstream {} sends our queries back to us, so it is not used until that ends. Usually a \
                 resolv.conf names this server or a local stub such as 127.0.0.53, the pod's dnsPolicy is not Default, or \
                 the upstream forwards the same zone here",
                probe.upstream.address
            );
        }
        true
    }
}

impl Shared {
    async fn check_forever(self: Arc<Self>, zones: Zones, set: Arc<UpstreamSet>) {
        self.wake.notified().await;
        loop {
            let earliest_next = Instant::now() + SHORTEST_INTERVAL;
            let upstreams = set.current();
            let looping =
                join_all(upstreams.iter().map(|upstream| self.check(upstream, &zones))).await;
            sleep_until(earliest_next).await;
            if !looping.contains(&true) {
                let _ = timeout(ROUTINE_INTERVAL, self.wake.notified()).await;
            }
        }
    }

    async fn check(&self, upstream: &Arc<Upstream>, zones: &Zones) -> bool {
        let probes = zones.iter().take(MAX_ZONES).map(|zone| self.probe(upstream, zone));
        let is_looping = join_all(probes).await.contains(&true);
        if !is_looping && upstream.standing(|it| replace(&mut it.health.is_looping, false)) {
            info!("the forwarding loop through upstream {} has ended", upstream.address);
        }
        is_looping
    }

    async fn probe(&self, upstream: &Arc<Upstream>, zone: &Name) -> bool {
        let labels = format!("{}.{}", rand::random::<u64>(), rand::random::<u64>());
        let Ok(name) = labels.parse().and_then(|labels: Name| labels.under(zone.view())) else {
            return false;
        };
        self.probes
            .lock()
            .insert(name.clone(), LoopProbe { upstream: upstream.clone(), came_back: false });
        let question = Arc::new(Question::probe(name, RecordType::HINFO, true));
        // Only whether it comes back matters, not what is answered.
        let _ = upstream.ask_once(&question, Protocol::Udp).await;
        self.probes.lock().remove(&question.name).is_some_and(|probe| probe.came_back)
    }
}
