//! Whether a configuration would serve an address's clients at least as well as another server does.
//!
//! The configuration is probed through its own pipeline, so it forwards just as it would for a client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{OptionFuture, join_all};
use tokio::runtime::Handle;

use super::without_repeats;
use crate::chain::{Arrival, Driver, Plugin, Reply, Step, within};
use crate::cluster::cluster_domain;
use crate::corefile::{Located, Location, Problem};
use crate::directive::plugin_name;
use crate::node::probe::{self, ProbeReply};
use crate::pipeline::{Block, Pipeline, Router};
use crate::upstream::Forwarder;
use crate::wire::{Form, Lookup, Name, Protocol, Query, Question};

/// Stands for all outside names. Some upstreams ignore queries for the root.
const OUTSIDE: &str = "arpa";

/// A zone whose SOA record is asked for.
#[derive(Clone, PartialEq)]
pub struct ZoneProbe {
    zone: Name,
    /// The best reply that can be expected for this zone.
    best: ProbeReply,
    /// Names the upstreams, for messages. Absent if no `forward` takes the zone.
    pub upstreams: Option<String>,
    at: Location,
}

/// A probe for which this server's reply was worse than the best one.
pub struct Shortfall {
    pub probe: ZoneProbe,
    address: SocketAddr,
    ours: ProbeReply,
}

impl Shortfall {
    /// Gives the problem if `other` does better.
    pub async fn compare(&self, other: SocketAddr, limit: Duration) -> Option<Problem> {
        let theirs = probe::ask(other, self.probe.zone.view(), limit).await;
        (theirs >= self.probe.best).then(|| self.problem())
    }

    pub fn problem(&self) -> Problem {
        let Self { probe: ZoneProbe { zone, upstreams, at, .. }, address, ours } = self;
        let names = if zone.to_string() == OUTSIDE {
            "names outside the cluster".into()
        } else {
            zone.to_string()
        };
        let Some(upstreams) = upstreams else {
            return at.error(format!("no block on {address} forwards {names}"));
        };
        at.error(match ours {
            ProbeReply::None => format!("{upstreams} has not answered"),
            ProbeReply::Failure => format!("{upstreams} fails our queries for {names}"),
            ProbeReply::Refusal => format!("{upstreams} refuses our queries for {names}"),
            _ => format!("{upstreams} does not know {names}"),
        })
    }

    pub fn is_for_cluster(&self) -> bool {
        self.probe.zone == cluster_domain()
    }

    pub fn is_error(&self) -> bool {
        self.ours < ProbeReply::NoSuchZone
    }

    pub fn is_silence(&self) -> bool {
        self.ours == ProbeReply::None
    }
}

/// Asks each router for the cluster's domain, for an outside name, and for each zone that it forwards.
pub async fn shortfalls(
    pipeline: &Pipeline,
    routers: &[Arc<Router>],
    limit: Duration,
    runtime: &Handle,
) -> Vec<Shortfall> {
    let asked = routers
        .iter()
        .flat_map(|router| probes(pipeline, router).into_iter().map(move |it| (router, it)));
    let asked = asked.map(|(router, probe)| async move {
        let asking = probe
            .upstreams
            .as_ref()
            .map(|_| runtime.spawn(ask(router.clone(), probe.zone.clone(), limit)));
        let ours = OptionFuture::from(asking)
            .await
            .map_or(ProbeReply::Refusal, |it| it.unwrap_or(ProbeReply::None));
        (ours < probe.best).then_some(Shortfall { probe, address: router.address, ours })
    });
    join_all(asked).await.into_iter().flatten().collect()
}

fn probes(pipeline: &Pipeline, router: &Router) -> Vec<ZoneProbe> {
    let is_here = |block: &&Block| block.routes.iter().any(|(at, _)| *at == router.address);
    let blocks: Vec<_> = pipeline.blocks.iter().filter(is_here).collect();
    let outside: Name = OUTSIDE.parse().expect("a valid name");
    let mut zones = vec![cluster_domain(), outside.clone()];
    for block in &blocks {
        // One zone stands for all of a `forward`'s.
        let first = |it: &Arc<Forwarder>| {
            it.plan.settings.from.intersection(&block.config.zones).iter().next().cloned()
        };
        zones.extend(block.forwarders().filter_map(first).filter(|zone| !zone.view().is_root()));
    }
    let probe = |zone: Name| {
        let forwarder = forwarder_for(pipeline, router, &zone);
        let at = forwarder.map_or(&blocks.first()?.config.at, |it| &it.at).clone();
        // An upstream need not know a zone of local names.
        let is_ours =
            zone != cluster_domain() && pipeline.bindings().any(|it| it.scope.covers(zone.view()));
        let best =
            if zone == outside || is_ours { ProbeReply::NoSuchZone } else { ProbeReply::Success };
        Some(ZoneProbe { zone, best, upstreams: forwarder.map(|it| upstream_names(it)), at })
    };
    without_repeats(zones).into_iter().filter_map(probe).collect()
}

/// The `forward` that a query to `router` for `name` would come to.
pub fn forwarder_for<'a>(
    pipeline: &'a Pipeline,
    router: &Router,
    name: &Name,
) -> Option<&'a Located<Arc<Forwarder>>> {
    let route = router.routes.holding(name.view())?;
    let serves = |block: &&Block| block.routes.iter().any(|(_, it)| Arc::ptr_eq(it, route));
    let block = pipeline.blocks.iter().find(serves)?;
    block.located_forwarders().find(|it| it.plan.settings.handles(name.view()))
}

pub fn upstream_names(forwarder: &Forwarder) -> String {
    let names: Vec<_> = forwarder.upstreams().iter().map(|it| it.address.to_string()).collect();
    if names.is_empty() { "the upstream".into() } else { format!("upstream {}", names.join(", ")) }
}

async fn ask(router: Arc<Router>, zone: Name, limit: Duration) -> ProbeReply {
    let packet = Question::soa_probe(zone).encode(0, Form::BARE);
    let query = Query::parse(&packet).expect("our own query");
    let (client, time) = (router.address, Instant::now());
    let arrival = Arrival { client, local: client.ip(), protocol: Protocol::Udp, time };
    let Some(route) = router.routes.find(&Lookup::of(&query)) else { return ProbeReply::Refusal };
    let step =
        Driver::new(&router.routes, route, &arrival).without_cache().next(&Lookup::of(&query));
    match step {
        Step::Wait(reply) => rank(&within(time + limit, reply, Plugin::NONE).await),
        Step::Reply(reply)
            if reply.plugin == Plugin::NONE || plugin_name(reply.plugin) == "forward" =>
        {
            rank(&reply)
        }
        // A reply or a drop that the Corefile asks for, as with `acl` or `template`, counts as a success.
        Step::Reply(_) | Step::Drop => ProbeReply::Success,
    }
}

fn rank(reply: &Reply) -> ProbeReply {
    match reply.rcode.into() {
        // The server makes a SERVFAIL of its own when no upstream replies.
        ProbeReply::Failure if !reply.is_relayed => ProbeReply::None,
        rank => rank,
    }
}
