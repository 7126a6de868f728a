//! Holds the server's addresses only while that serves their clients at least as well as the fallback would.
//!
//! The packet rules send a query to the cluster's DNS unless a lease was renewed just now. So whatever stops this task,
//! such as a kill or a hang, also releases the addresses.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::{OptionFuture, join_all};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::comparison::{Shortfall, shortfalls};
use super::instance::LeaseState;
use super::{Instance, without_repeats};
use crate::cluster::cluster_domain;
use crate::node::{self, Clients, DNS_PORT, LEASE_TIME, probe};
use crate::pipeline::{Pipeline, Router};
use crate::pods::{Intercepted, Reach};

const TICK: Duration = Duration::from_millis(50);
/// The time limits for probing the server's pipeline and then the fallback. With the ticks that detect a stall and the
/// lease's life, they add up to less than a second.
const LIMITS_WHILE_HELD: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(120)];
/// The fallback gets three tries, so that a lost packet or a dead replica does not pass for an outage.
const LIMITS_WHILE_RELEASED: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(1700)];
const PAUSE_WHILE_HELD: Duration = Duration::from_millis(150);
const PAUSE_WHILE_RELEASED: Duration = Duration::from_millis(500);
/// A worker that is stuck for this many ticks fails the health probe, since only a restart will help.
const MAX_STUCK_TICKS: u32 = 100;
/// How often to list the node's addresses, which may come and go.
const TICKS_PER_LOOK: u32 = 10;

pub struct Lease {
    tasks: [JoinHandle<()>; 2],
    instance: Arc<Instance>,
}

/// Whose queries the server answers at least as well as the fallback would. A string says why the rest fall back.
#[derive(Clone, Default, PartialEq)]
enum Verdict {
    #[default]
    Unchecked,
    HoldForAll,
    /// Pods reach the cluster's DNS, though the node does not.
    HoldForNode(String),
    Release(String),
}

impl Verdict {
    fn holds_for(&self, clients: Clients) -> bool {
        match self {
            Self::HoldForAll => true,
            Self::HoldForNode(_) => matches!(clients, Clients::Node),
            Self::Unchecked | Self::Release(_) => false,
        }
    }

    /// Why pods' queries go to the fallback.
    fn cause(&self) -> Option<&str> {
        match self {
            Self::HoldForNode(cause) | Self::Release(cause) => Some(cause),
            Self::Unchecked | Self::HoldForAll => None,
        }
    }
}

/// The verdict on its way from the task that judges to the task that renews.
#[derive(Clone, Default)]
struct SharedVerdict {
    found: watch::Sender<Verdict>,
    /// The packet rules and the transparent cache have been told of this one.
    applied: watch::Sender<Verdict>,
}

impl Lease {
    pub fn start(instance: &Arc<Instance>, intercepted: &Intercepted) -> Self {
        if !leased_routers(&instance.pipeline.load(), intercepted).is_empty() {
            *instance.lease.lock() = LeaseState::Undecided;
        }
        let (runtime, verdict) = (&instance.environment.runtime, SharedVerdict::default());
        // These run on the runtime that forwards, so that the lease lapses if that runtime is stuck.
        let tasks = [
            runtime.spawn(renew(instance.clone(), intercepted.clone(), verdict.clone())),
            runtime.spawn(judge(instance.clone(), intercepted.clone(), verdict)),
        ];
        Self { tasks, instance: instance.clone() }
    }

    /// Stops renewing the lease, and returns once it has expired.
    pub async fn give_up(self) {
        self.tasks.iter().for_each(JoinHandle::abort);
        if *self.instance.lease.lock() != LeaseState::Needless {
            sleep(LEASE_TIME + TICK).await;
        }
    }
}

/// The routers at addresses that `setup-node` may have given a fallback.
pub fn leased_routers(pipeline: &Pipeline, intercepted: &Intercepted) -> Vec<Arc<Router>> {
    let mut routers = intercepted.with_sockets(pipeline);
    routers.retain(|it| it.address.port() == DNS_PORT && !it.address.ip().is_loopback());
    routers
}

