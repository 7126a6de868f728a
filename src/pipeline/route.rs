//! Acts on a block's decision, and counts and logs what is sent.

use std::cell::Cell;
use std::sync::Arc;

use super::{Arrival, Block, Decision, Miss, Outcome, query_log};
use crate::cache::{Cache, Hit, Kind};
use crate::config::Action;
use crate::metrics::{Event, Plugin, RouteLabels, RouteMetrics};
use crate::wire::{Answer, Flags, Name, Query, Rcode, Style, Ttl, write_reply};
use crate::zone::{Finding, SourceKind};

// Extended errors (RFC 8914), as encoded EDNS options.
const STALE: &[u8] = &[0, 15, 0, 2, 0, 3];
const BLOCKED: &[u8] = &[0, 15, 0, 2, 0, 15];
const FILTERED: &[u8] = &[0, 15, 0, 2, 0, 17];

/// One zone of one block at one address.
pub struct Route {
    pub zone: Name,
    pub block: Arc<Block>,
    pub metric_labels: RouteLabels,
    pub(super) sender: Sender,
}

pub(super) struct Reply<'a> {
    pub answer: Answer<'a>,
    pub ttl: Ttl,
    pub plugin: Plugin,
    /// An upstream's flags are relayed, where our own answers get our RA.
    pub is_relayed: bool,
}

impl<'a> Reply<'a> {
    pub fn error(rcode: Rcode, plugin: Plugin) -> Self {
        Self { answer: Answer::empty(rcode), ttl: Ttl::Keep, plugin, is_relayed: false }
    }

    fn with_options(self, options: &'a [u8]) -> Self {
        Self { answer: Answer { options, ..self.answer }, ..self }
    }
}

impl Route {
    pub(super) fn new(
        server: &str,
        zone: Name,
        block: Arc<Block>,
        recursion_available: bool,
    ) -> Self {
        let join = |zones: &[Name]| {
            zones.iter().map(|zone| zone.view().fqdn()).collect::<Vec<_>>().join(",")
        };
        let cache_zones = block.config.cache.as_ref().map(|cache| join(&cache.zones.0));
        let metric_labels =
            RouteLabels { server: server.into(), zone: zone.view().fqdn(), cache_zones };
        let metrics =
            block.config.prometheus.is_some().then(|| RouteMetrics::named(metric_labels.clone()));
        Self {
            zone,
            metric_labels,
            sender: Sender { metrics, recursion_available, block: Some(block.clone()) },
            block,
        }
    }

    pub(super) fn serve(
        self: &Arc<Self>,
        query: &Query<'_>,
        arrival: &Arrival,
        out: &mut Vec<u8>,
    ) -> Outcome {
        self.sender.count_request(query, arrival);
        let tables = self.block.sources.tables();
        let reply = match self.block.decide(&tables, query, arrival.client_ip(), arrival.time) {
            Decision::Local(finding) => self.local_reply(query, &finding),
            Decision::Cached(cache, hit) => {
                return self.serve_cached(cache, &hit, query, arrival, out);
            }
            Decision::Forward => return self.forward(None, query, arrival, out),
            Decision::Transfer => Reply::error(Rcode::REFUSED, Plugin::None),
            Decision::Acl(Action::Block) => {
                self.sender.count(Event::AclBlocked);
                Reply::error(Rcode::REFUSED, Plugin::Acl).with_options(BLOCKED)
            }
            Decision::Acl(Action::Filter) => {
                self.sender.count(Event::AclFiltered);
                Reply::error(Rcode::NOERROR, Plugin::Acl).with_options(FILTERED)
            }
            Decision::Acl(Action::Drop | Action::Allow) => {
                self.sender.count(Event::AclDropped);
                return Outcome::Silence;
            }
        };
        self.sender.send(query, arrival, reply, out)
    }

    fn local_reply<'a>(&self, query: &Query<'_>, finding: &Finding<'a>) -> Reply<'a> {
        let ttl = self
            .block
            .resolver
            .cache_for(query.name())
            .map_or(Ttl::Keep, |cache| cache.cap(finding.answer));
        let plugin = match finding.source {
            SourceKind::Hosts => Plugin::Hosts,
            SourceKind::Endpoints => Plugin::Endpoints,
        };
        Reply { answer: finding.answer, ttl, plugin, is_relayed: false }
    }

