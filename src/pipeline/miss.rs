//! A query that waits for an upstream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout_at;

use super::resolver::Flight;
use super::route::Reply;
use super::{Arrival, Route};
use crate::forward::{Permit, STALL};
use crate::metrics::{Event, Plugin};
use crate::wire::{Query, Question, Rcode, RecordType, Ttl};

/// How long a client waits for a fresh answer when there is a stale one. RFC 8767 suggests 1.8 s for clients
/// that wait 2 s, but some resolvers in pods wait only 1 s.
const STALE_PATIENCE: Duration = Duration::from_millis(900);

pub struct Miss {
    route: Arc<Route>,
    packet: Box<[u8]>,
    flight: Flight,
    arrival: Arrival,
    /// After this the client gets what we have, and the flight goes on without it.
    patience: Option<Duration>,
}

impl Miss {
    pub(super) fn new(
        route: Arc<Route>,
        query: &Query<'_>,
        question: Question,
        arrival: Arrival,
        permit: Permit,
        has_stale: bool,
    ) -> Self {
        // If CoreDNS's probe goes unanswered, it stops sending us our own names too.
        let is_health_probe =
            query.record_type == RecordType::NS && query.name().is_root() && query.edns.is_none();
        let patience =
            if is_health_probe { Some(STALL) } else { has_stale.then_some(STALE_PATIENCE) };
        let flight = Flight {
            question: Arc::new(question),
            client: arrival.protocol,
            since: arrival.time,
            _permit: Arc::new(permit),
        };
        Self { route, packet: query.packet.into(), flight, arrival, patience }
    }

    /// Gives the reply.
    pub async fn resolve(self: Box<Self>) -> Vec<u8> {
        let Self { route, packet, flight, arrival, patience } = &*self;
        let resolver = &route.block.resolver;
        let landing = resolver.join(flight);
        let resolved = match patience {
            Some(patience) => timeout_at((arrival.time + *patience).into(), landing)
                .await
                .ok()
                .and_then(Result::ok),
            None => landing.await.ok(),
        };

        let query = Query::parse(packet).expect("it parsed before");
        let cache = resolver.cache_for(query.name());
        let has_failed =
            resolved.as_ref().is_none_or(|resolved| !resolved.answer.view().rcode.is_conclusive());
        let fallback = cache
            .filter(|_| has_failed)
            .and_then(|cache| Some((cache, cache.lookup(&query, Instant::now())?)));
        let reply = match (&fallback, &resolved) {
            (Some((cache, hit)), _) if hit.entry.answer.view().rcode.is_conclusive() => {
                route.cached_reply(cache, hit)
            }
            (_, Some(resolved)) => {
                if cache.is_some() && resolved.cached_for.is_none() {
                    route.sender.count(Event::CacheDrop);
                }
                let ttl = resolved.cached_for.map_or(Ttl::Keep, Ttl::Exactly);
                Reply {
                    answer: resolved.answer.view(),
                    ttl,
                    plugin: Plugin::Forward,
                    is_relayed: true,
                }
            }
            (_, None) => Reply::error(Rcode::SERVFAIL, Plugin::Forward),
        };
        let mut out = Vec::with_capacity(packet.len() + reply.answer.records.len());
        route.sender.send(&query, arrival, reply, &mut out);
        out
    }
}
