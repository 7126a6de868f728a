//! Asks upstreams. One [`Forwarder`] stands for one `forward` directive.

mod attempts;
mod health;
mod loops;
mod pending;
mod resolv_conf;
mod roster;
mod stream;
mod tls;
mod udp;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

pub use health::Standing;
use loops::LoopGuard;
pub use pending::Fault;
use roster::Roster;
pub use tls::connector;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
pub use upstream::Upstream;

use crate::config::{Forward, Located, Problem, UpstreamAddress, Zones};
use crate::files::FileWatch;
use crate::metrics::GLOBAL;
use crate::wire::{DEFAULT_DATAGRAM, Query};

/// An upstream that is quiet for this long may be dead, so the next one is asked as well. It is short
/// enough to get past two silent upstreams in a second, and to answer CoreDNS's health probe in half of one.
pub const STALL: Duration = Duration::from_millis(400);

/// All that a forwarder's behaviour depends on. A reload keeps a forwarder whose plan is unchanged.
#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    pub settings: Forward,
    pub edns_size: u16,
    /// The zones to probe for loops, if `loop` is on.
    pub loop_zones: Option<Zones>,
}

impl Plan {
    pub fn new(settings: &Forward, block: &crate::config::Block) -> Self {
        Self {
            settings: settings.clone(),
            edns_size: block.bufsize.unwrap_or(DEFAULT_DATAGRAM),
            loop_zones: block.detect_loops.then(|| settings.from.intersection(&block.zones())),
        }
    }
}

/// Why a query has no upstream's answer.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Failure {
    #[error("upstream {0}: {1}")]
    Upstream(UpstreamAddress, Fault),
    #[error("every upstream is down")]
    AllDown,
    #[error("every upstream sends our queries back to us")]
    Loop,
    #[error("the next `forward` is at its max_concurrent")]
    Full,
    #[error("there is no upstream")]
    NoUpstream,
}

/// A place among the queries in flight.
pub type Permit = OwnedSemaphorePermit;

pub struct Forwarder {
    pub plan: Arc<Plan>,
    roster: Arc<Roster>,
    in_flight: Arc<Semaphore>,
    loop_guard: Option<LoopGuard>,
    _resolv_confs: Vec<FileWatch>,
}

impl Forwarder {
    pub fn start(plan: Located<Plan>, runtime: &Handle) -> Result<Self, Problem> {
        let Located { value, at } = plan;
        let plan = Arc::new(value);
        let tls = connector(&plan.settings).map_err(|cause| at.error(cause))?;
        let roster = Arc::new(Roster::new(plan.clone(), tls));
        let watches = resolv_conf::watch_all(&plan.settings.targets, &roster);
        Ok(Self {
            _resolv_confs: watches
                .map_err(|error| at.error(format!("cannot start a watcher: {error}")))?,
            in_flight: Arc::new(Semaphore::new(plan.settings.max_concurrent)),
            loop_guard: plan
                .loop_zones
                .clone()
                .map(|zones| LoopGuard::start(zones, roster.clone(), runtime)),
            roster,
            plan,
        })
    }

    pub fn upstreams(&self) -> Arc<Vec<Arc<Upstream>>> {
        self.roster.current()
    }

    pub fn in_flight(&self) -> usize {
        self.plan.settings.max_concurrent - self.in_flight.available_permits()
    }

    /// `None`, and counted, past `max_concurrent`.
    pub fn admit(&self) -> Option<Permit> {
        let permit = self.in_flight.clone().try_acquire_owned().ok();
        if permit.is_none() {
            GLOBAL.concurrency_rejects.inc();
            self.check_for_loops();
        }
        permit
    }

    /// Probes soon, if `loop` is on.
    pub fn check_for_loops(&self) {
        if let Some(guard) = &self.loop_guard {
            guard.check_soon();
        }
    }

    /// Whether this is one of our own probes come back, which proves a loop.
    pub fn catch_probe(&self, query: &Query<'_>) -> bool {
        self.loop_guard.as_ref().is_some_and(|guard| guard.catch(query))
    }
}

#[cfg(test)]
mod tests;
