//! When to start listening, if another server has the queries: our predecessor, or CoreDNS.
//!
//! Queries come as soon as we bind, so we must not bind while we would fail some that it answers.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tracing::{info, warn};

use super::forward_check::{self, CurrentServer};
use crate::admin::{Instance, without_repeats};
use crate::corefile::Problems;
use crate::node::probe::{self, ProbeReply};
use crate::node::{self, DNS_PORT};
use crate::pipeline::Service;
use crate::server::sockets;

/// For conditions that a system call can check.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// For conditions that take DNS queries to check, the interval grows to this.
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// Not listening, because another server answers better than we would.
    Waiting,
    /// Listening only because CoreDNS was not answering. See [`review`].
    Provisional,
    Serving,
}

pub(super) async fn wait(instance: &Instance, intercepted: &[IpAddr]) -> Phase {
    if intercepted.is_empty() {
        join_predecessor(instance).await;
        return Phase::Serving;
    }
    take_over(instance, intercepted).await
}

/// With `--intercept`, a reload is held to the same standard as a start. Gives whether it could be checked.
pub(super) async fn check_reload(
    instance: &Instance,
    new: &Service,
    intercepted: &[IpAddr],
) -> Result<bool, Problems> {
    if intercepted.is_empty() {
        return Ok(true);
    }
    if best_reply(intercepted).await == ProbeReply::None {
        return Ok(false);
    }
    let old = instance.service.load_full();
    check_against_cluster_dns(instance, new, &old, intercepted).await.map(|()| true)
}

/// Makes the check that could not be made while CoreDNS was down, once it is back. Otherwise a
/// reboot would be enough for a wrong setting to take a node's queries for good.
pub(super) async fn review(instance: &Instance, intercepted: &[IpAddr]) -> Result<(), Problems> {
    while best_reply(intercepted).await <= ProbeReply::Failure {
        sleep(MAX_PROBE_INTERVAL).await;
    }
    let service = instance.service.load_full();
    check_against_cluster_dns(instance, &service, &Service::default(), intercepted).await
}

async fn check_against_cluster_dns(
    instance: &Instance,
    new: &Service,
    old: &Service,
    intercepted: &[IpAddr],
) -> Result<(), Problems> {
    let runtime = &instance.environment.runtime;
    let found = forward_check::check_forwarding(new, old, cluster_dns(intercepted), runtime).await;
    let problems = Problems::from_iter(found);
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

fn cluster_dns(intercepted: &[IpAddr]) -> CurrentServer {
    CurrentServer::ClusterDns((intercepted[0], DNS_PORT).into())
}

/// Returns once we can do what the running server does, or it is gone.
async fn join_predecessor(instance: &Instance) {
    let service = instance.service.load_full();
    let Some(address) = shared_addresses(&service).next() else { return };
    let until_ready = async {
        for interval in probe_intervals() {
            let causes =
                reasons_to_wait(instance, &service, CurrentServer::Predecessor(address)).await;
            if causes.is_empty() {
                return;
            }
            report(instance, "the running server", &causes);
            sleep(interval).await;
        }
    };
    let until_gone = async {
        while shared_addresses(&service).next().is_some() {
            sleep(POLL_INTERVAL).await;
        }
    };
    tokio::select! {
        () = until_ready => {}
        () = until_gone => {}
    }
}

/// Returns once we can do what CoreDNS does, or pods have no DNS anyway.
async fn take_over(instance: &Instance, intercepted: &[IpAddr]) -> Phase {
    let service = instance.service.load_full();
    let mut intervals = probe_intervals();
    loop {
        while let Some(conflict) = address_conflict(&service, intercepted) {
            report(instance, "CoreDNS", &[conflict]);
            sleep(POLL_INTERVAL).await;
        }
        let has_predecessor = shared_addresses(&service).next().is_some();
        let is_answering = best_reply(intercepted).await != ProbeReply::None;
        if !is_answering && !has_predecessor {
            warn!("taking over without checks, because the kube-dns address is not answering");
            return Phase::Provisional;
        }
        let causes = reasons_to_wait(instance, &service, cluster_dns(intercepted)).await;
        if causes.is_empty() {
            return if is_answering { Phase::Serving } else { Phase::Provisional };
        }
        report(instance, if has_predecessor { "the running server" } else { "CoreDNS" }, &causes);
        sleep(intervals.next().unwrap_or(MAX_PROBE_INTERVAL)).await;
    }
}

/// What the `kube-dns` addresses say about the cluster's domain.
async fn best_reply(intercepted: &[IpAddr]) -> ProbeReply {
    // If an interface has the address, we would be asking ourselves.
    let remote = intercepted.iter().filter(|&&ip| node::interface_with(ip).is_none());
    let replies = remote.map(|&ip| probe::ask_cluster_dns((ip, DNS_PORT).into()));
    join_all(replies).await.into_iter().max().unwrap_or(ProbeReply::None)
}

fn probe_intervals() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(POLL_INTERVAL), |last| {
        Some(MAX_PROBE_INTERVAL.min(last.mul_f32(1.5)))
    })
}

async fn reasons_to_wait(
    instance: &Instance,
    service: &Service,
    current: CurrentServer,
) -> Vec<String> {
    let runtime = &instance.environment.runtime;
    let problems =
        forward_check::check_forwarding(service, &Service::default(), current, runtime).await;
    let mut causes = instance.unready(false);
    causes.extend(problems.iter().map(ToString::to_string));
    // Blocks that import one snippet have the same problem.
    without_repeats(causes)
}

/// For the log and for `status`.
fn report(instance: &Instance, holder: &str, causes: &[String]) {
    let line = format!("leaving the queries to {holder} for now: {}", causes.join("; "));
    if instance.waiting.lock().replace(line.clone()).is_none_or(|last| last != line) {
        info!("{line}");
    }
}

fn is_in_use(binding: io::Result<()>) -> bool {
    binding.is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
}

/// Those of our addresses that another server has.
fn shared_addresses(service: &Service) -> impl Iterator<Item = SocketAddr> {
    let addresses = service.routers.iter().map(|router| router.address);
    addresses.filter(|&address| is_in_use(sockets::ensure_free(address, true)))
}

/// A port or an address that NodeLocal DNSCache must give up first. Meanwhile the packet rules send it
/// no queries.
fn address_conflict(service: &Service, intercepted: &[IpAddr]) -> Option<String> {
    let mut addresses = service.routers.iter().map(|router| router.address);
    if let Some(address) = addresses.find(|&each| is_in_use(sockets::ensure_shareable(each))) {
        return Some(format!("{address} is held by another program"));
    }
    intercepted.iter().find_map(|&address| {
        let interface = node::interface_with(address)?;
        Some(format!(
            "{address} is on the interface {interface}, so our queries would not reach CoreDNS"
        ))
    })
}
