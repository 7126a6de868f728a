//! Whether a configuration's forwarding works as well as what it would replace.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::corefile::{Located, Problem, reaches};
use crate::node::DNS_PORT;
use crate::node::probe::{self, ProbeReply};
use crate::pipeline::{Block, Service};
use crate::upstream::Forwarder;
use crate::wire::{Name, NameRef};

/// The server that has the queries now.
#[derive(Clone, Copy)]
pub(super) enum CurrentServer {
    Predecessor(SocketAddr),
    ClusterDns(SocketAddr),
}

/// The forwarders that `service` has kept from `previous` are not checked.
pub(super) async fn check_forwarding(
    service: &Service,
    previous: &Service,
    current: CurrentServer,
    runtime: &Handle,
) -> Vec<Problem> {
    let mut new = Vec::new();
    for block in &service.blocks {
        for forwarder in block.located_forwarders() {
            if !previous.forwarders().any(|old| Arc::ptr_eq(old, &forwarder.value)) {
                new.push((block, forwarder));
            }
        }
    }
    let checks = new.iter().map(|(_, forwarder)| check_answers(forwarder, runtime));
    let mut problems: Vec<_> = join_all(checks).await.into_iter().flatten().collect();
    let probes = &Probes::default();
    if problems.is_empty() {
        problems.extend(check_cluster_domain(service, current, probes).await);
    }
    if let CurrentServer::ClusterDns(server) = current {
        problems.extend(check_coverage(service, server, probes).await);
        for (block, forwarder) in new {
            problems.extend(check_errors(block, forwarder, server, probes).await);
        }
    }
    problems
}

/// The replies of one round of checks, so that no server is asked about a zone twice.
#[derive(Default)]
struct Probes(Mutex<HashMap<(SocketAddr, Name), ProbeReply>>);

impl Probes {
    async fn ask(&self, server: SocketAddr, zone: NameRef<'_>) -> ProbeReply {
        let key = (server, zone.to_name());
        if let Some(&reply) = self.0.lock().get(&key) {
            return reply;
        }
        let reply = probe::ask(server, zone).await;
        self.0.lock().insert(key, reply);
        reply
    }

    /// The best reply of the forwarder's upstreams. Those over TLS are not asked.
    async fn ask_upstreams(&self, forwarder: &Forwarder, zone: NameRef<'_>) -> ProbeReply {
        let upstreams = forwarder.upstreams();
        let plain = upstreams.iter().filter(|upstream| !upstream.address.tls);
        let replies = join_all(plain.map(|it| self.ask(it.address.socket, zone))).await;
        replies.into_iter().max().unwrap_or(ProbeReply::None)
    }
}

/// Catches an upstream that is silent. That counts even if it is down for the current server too, which
/// may still answer from its cache.
async fn check_answers(
    Located { value: forwarder, at }: &Located<Arc<Forwarder>>,
    runtime: &Handle,
) -> Option<Problem> {
    if !forwarder.has_replied() {
        let forwarder = forwarder.clone();
        // A probe that panics has had no reply either.
        let _ = runtime.spawn(async move { forwarder.probe().await }).await;
    }
    if forwarder.has_replied() {
        return None;
    }
    Some(at.error(format!("{} has not answered", upstream_names(forwarder))))
}

/// Catches an upstream that answers, but is some other resolver than the cluster's.
async fn check_cluster_domain(
    service: &Service,
    current: CurrentServer,
    probes: &Probes,
) -> Option<Problem> {
    let (CurrentServer::Predecessor(server) | CurrentServer::ClusterDns(server)) = current;
    let domain = probe::cluster_domain();
    let domain = domain.view();
    let Located { value: forwarder, at } = forwarder_for(service, domain, |_| true)?;
    let upstreams = forwarder.upstreams();
    // An upstream at our own address seems to work only because the predecessor still answers there.
    let comes_back = |upstream: SocketAddr| {
        let next = forwarder_for(service, domain, |own| reaches(upstream, own));
        next.is_some_and(|next| Arc::ptr_eq(&next.value, forwarder))
    };
    if let CurrentServer::Predecessor(_) = current
        && !upstreams.is_empty()
        && upstreams.iter().all(|upstream| comes_back(upstream.address.socket))
    {
        return Some(at.error(format!("{} is our own address", upstream_names(forwarder))));
    }
    if let ProbeReply::None | ProbeReply::Success = probes.ask_upstreams(forwarder, domain).await {
        return None;
    }
    let problem = at.error(format!("{} does not know {domain}", upstream_names(forwarder)));
    (probes.ask(server, domain).await == ProbeReply::Success).then_some(problem)
}

