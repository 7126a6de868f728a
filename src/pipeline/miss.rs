//! A query that waits for an upstream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout_at;

use super::resolver::{Errand, Resolved};
use super::route::Reply;
use super::{Arrival, Route};
use crate::forward::{Permit, STALL};
use crate::metrics::{Event, Plugin};
use crate::wire::{Answer, Flags, Protocol, Query, Question, Rcode, RecordType, Ttl};

/// How long a client waits for a fresh answer when there is a stale one. RFC 8767 suggests 1.8 s for clients
/// that wait 2 s, but some resolvers in pods wait only 1 s.
const STALE_PATIENCE: Duration = Duration::from_millis(900);

pub struct Miss {
    route: Arc<Route>,
    packet: Box<[u8]>,
    permit: Permit,
    arrival: Arrival,
    /// After this the client gets what we have, and the upstream query goes on without it.
    patience: Option<Duration>,
}

impl Miss {
    pub(super) fn new(
        route: Arc<Route>,
        query: &Query<'_>,
        arrival: Arrival,
        permit: Permit,
        has_stale: bool,
    ) -> Self {
        // If CoreDNS's probe goes unanswered, it stops sending us our own names too.
        let is_health_probe =
            query.record_type == RecordType::NS && query.name().is_root() && query.edns.is_none();
        let patience =
            if is_health_probe { Some(STALL) } else { has_stale.then_some(STALE_PATIENCE) };
        Self { route, packet: query.packet.into(), permit, arrival, patience }
    }

    /// Gives the reply. It must be run to its end, since other queries may be waiting on it.
    pub async fn resolve(self) -> Vec<u8> {
        let Self { route, packet, permit, arrival, patience } = self;
        let question = Arc::new(Question::of(&parsed(&packet)));
        let errand =
            Errand { question, client: arrival.protocol, since: arrival.time, _permit: permit };
        let resolver = &route.block.resolver;
        let resolved = match patience {
            None => resolver.resolve(errand).await,
            Some(patience) => {
                let task =
                    timeout_at((arrival.time + patience).into(), resolver.resolve_apart(errand));
                task.await.ok().and_then(Result::ok).flatten()
            }
        };
        route.reply_to_miss(&parsed(&packet), &arrival, resolved)
    }
}

fn parsed(packet: &[u8]) -> Query<'_> {
    Query::parse(packet).expect("it parsed before")
}

impl Route {
    fn reply_to_miss(
        &self,
        query: &Query<'_>,
        arrival: &Arrival,
        resolved: Option<Resolved>,
    ) -> Vec<u8> {
        let cache = self.block.resolver.cache_for(query.name());
        let is_cut = |answer: Answer<'_>| answer.flags.has(Flags::TC) && answer.counts.answer == 0;
        // A client on TCP has no other transport to try, and would take an empty reply for a denial.
        let resolved = resolved.filter(|resolved| {
            arrival.protocol == Protocol::Udp || !is_cut(resolved.answer.view())
        });
        let answer = resolved.as_ref().map(|resolved| resolved.answer.view());
        let has_failed =
            answer.is_none_or(|answer| is_cut(answer) || !answer.rcode.is_conclusive());
        let fallback = cache
            .filter(|_| has_failed)
            .and_then(|cache| Some((cache, cache.lookup(query, Instant::now())?)));
        let reply = match (&fallback, &resolved) {
            (Some((cache, hit)), _) if hit.entry.answer.view().rcode.is_conclusive() => {
                self.cached_reply(cache, hit)
            }
            (_, Some(resolved)) => {
                if cache.is_some() && resolved.cached_for.is_none() {
                    self.sender.count(Event::CacheDrop);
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
        let mut out = Vec::with_capacity(query.packet.len() + reply.answer.records.len());
        self.sender.send(query, arrival, reply, &mut out);
        out
    }
}