    fn serve_cached(
        self: &Arc<Self>,
        cache: &Cache,
        hit: &Hit,
        query: &Query<'_>,
        arrival: &Arrival,
        out: &mut Vec<u8>,
    ) -> Outcome {
        hit.entry.mark_used();
        if cache.must_verify(hit) {
            return self.forward(Some((cache, hit)), query, arrival, out);
        }
        let is_due =
            || cache.settings.prefetch.is_some_and(|prefetch| hit.entry.is_due(prefetch, hit.age));
        if (hit.is_stale() || is_due())
            && hit.entry.claim_refresh(hit.age)
            && self.block.resolver.refresh(&hit.entry.question, arrival.time)
            && !hit.is_stale()
        {
            self.sender.count(Event::CachePrefetch);
        }
        self.sender.count(if hit.kind == Kind::Success {
            Event::CacheSuccess
        } else {
            Event::CacheDenial
        });
        self.sender.send(query, arrival, self.cached_reply(cache, hit), out)
    }

    pub(super) fn cached_reply<'a>(&self, cache: &Cache, hit: &'a Hit) -> Reply<'a> {
        let reply = Reply {
            answer: hit.entry.answer.view(),
            ttl: cache.ttl(hit),
            plugin: Plugin::Cache,
            is_relayed: true,
        };
        if hit.is_stale() {
            self.sender.count(Event::CacheStale);
        }
        if hit.is_stale() && reply.answer.options.is_empty() {
            reply.with_options(STALE)
        } else {
            reply
        }
    }

    fn forward(
        self: &Arc<Self>,
        stale: Option<(&Cache, &Hit)>,
        query: &Query<'_>,
        arrival: &Arrival,
        out: &mut Vec<u8>,
    ) -> Outcome {
        let resolver = &self.block.resolver;
        if resolver.cache_for(query.name()).is_some() {
            self.sender.count(Event::CacheMiss);
        }
        let reply = match resolver.forwarders_for(query.name()).next() {
            None => {
                resolver.errors.report(
                    query.name(),
                    query.record_type,
                    &"no directive in the block answers for this name",
                );
                Reply::error(Rcode::SERVFAIL, Plugin::None)
            }
            // A final answer, so that the servers in the loop do not try again.
            Some(_) if resolver.forwarders.iter().any(|forwarder| forwarder.catch_probe(query)) => {
                Reply::error(Rcode::NXDOMAIN, Plugin::Forward)
            }
            Some(forwarder) => match (forwarder.admit(), stale) {
                (Some(permit), _) => {
                    return Outcome::Wait(Miss::new(
                        self.clone(),
                        query,
                        *arrival,
                        permit,
                        stale.is_some(),
                    ));
                }
                (None, Some((cache, hit))) => self.cached_reply(cache, hit),
                (None, None) => Reply::error(Rcode::REFUSED, Plugin::Forward),
            },
        };
        self.sender.send(query, arrival, reply, out)
    }
}

/// The way out for every reply but the general path's errors.
pub(super) struct Sender {
    pub metrics: Option<Arc<RouteMetrics>>,
    pub recursion_available: bool,
    pub block: Option<Arc<Block>>,
}

impl Sender {
    pub fn count(&self, event: Event) {
        if let Some(metrics) = &self.metrics {
            metrics.event(event);
        }
    }

    pub fn count_request(&self, query: &Query<'_>, arrival: &Arrival) {
        if let Some(metrics) = &self.metrics {
            metrics.request(query, arrival.protocol, arrival.client_ip().is_ipv6());
        }
    }

    pub fn send(
        &self,
        query: &Query<'_>,
        arrival: &Arrival,
        reply: Reply<'_>,
        out: &mut Vec<u8>,
    ) -> Outcome {
        let Reply { mut answer, ttl, plugin, is_relayed } = reply;
        if self.recursion_available && !is_relayed {
            answer.flags = answer.flags | Flags::RA;
        }
        let config = self.block.as_ref().map(|block| &block.config);
        let style = Style {
            protocol: arrival.protocol,
            bufsize: config.and_then(|config| config.bufsize),
            ttl,
            shuffle: config.is_some_and(|config| config.loadbalance).then(shuffle_seed),
        };
        let written = write_reply(query, answer, style, out);
        if let Some(metrics) = &self.metrics {
            metrics.response(written, plugin, arrival.protocol, arrival.time.elapsed());
        }
        if let Some(config) = config.filter(|config| !config.logs.is_empty()) {
            query_log::write(
                &config.logs,
                &query_log::Exchange { query, arrival, written, plugin },
            );
        }
        Outcome::Replied
    }
}

/// A Weyl sequence, which the writer mixes further. The order of addresses need not be secret.
fn shuffle_seed() -> u64 {
    thread_local!(static STATE: Cell<u64> = Cell::new(rand::random()));
    let seed = STATE.get().wrapping_add(0x9e37_79b9_7f4a_7c15);
    STATE.set(seed);
    seed ^ seed >> 29
}
