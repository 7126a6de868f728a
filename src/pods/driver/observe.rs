//! Shows metrics, `log`, `top` and `tail` the queries that did not go through the pipeline.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::cache::Kind;
use crate::chain::{Arrival, Exchange, Reply, Route};
use crate::directive::plugin_named;
use crate::metrics::FLOODS;
use crate::pods::core::{Answered, EntryRecord, Origin, ReplySummary};
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::Report;
use crate::pods::routing::{RoutePlan, View, Views};
use crate::traffic::{self, Event, Source};
use crate::wire::{
    Flags, HEADER_SIZE, Layout, Lookup, Protocol, Query, Question, StoredAnswer, Written,
    parse_reply,
};

/// An `Arrival` that is backdated by the time from the query to `ended`, since observers measure durations from it.
pub fn arrival(origin: &Origin, ended: Time) -> Arrival {
    arrival_at(origin.client.address, origin.server.address, ended.since(origin.time))
}

fn arrival_at(client: SocketAddr, server: SocketAddr, took: Duration) -> Arrival {
    Arrival { client, local: server.ip(), protocol: Protocol::Udp, time: Instant::now() - took }
}

/// Counts a query that has left its pod. A query to one of the server's sockets is counted there instead.
pub fn passed(view: &View, origin: &Origin, query: &Query<'_>) {
    if let Some(route) = view.router.routes.find(&Lookup::of(query)).filter(|_| view.is_intercepted)
    {
        let arrival = &arrival(origin, origin.time);
        route.chain.observers.iter().for_each(|observer| observer.received(route, query, arrival));
        count_in_cache(route, query, None, 1);
        if !origin.is_avoidable {
            FLOODS.note(arrival.client_ip(), arrival.time);
        }
    }
}

pub fn answered_by_cluster(
    route: &Route,
    query: &Query<'_>,
    arrival: &Arrival,
    answered: &Answered,
) {
    let Answered { written, server, answer, .. } = answered;
    let reply = &Reply::empty(written.rcode, plugin_named("forward"));
    let exchange = Exchange { query, arrival, reply, written };
    route.chain.observers.iter().for_each(|observer| observer.sent(route, &exchange));
    if traffic::is_watched() {
        let (rcode, source, upstream) = (Some(written.rcode), Source::Cluster, Some(*server));
        let event = Event { rcode, source, upstream, ..Event::unanswered(query, arrival) };
        traffic::publish(&event, answer.as_ref().map(StoredAnswer::view));
    }
}

pub fn unanswered(origin: &Origin, query: &[u8]) {
    if origin.view.is_intercepted
        && traffic::is_watched()
        && let Some(query) = Query::parse(query)
    {
        let event = Event::unanswered(&query, &arrival(origin, Time::now()));
        traffic::publish(&Event { source: Source::Cluster, ..event }, None);
    }
}

pub fn parse(query: &Query<'_>, reply: &[u8]) -> Option<StoredAnswer> {
    parse_reply(reply, &Question::of(&Lookup::of(query)), query.edns.is_some()).ok()
}

/// Whether `log` wants a line for each time that this reply is given.
pub fn is_logged(
    route: &Route,
    query: &Query<'_>,
    arrival: &Arrival,
    summary: &ReplySummary,
) -> bool {
    let reply = &Reply::empty(summary.written.rcode, summary.plugin);
    let exchange = Exchange { query, arrival, reply, written: &summary.written };
    route.chain.observers.iter().any(|observer| observer.needs_each(&exchange))
}

/// Shows the observers one reply that the program made from an entry.
pub fn replayed(
    views: &Views,
    record: &EntryRecord,
    report: &Report,
    origin: &Origin,
    query: &[u8],
    reply: &[u8],
) {
    with_exchange(views, record, query, origin.client.address, |route, exchange| {
        answered_in_kernel(route, exchange, report, record.summary.cached, reply);
    });
}

/// The program has made `message` from the denial of a parent.
pub fn denied(
    plan: &RoutePlan,
    report: &Report,
    origin: &Origin,
    query: &Query<'_>,
    message: &[u8],
) {
    let Some(written) = &Written::of(message) else { return };
    let (route, arrival) = (&plan.route, &arrival(origin, origin.time));
    let reply = &Reply::empty(written.rcode, plugin_named("search_shortcut"));
    route.chain.stages.iter().for_each(|stage| stage.handler.count_kernel_denial(route));
    let exchange = Exchange { query, arrival, reply, written };
    answered_in_kernel(route, &exchange, report, Some(Kind::Denial), message);
}

/// Rebuilds the query from a denial that the program made, which repeats its question and OPT record.
pub fn query_of_denial(reply: &[u8]) -> Option<Vec<u8>> {
    let (soa, flags) = (Layout::first_record(reply)?, Written::of(reply)?.flags);
    let mut query = [&reply[..soa.start], &reply[soa.end..]].concat();
    query[2..4].copy_from_slice(&(flags & (Flags::RD | Flags::CD)).0.to_be_bytes());
    // The count of authority records.
    query[HEADER_SIZE - 4..HEADER_SIZE - 2].fill(0);
    Some(query)
}

fn answered_in_kernel(
    route: &Route,
    exchange: &Exchange<'_>,
    report: &Report,
    hit: Option<Kind>,
    reply: &[u8],
) {
    let Exchange { query, arrival, written, .. } = exchange;
    // Otherwise its query was counted as it left.
    if !report.is_asked_by_server {
        route.chain.observers.iter().for_each(|observer| observer.received(route, query, arrival));
        hit.inspect(|_| count_in_cache(route, query, hit, 1));
    }
    route.chain.observers.iter().for_each(|observer| observer.sent(route, exchange));
    if traffic::is_watched() {
        let source = if report.is_stale { Source::Stale } else { Source::Kernel };
        let event =
            Event { rcode: Some(written.rcode), source, ..Event::unanswered(query, arrival) };
        traffic::publish(&event, parse(query, reply).as_ref().map(StoredAnswer::view));
    }
}

/// Counts hits on an entry that were not reported one by one.
pub fn replayed_in_bulk(views: &Views, record: &EntryRecord, times: u64) {
    with_exchange(
        views,
        record,
        &record.query,
        (record.owner.client, 0).into(),
        |route, exchange| {
            route
                .chain
                .observers
                .iter()
                .for_each(|observer| observer.repeated(route, exchange, times));
            let hit = record.summary.cached;
            hit.inspect(|_| count_in_cache(route, exchange.query, hit, times));
        },
    );
}

fn with_exchange(
    views: &Views,
    record: &EntryRecord,
    packet: &[u8],
    client: SocketAddr,
    observe: impl FnOnce(&Route, &Exchange<'_>),
) {
    if let Some((view, query)) = views.get(record.owner.view).zip(Query::parse(packet))
        && let Some(route) = view.router.routes.find(&Lookup::of(&query))
    {
        let ReplySummary { written, plugin, .. } = &record.summary;
        let arrival = &arrival_at(client, view.router.address, Duration::ZERO);
        let reply = &Reply::empty(written.rcode, *plugin);
        observe(route, &Exchange { query: &query, arrival, reply, written });
    }
}

fn count_in_cache(route: &Route, query: &Query<'_>, hit: Option<Kind>, times: u64) {
    for stage in &route.chain.stages {
        stage.handler.count_lookups(route, query.name(), hit, times);
    }
}