/// The intercepted address that `address` falls back to.
pub fn fallback_of(address: SocketAddr, intercepted: &Intercepted) -> Option<SocketAddr> {
    let all = intercepted.addresses();
    all.iter().find(|it| it.is_ipv4() == address.is_ipv4()).or(all.first()).copied()
}

async fn renew(instance: Arc<Instance>, intercepted: Intercepted, shared: SharedVerdict) {
    let (mut addresses, mut sockets, mut stuck_ticks) = (Vec::new(), Vec::new(), 0);
    for tick in 0u32.. {
        if tick % TICKS_PER_LOOK == 0 || sockets.len() < addresses.len() {
            let routers = leased_routers(&instance.pipeline.load(), &intercepted);
            addresses = routers.iter().flat_map(|it| node::reachable_by_pods(it.address)).collect();
            sockets =
                addresses.iter().filter_map(|it| UdpSocket::bind((it.ip(), 0)).ok()).collect();
        }
        stuck_ticks = if instance.environment.has_stuck_worker() { stuck_ticks + 1 } else { 0 };
        if stuck_ticks == MAX_STUCK_TICKS {
            error!("a DNS worker is stuck, so the health probe now fails");
            instance.environment.has_lost_worker.store(true, Relaxed);
        }
        let found = shared.found.borrow().clone();
        let holds_for = |clients| stuck_ticks == 0 && found.holds_for(clients);
        for clients in Clients::ALL.into_iter().filter(|&it| holds_for(it)) {
            sockets.iter().for_each(|socket| clients.renew_lease(socket));
        }
        let is_held = holds_for(Clients::Pods);
        if let Some(kernel_cache) = instance.running_kernel_cache() {
            kernel_cache.set_fallen_back(if is_held { &[] } else { &addresses });
        }
        shared.applied.send_replace(found);
        sleep(TICK).await;
    }
}

async fn judge(instance: Arc<Instance>, intercepted: Intercepted, shared: SharedVerdict) {
    loop {
        let pipeline = instance.pipeline.load_full();
        let routers = leased_routers(&pipeline, &intercepted);
        let sources = instance.unready_sources(false);
        let was_held = *shared.found.borrow() == Verdict::HoldForAll;
        let verdict = check(&instance, &pipeline, &routers, &intercepted, was_held).await;
        shared.found.send_replace(verdict.clone());
        // `status` and the log say nothing before the rules know, since being ready depends on that.
        let _ = shared.applied.subscribe().wait_for(|it| *it == verdict).await;
        announce(&instance, &routers, verdict.cause());

        let (checked, mut stall) = (Instant::now(), Stall::default());
        let is_held = verdict == Verdict::HoldForAll;
        let pause = if is_held { PAUSE_WHILE_HELD } else { PAUSE_WHILE_RELEASED };
        let mut has_doubt = !is_held;
        while !(has_doubt && checked.elapsed() >= pause) {
            has_doubt |= stall.has_begun(&routers);
            sleep(TICK).await;
            let is_same = Arc::ptr_eq(&pipeline, &instance.pipeline.load())
                && leased_routers(&pipeline, &intercepted).len() == routers.len();
            if !is_same || instance.unready_sources(false).is_empty() != sources.is_empty() {
                break;
            }
        }
    }
}