/// Catches an upstream that answers only with errors, for a zone that CoreDNS answers. A CoreDNS that
/// refuses the node's queries may still serve pods, so it counts as answering.
async fn check_errors(
    block: &Block,
    Located { value: forwarder, at }: &Located<Arc<Forwarder>>,
    cluster_dns: SocketAddr,
    probes: &Probes,
) -> Option<Problem> {
    if !forwarder.has_replied() {
        return None;
    }
    for zone in forwarder.plan.settings.from.intersection(&block.config.zones()).0 {
        let fault = match probes.ask_upstreams(forwarder, zone.view()).await {
            ProbeReply::Refusal => "refuses",
            ProbeReply::Failure => "fails",
            _ => continue,
        };
        if probes.ask(cluster_dns, zone.view()).await >= ProbeReply::NoSuchZone
            || probes.ask(cluster_dns, probe::cluster_domain().view()).await == ProbeReply::Refusal
        {
            let upstreams = upstream_names(forwarder);
            return Some(
                at.error(format!("{upstreams} {fault} our queries for {}", zone.view().fqdn())),
            );
        }
    }
    None
}

/// Catches an address that would take all of a pod's queries, and forward only some.
async fn check_coverage(
    service: &Service,
    cluster_dns: SocketAddr,
    probes: &Probes,
) -> Option<Problem> {
    let cluster_domain = probe::cluster_domain();
    for (domain, names, in_use) in [
        (cluster_domain.view(), &*cluster_domain.to_string(), ProbeReply::Success),
        (NameRef::ROOT, "names outside the cluster", ProbeReply::NoSuchZone),
    ] {
        let mut addresses = service.blocks.iter().flat_map(|block| block.config.all_addresses());
        let uncovered = addresses.find(|address| {
            let is_for_pods = address.port() == DNS_PORT && !address.ip().is_loopback();
            is_for_pods && forwarder_for(service, domain, |at| at == address.value).is_none()
        });
        if let Some(Located { value: address, at }) = uncovered
            && probes.ask(cluster_dns, domain).await >= in_use
        {
            return Some(at.error(format!("no block on {address} forwards {names}")));
        }
    }
    None
}

/// The `forward` that gets `domain`, among the blocks on the addresses that pass `is_asked`.
fn forwarder_for<'a>(
    service: &'a Service,
    domain: NameRef<'_>,
    is_asked: impl Fn(SocketAddr) -> bool,
) -> Option<&'a Located<Arc<Forwarder>>> {
    let routes = service.blocks.iter().flat_map(|block| {
        block.routes.iter().map(move |(address, route)| (*address, route.zone.view(), block))
    });
    let (_, _, block) = routes
        .filter(|&(address, zone, _)| is_asked(address) && domain.is_within(zone))
        .max_by_key(|(_, zone, _)| zone.wire().len())?;
    block.located_forwarders().find(|forwarder| {
        let settings = &forwarder.value.plan.settings;
        settings.from.contains(domain) && !settings.except.contains(domain)
    })
}

fn upstream_names(forwarder: &Forwarder) -> String {
    let upstreams = forwarder.upstreams();
    let names: Vec<_> = upstreams.iter().map(|upstream| upstream.address.to_string()).collect();
    if names.is_empty() { "the upstream".into() } else { format!("upstream {}", names.join(", ")) }
}
