//! When to start listening, if another server has the same addresses: a predecessor, or NodeLocal DNSCache.
//!
//! A socket gets a share of the queries as soon as it is bound, so this server must not bind while it would fail
//! queries that the other answers.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tracing::info;

use super::comparison::{forwarder_for, shortfalls, upstream_names};
use super::instance::{LeaseState, Phase};
use super::lease::{fallback_of, leased_routers};
use super::{Instance, without_repeats};
use crate::cluster::cluster_domain;
use crate::corefile::{Problems, reaches};
use crate::pipeline::{Pipeline, Router};
use crate::pods::Intercepted;
use crate::server::sockets;

/// How often to check conditions that take only a system call.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// For conditions that take DNS queries to check, the interval grows to this.
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_LIMIT: Duration = Duration::from_secs(2);

/// Returns once the addresses are free, or this server can answer as well as the one that shares them.
pub async fn wait(instance: Arc<Instance>, intercepted: Intercepted, http: Vec<SocketAddr>) {
    let pipeline = instance.pipeline.load_full();
    let routers = intercepted.with_sockets(&pipeline);
    let is_held = |address: &SocketAddr| is_in_use(sockets::ensure_shareable(*address));
    let dns = Vec::from_iter(routers.iter().map(|it| it.address));
    if !intercepted.is_empty() && dns.iter().any(is_held) {
        // Meanwhile the packet rules send that program no queries. It may close its HTTP ports last.
        while let Some(address) = dns.iter().chain(&http).find(|it| is_held(it)) {
            report(&instance, "CoreDNS", &[format!("{address} is held by another program")]);
            sleep(POLL_INTERVAL).await;
        }
    }
    let shared = || routers.iter().filter(|it| is_in_use(sockets::ensure_free(it.address, true)));
    let until_ready = async {
        let mut interval = POLL_INTERVAL;
        loop {
            let shared: Vec<_> = shared().take(1).cloned().collect();
            let causes = reasons_to_wait(&instance, &pipeline, &shared, &intercepted).await;
            if causes.is_empty() {
                return;
            }
            report(&instance, "the running server", &causes);
            sleep(interval).await;
            interval = MAX_PROBE_INTERVAL.min(interval.mul_f32(1.5));
        }
    };
    let until_gone = async {
        while shared().next().is_some() {
            sleep(POLL_INTERVAL).await;
        }
    };
    tokio::select! {
        biased;
        () = until_gone => {}
        () = until_ready => {}
    }
}

async fn reasons_to_wait(
    instance: &Instance,
    pipeline: &Pipeline,
    shared: &[Arc<Router>],
    intercepted: &Intercepted,
) -> Vec<String> {
    let mut causes = instance.unready_sources(false);
    let Some(address) = shared.first().map(|router| router.address) else { return causes };
    for shortfall in shortfalls(pipeline, shared, PROBE_LIMIT, &instance.environment.runtime).await
    {
        let problem = match (intercepted.is_empty(), shortfall.probe.upstreams.is_some()) {
            // Without `--intercept`, it is the Corefile's choice what is served.
            (true, false) => None,
            // The predecessor may still answer from its cache.
            (true, true) if shortfall.is_silence() => Some(shortfall.problem()),
            _ => shortfall.compare(address, PROBE_LIMIT).await,
        };
        causes.extend(problem.as_ref().map(ToString::to_string));
    }
    causes.extend(forwards_to_itself(pipeline, &shared[0]));
    // Blocks that import one snippet have the same problem.
    without_repeats(causes)
}

/// An upstream at this server's own address seems to work only because the predecessor still answers there.
fn forwards_to_itself(pipeline: &Pipeline, router: &Router) -> Option<String> {
    let forwarder = forwarder_for(pipeline, router, &cluster_domain())?;
    let upstreams = forwarder.upstreams();
    let comes_back = !upstreams.is_empty()
        && upstreams.iter().all(|it| reaches(it.address.socket, router.address));
    let problem = forwarder.at.error(format!("{} is our own address", upstream_names(forwarder)));
    comes_back.then(|| problem.to_string())
}

/// Refuses a Corefile under which the server would have to release the lease that it holds.
pub async fn check_reload(
    instance: &Instance,
    new: &Pipeline,
    intercepted: &Intercepted,
) -> Result<(), Problems> {
    let routers = leased_routers(new, intercepted);
    let fallback = routers.first().and_then(|it| fallback_of(it.address, intercepted));
    let Some(fallback) = fallback.filter(|_| *instance.lease.lock() == LeaseState::Held) else {
        return Ok(());
    };
    let found = shortfalls(new, &routers, PROBE_LIMIT, &instance.environment.runtime).await;
    let problems = join_all(found.iter().map(|it| it.compare(fallback, PROBE_LIMIT))).await;
    let problems = Problems::from_iter(without_repeats(problems.into_iter().flatten().collect()));
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

/// Says why the server waits, in the log and in `status`.
fn report(instance: &Instance, holder: &str, causes: &[String]) {
    let line = format!("leaving the queries to {holder} for now: {}", causes.join("; "));
    let phase = Phase::Waiting(line.clone());
    if std::mem::replace(&mut *instance.phase.lock(), phase.clone()) != phase {
        info!("{line}");
    }
}

fn is_in_use(binding: io::Result<()>) -> bool {
    binding.is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
}