async fn check(
    instance: &Instance,
    pipeline: &Pipeline,
    routers: &[Arc<Router>],
    intercepted: &Intercepted,
    is_held: bool,
) -> Verdict {
    let [our_limit, their_limit] = if is_held { LIMITS_WHILE_HELD } else { LIMITS_WHILE_RELEASED };
    let Some(fallback) = routers.first().and_then(|it| fallback_of(it.address, intercepted)) else {
        return Verdict::HoldForAll;
    };
    let unread = instance.unready_sources(false);
    let found = shortfalls(pipeline, routers, our_limit, &instance.environment.runtime).await;
    let cluster = found.iter().find(|it| it.is_for_cluster());

    let compared = join_all(found.iter().map(|it| it.compare(fallback, their_limit)));
    // Unread sources release the lease only if CoreDNS is up. While it is down, the other sources' names must still
    // resolve.
    let domain = cluster_domain();
    let is_up = (!unread.is_empty()).then(|| probe::ask(fallback, domain.view(), their_limit));
    let pods = instance.running_kernel_cache().filter(|_| cluster.is_some_and(Shortfall::is_error));
    let pods = pods.map(|it| it.ask_as_pods(their_limit));
    let (compared, is_up, reach) =
        tokio::join!(compared, OptionFuture::from(is_up), OptionFuture::from(pods));

    let mut causes: Vec<_> = compared.iter().flatten().map(ToString::to_string).collect();
    if is_up.is_some_and(|reply| reply > probe::ProbeReply::None) {
        causes.extend(unread);
    }
    if !causes.is_empty() {
        return Verdict::Release(without_repeats(causes).join("; "));
    }
    // If no pod has asked yet, a released lease stays released. A pod that does ask gets local names from the
    // transparent cache.
    let serves_pods = reach == Some(Reach::Answered) || reach == Some(Reach::Unknown) && !is_held;
    let problem = cluster.filter(|_| serves_pods).map(|it| it.problem().to_string());
    problem.map_or(Verdict::HoldForAll, Verdict::HoldForNode)
}

fn announce(instance: &Instance, routers: &[Arc<Router>], cause: Option<&str>) {
    let addresses: Vec<_> = routers.iter().map(|it| it.address.to_string()).collect();
    let addresses = addresses.join(" and ");
    let state = match cause {
        _ if routers.is_empty() => LeaseState::Needless,
        Some(cause) => LeaseState::Released(format!(
            "leaving the queries for {addresses} to CoreDNS for now: {cause}"
        )),
        None => LeaseState::Held,
    };
    match (std::mem::replace(&mut *instance.lease.lock(), state.clone()), &state) {
        (before, LeaseState::Released(line)) if before != state => warn!("{line}"),
        (LeaseState::Released(_), LeaseState::Held) => info!("taking the queries for {addresses}"),
        _ => {}
    }
}

/// Notices that clients' forwarded queries fail, or have stopped being answered.
#[derive(Default)]
struct Stall {
    /// Each route's counts at the last two checks.
    history: Vec<[MissSample; 2]>,
}

#[derive(Clone, Copy)]
struct MissSample {
    started: u64,
    failed: u64,
}

impl Stall {
    fn has_begun(&mut self, routers: &[Arc<Router>]) -> bool {
        let mut has_begun = false;
        for (index, route) in routers.iter().flat_map(|it| it.routes.all()).enumerate() {
            let misses = &route.misses;
            let now = MissSample {
                started: misses.started.load(Relaxed),
                failed: misses.failed.load(Relaxed),
            };
            if index == self.history.len() {
                self.history.push([now; 2]);
            }
            let [older, last] = self.history[index];
            has_begun |= now.failed > last.failed || misses.ended.load(Relaxed) < older.started;
            self.history[index] = [last, now];
        }
        has_begun
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::Environment;

    #[tokio::test(start_paused = true)]
    async fn readiness_waits_for_the_first_renewal_however_late_it_is() {
        let instance = Instance::new(Environment::new(tokio::runtime::Handle::current()), true);
        *instance.lease.lock() = LeaseState::Undecided;
        let shared = SharedVerdict::default();
        tokio::spawn(judge(instance.clone(), Intercepted::default(), shared.clone()));
        sleep(100 * TICK).await;
        assert_eq!(instance.unready(false), ["forwarding has not been checked yet"]);
        tokio::spawn(renew(instance.clone(), Intercepted::default(), shared));
        sleep(TICK).await;
        assert!(instance.unready(false).is_empty());
    }
}
