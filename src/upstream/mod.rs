//! Asks upstreams. One [`Forwarder`] stands for one `forward` directive.

mod admission;
mod condition;
mod exchange;
mod flights;
mod host_name;
mod loops;
mod policy;
mod recent;
mod resolv_conf;
mod resolver;
mod server;
mod service;
mod set;
mod settings;
mod target;
mod transport;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use admission::{Admission, Permit};
pub use condition::Condition;
use loops::LoopGuard;
pub use policy::HealthState;
pub use recent::LastMinute;
pub use resolv_conf::{DEFAULT_NDOTS, search_order};
pub use resolver::{Resolved, Resolver, UpstreamRequest, UpstreamStatus};
pub use server::Upstream;
use set::UpstreamSet;
pub use settings::{HealthCheck, Selection, Settings, Tls, Transport};
pub use target::{HostTarget, Target, UpstreamAddress};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use transport::{AttemptError, AttemptResult, Dial};
pub use transport::{connector, send_together};

use crate::cache::Cache;
use crate::cluster::{Clusters, ServiceWatch};
use crate::corefile::{Located, Problem, Zones};
use crate::files::FileWatch;
use crate::wire::{Lookup, StoredAnswer};

/// As long as CoreDNS tries, and as glibc waits.
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);
const MIN_FOLLOWERS: usize = 2048;

/// All that a forwarder's behaviour depends on. A reload keeps a forwarder whose plan is unchanged.
#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    pub settings: Settings,
    pub edns_size: u16,
    /// The zones to probe for loops, if `loop` is on.
    pub loop_zones: Option<Zones>,
    /// Where this server listens, if a host name must be looked up.
    pub own_addresses: Vec<SocketAddr>,
}

impl Plan {
    fn time_for_query(&self) -> Duration {
        GIVE_UP_AFTER.max(self.settings.read_timeout)
    }
}

#[derive(Clone)]
pub struct Response {
    pub answer: StoredAnswer,
    /// The upstream that answered, or `None` if the answer turned up in the cache.
    pub from: Option<Arc<Upstream>>,
}

/// Why a query has no upstream's answer.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ForwardError {
    #[error("upstream {address}: {1}", address = .0.address)]
    Upstream(Arc<Upstream>, AttemptError),
    #[error("an equal query is still waiting for its answer")]
    Late,
    #[error("every upstream is down")]
    AllDown,
    #[error("every upstream sends our queries back to us")]
    Loop,
    #[error("the next `forward` is at its max_concurrent")]
    Full,
    #[error("there is no upstream")]
    NoUpstream,
    #[error("its client has too many queries waiting")]
    Refused,
}

impl ForwardError {
    pub fn upstream(self) -> Option<Arc<Upstream>> {
        match self {
            Self::Upstream(upstream, _) => Some(upstream),
            _ => None,
        }
    }
}

pub struct Forwarder {
    pub plan: Arc<Plan>,
    set: Arc<UpstreamSet>,
    /// Queries that ask an upstream.
    leaders: Arc<Admission>,
    /// Queries that wait for another with the same question.
    followers: Arc<Admission>,
    loop_guard: Option<LoopGuard>,
    /// The watch of the Service, if a single Service is the only target.
    pub service: Option<Arc<ServiceWatch>>,
    _resolv_confs: Vec<FileWatch>,
    /// The tasks that keep the addresses of host names and Services up to date.
    _lookups: Vec<AbortOnDropHandle<()>>,
}

impl Forwarder {
    pub fn start(
        plan: Located<Plan>,
        clusters: &mut Clusters,
        runtime: &Handle,
    ) -> Result<Self, Problem> {
        let tls = connector(&plan.settings).map_err(|cause| plan.at.error(cause))?;
        Self::start_with(plan, transport::over_sockets(tls), clusters, runtime)
    }

    fn start_with(
        plan: Located<Plan>,
        dial: Dial,
        clusters: &mut Clusters,
        runtime: &Handle,
    ) -> Result<Self, Problem> {
        let Located { value, at } = plan;
        let plan = Arc::new(value);
        let set = Arc::new(UpstreamSet::new(plan.clone(), dial));
        let watches = resolv_conf::watch_all(&plan.settings.targets, &set);
        let lookups = plan.settings.targets.iter().enumerate().filter_map(|(index, target)| {
            let (set, first) = (set.clone(), set.begin_first_lookup());
            Some(AbortOnDropHandle::new(match target {
                Target::Host(host) => {
                    runtime.spawn(host_name::follow(host.clone(), index, set, first))
                }
                Target::Service(name) => {
                    runtime.spawn(service::follow(clusters.service(name), index, set, first))
                }
                _ => return None,
            }))
        });
        let followers = plan.settings.max_concurrent.max(MIN_FOLLOWERS);
        Ok(Self {
            _lookups: lookups.collect(),
            service: if let [Target::Service(name)] = &plan.settings.targets[..] {
                Some(clusters.service(name))
            } else {
                None
            },
            _resolv_confs: watches
                .map_err(|error| at.error(format!("cannot start a watcher: {error}")))?,
            leaders: Admission::new(plan.settings.max_concurrent, "max_concurrent"),
            followers: Admission::new(followers, "the queries that may wait for another"),
            loop_guard: plan
                .loop_zones
                .clone()
                .map(|zones| LoopGuard::start(zones, set.clone(), runtime)),
            set,
            plan,
        })
    }

    pub fn upstreams(&self) -> Arc<Vec<Arc<Upstream>>> {
        self.set.current()
    }

    /// Whether some upstream has replied, and has failed no query since.
    pub fn is_answering(&self) -> bool {
        let upstreams = self.upstreams();
        upstreams.iter().any(|it| it.has_replied() && it.state() == HealthState::Healthy)
    }

    /// Arranges for `cache` to be flushed whenever the nameservers in a resolv.conf change.
    pub fn flush_on_change(&self, cache: &Arc<Cache>) {
        self.set.flush_on_change(cache);
    }

    pub fn in_flight(&self) -> usize {
        self.leaders.taken() + self.followers.taken()
    }

    /// `None` past the client's share of `max_concurrent`.
    fn admit(&self, request: &UpstreamRequest) -> Option<Permit> {
        let permit = self.leaders.admit(request.client, request.places);
        if permit.is_none() {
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

    /// Whether the lookup is one of this forwarder's own loop probes, which proves a loop.
    pub fn catch_probe(&self, lookup: &Lookup<'_>) -> bool {
        self.loop_guard.as_ref().is_some_and(|guard| guard.catch(lookup))
    }
}

#[cfg(test)]
mod tests;
