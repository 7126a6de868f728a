//! Shows metrics, `log`, `top` and `tail` the queries that did not go through the pipeline.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::entries::Held;
use super::layout::ID_SIZE;
use super::views::Views;
use crate::cache::Kind;
use crate::chain::{Arrival, Exchange, Plugin, Reply, Route};
use crate::directive::plugin_named;
use crate::metrics::FLOODS;
use crate::traffic::{self, Event, Source};
use crate::wire::{Answer, Lookup, Protocol, Query, Question, StoredAnswer, Written, parse_reply};

/// What observers need to know of an entry's reply.
#[derive(Clone, Copy)]
pub struct Summary {
    pub written: Written,
    pub plugin: Plugin,
    /// Set unless the reply is from our own data.
    pub cached: Option<Kind>,
}

/// Observers take a query's duration from its arrival, so that is set back by `took`.
pub fn arrival(client: SocketAddr, server: SocketAddr, took: Duration) -> Arrival {
    Arrival { client, local: server.ip(), protocol: Protocol::Udp, time: Instant::now() - took }
}

/// A query has gone on its way to the cluster's DNS.
pub fn passed(route: &Route, query: &Query<'_>, arrival: &Arrival) {
    route.chain.observers.iter().for_each(|observer| observer.received(route, query, arrival));
    count_in_cache(route, query, None, 1);
    FLOODS.note(arrival.client_ip(), arrival.time);
}

/// `server` has replied to a query that passed, or to a copy of it.
pub fn answered_by_cluster(
    route: &Route,
    query: &Query<'_>,
    arrival: &Arrival,
    (written, answer): (&Written, Option<Answer<'_>>),
    server: SocketAddr,
) {
    let reply = &Reply::empty(written.rcode, plugin_named("forward"));
    route
        .chain
        .observers
        .iter()
        .for_each(|it| it.sent(route, &Exchange { query, arrival, reply, written }));
    if traffic::is_watched() {
        let (rcode, source, upstream) = (Some(written.rcode), Source::Cluster, Some(server));
        traffic::publish(
            &Event { rcode, source, upstream, ..Event::unanswered(query, arrival) },
            answer,
        );
    }
}

pub fn unanswered_by_cluster(query: &Query<'_>, arrival: &Arrival) {
    if traffic::is_watched() {
        traffic::publish(
            &Event { source: Source::Cluster, ..Event::unanswered(query, arrival) },
            None,
        );
    }
}

/// A query that passed has been answered from an expired entry.
pub fn answered_stale(views: &Views, held: &Held, query: &[u8], arrival: &Arrival, reply: &[u8]) {
    with_exchange(views, held, query, arrival.client, |route, exchange| {
        sent(route, &Exchange { arrival, ..*exchange }, Source::Stale, reply);
    });
}

pub fn parse(query: &Query<'_>, reply: &[u8]) -> Option<StoredAnswer> {
    parse_reply(reply, &Question::of(&Lookup::of(query)), query.edns.is_some()).ok()
}

fn sent(route: &Route, exchange: &Exchange<'_>, source: Source, reply: &[u8]) {
    route.chain.observers.iter().for_each(|observer| observer.sent(route, exchange));
    if traffic::is_watched() {
        let Exchange { query, arrival, written, .. } = exchange;
        let event =
            Event { rcode: Some(written.rcode), source, ..Event::unanswered(query, arrival) };
        traffic::publish(&event, parse(query, reply).as_ref().map(StoredAnswer::view));
    }
}

/// Whether `log` wants a line for each time that this reply is given.
pub fn is_logged(route: &Route, query: &Query<'_>, arrival: &Arrival, summary: &Summary) -> bool {
    let reply = &Reply::empty(summary.written.rcode, summary.plugin);
    let exchange = Exchange { query, arrival, reply, written: &summary.written };
    route.chain.observers.iter().any(|observer| observer.needs_each(&exchange))
}

/// One reply from the kernel.
pub fn replayed(views: &Views, held: &Held, client: SocketAddr, reply: &[u8]) {
    let packet = [&reply[..ID_SIZE], &held.query[ID_SIZE..]].concat();
    with_exchange(views, held, &packet, client, |route, exchange| {
        for observer in &route.chain.observers {
            observer.received(route, exchange.query, exchange.arrival);
        }
        count_hits_in_cache(route, exchange.query, held, 1);
        sent(route, exchange, Source::Kernel, reply);
    });
}

/// Replies from the kernel of which only the number is known.
pub fn replayed_in_bulk(views: &Views, held: &Held, times: u64) {
    with_exchange(views, held, &held.query, (held.client, 0).into(), |route, exchange| {
        route.chain.observers.iter().for_each(|observer| observer.repeated(route, exchange, times));
        count_hits_in_cache(route, exchange.query, held, times);
    });
}

fn with_exchange(
    views: &Views,
    held: &Held,
    packet: &[u8],
    client: SocketAddr,
    observe: impl FnOnce(&Route, &Exchange<'_>),
) {
    if let Some((view, query)) = views.get(held.view).zip(Query::parse(packet))
        && let Some(route) = view.router.routes.find(&Lookup::of(&query))
    {
        let Summary { written, plugin, .. } = &held.summary;
        let arrival = &arrival(client, view.router.address, Duration::ZERO);
        let reply = &Reply::empty(written.rcode, *plugin);
        observe(route, &Exchange { query: &query, arrival, reply, written });
    }
}

fn count_hits_in_cache(route: &Route, query: &Query<'_>, held: &Held, times: u64) {
    if held.summary.cached.is_some() {
        count_in_cache(route, query, held.summary.cached, times);
    }
}

fn count_in_cache(route: &Route, query: &Query<'_>, hit: Option<Kind>, times: u64) {
    for stage in &route.chain.stages {
        stage.handler.count_lookups(route, query.name(), hit, times);
    }
}
