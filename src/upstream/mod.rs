//! Asks upstreams. One [`Forwarder`] stands for one `forward` directive.

mod additions;
mod admission;
mod attempts;
mod connection;
mod flights;
mod health;
mod host_name;
mod loops;
mod pending;
mod recent;
mod resolv_conf;
mod resolver;
mod server;
mod service;
mod set;
mod settings;
mod stream;
mod target;
mod tls;
mod udp;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use admission::{Admission, Permit};
use futures_util::future::join_all;
pub use health::HealthState;
use loops::LoopGuard;
use pending::Fault;
pub use recent::{Condition, LastMinute};
pub use resolver::{Resolved, Resolver, Unresolved, UpstreamRequest, UpstreamStatus};
use server::Delivery;
pub use server::Upstream;
use set::UpstreamSet;
pub use settings::{HealthCheck, Selection, Settings, Tls, Transport};
use socket2::{Domain, Socket, Type};
pub use target::{HostTarget, Target, UpstreamAddress};
pub use tls::connector;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::cache::Cache;
use crate::corefile::{Located, Problem, Zones, reaches};
use crate::files::FileWatch;
use crate::source::Pool;
use crate::wire::{Lookup, StoredAnswer};

/// An upstream that is quiet for this long may be dead, so the next one is asked as well. It is short
/// enough to get past two silent upstreams in a second.
const HEDGE_AFTER: Duration = Duration::from_millis(400);
/// As long as CoreDNS tries, and as glibc waits.
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);
const MIN_SIDE_LIMIT: usize = 2048;
/// A client with this many queries in flight is not quiet.
const HEAVY_LOAD: usize = 32;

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
    /// The room for queries that wait for another's, and for spare attempts.
    fn side_limit(&self) -> usize {
        self.settings.max_concurrent.max(MIN_SIDE_LIMIT)
    }

    fn is_own_address(&self, address: SocketAddr) -> bool {
        self.own_addresses.iter().any(|own| reaches(address, *own))
    }

    /// A socket that is yet to be connected to `upstream`.
    fn socket_for(&self, upstream: SocketAddr, kind: Type) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(upstream), kind.nonblocking(), None)?;
        if let Some(source) = self.settings.source_address {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        Ok(socket)
    }
}

#[derive(Clone)]
pub struct Response {
    pub answer: StoredAnswer,
    /// Absent if the cache had it after all.
    pub from: Option<Arc<Upstream>>,
}

/// Why a query has no upstream's answer.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Failure {
    #[error("upstream {address}: {1}", address = .0.address)]
    Upstream(Arc<Upstream>, Fault),
    /// It has long been silent, so this query was given only a moment.
    #[error("upstream {address}: {timeout}", address = .0.address, timeout = Fault::Timeout)]
    Silent(Arc<Upstream>),
    #[error("every upstream is down")]
    AllDown,
    #[error("every upstream sends our queries back to us")]
    Loop,
    #[error("the next `forward` is at its max_concurrent")]
    Full,
    #[error("there is no upstream")]
    NoUpstream,
}

impl Failure {
    pub fn upstream(self) -> Option<Arc<Upstream>> {
        match self {
            Self::Upstream(upstream, _) | Self::Silent(upstream) => Some(upstream),
            _ => None,
        }
    }

    fn is_timeout(&self) -> bool {
        matches!(self, Self::Upstream(_, Fault::Timeout))
    }
}

pub struct Forwarder {
    pub plan: Arc<Plan>,
    set: Arc<UpstreamSet>,
    /// Queries that ask an upstream.
    leaders: Arc<Admission>,
    /// Queries that wait for another with the same question.
    followers: Arc<Admission>,
    /// For attempts beside a query's first, and those that nobody waits for.
    spare_attempts: Arc<Semaphore>,
    loop_guard: Option<LoopGuard>,
    _resolv_confs: Vec<FileWatch>,
    /// They follow host names and Services.
    _lookups: Vec<AbortOnDropHandle<()>>,
}

impl Forwarder {
    pub fn start(plan: Located<Plan>, pool: &mut Pool, runtime: &Handle) -> Result<Self, Problem> {
        let Located { value, at } = plan;
        let plan = Arc::new(value);
        let tls = connector(&plan.settings).map_err(|cause| at.error(cause))?;
        let set = Arc::new(UpstreamSet::new(plan.clone(), tls));
        let watches = resolv_conf::watch_all(&plan.settings.targets, &set);
        let lookups = plan.settings.targets.iter().enumerate().filter_map(|(index, target)| {
            let (set, first) = (set.clone(), set.begin_first_lookup());
            Some(AbortOnDropHandle::new(match target {
                Target::Host(host) => {
                    runtime.spawn(host_name::follow(host.clone(), index, set, first))
                }
                Target::Service(name) => {
                    runtime.spawn(service::follow(pool.service(name), index, set, first))
                }
                _ => return None,
            }))
        });
        let side_limit = plan.side_limit();
        Ok(Self {
            _lookups: lookups.collect(),
            _resolv_confs: watches
                .map_err(|error| at.error(format!("cannot start a watcher: {error}")))?,
            leaders: Admission::new(plan.settings.max_concurrent, "max_concurrent"),
            followers: Admission::new(side_limit, "the queries that may wait for another"),
            spare_attempts: Arc::new(Semaphore::new(side_limit)),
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

    /// Whether any upstream has ever replied, with whatever code.
    pub fn has_replied(&self) -> bool {
        self.upstreams().iter().any(|upstream| upstream.health.replies() > 0)
    }

    /// Whether some upstream has replied, and has failed no query since.
    pub fn is_answering(&self) -> bool {
        let upstreams = self.upstreams();
        upstreams.iter().any(|it| it.health.replies() > 0 && it.state() == HealthState::Healthy)
    }

    /// Sends each upstream its health check. To be run on the runtime that serves queries.
    pub async fn probe(&self) {
        join_all(self.set.ready().await.iter().map(|upstream| upstream.probe())).await;
    }

    /// Has `cache` emptied whenever a resolv.conf names other servers.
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

    /// Whether this is one of our own probes come back, which proves a loop.
    pub fn catch_probe(&self, lookup: &Lookup<'_>) -> bool {
        self.loop_guard.as_ref().is_some_and(|guard| guard.catch(lookup))
    }
}

#[cfg(test)]
mod tests;
