//! The entrance: from a packet to the route that serves its name.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::general::{self, Verdict};
use super::route::{Reply, Sender};
use super::{Arrival, Block, Outcome, Route};
use crate::metrics::{Plugin, RouteLabels, RouteMetrics};
use crate::wire::{Name, NameRef, Query, Rcode, RecordType};

/// The routes of one listening address.
pub struct Router {
    pub address: SocketAddr,
    /// Longest zone first.
    pub routes: Vec<Arc<Route>>,
    /// For queries that no route takes.
    unrouted: Sender,
}

impl Router {
    pub fn new(address: SocketAddr, zones: Vec<(Name, Arc<Block>)>) -> Self {
        let server = match address.ip().is_unspecified() {
            true => format!("dns://:{}", address.port()),
            false => format!("dns://{address}"),
        };
        let forwards = zones.iter().any(|(_, block)| !block.config.forwards.is_empty());
        let is_counted = zones.iter().any(|(_, block)| block.config.prometheus.is_some());
        let mut routes: Vec<_> = zones
            .into_iter()
            .map(|(zone, block)| Arc::new(Route::new(&server, zone, block, forwards)))
            .collect();
        routes.sort_by_key(|route| Reverse(route.zone.view().wire().len()));
        let labels = RouteLabels { server, zone: "dropped".into(), cache_zones: None };
        let unrouted = Sender {
            metrics: is_counted.then(|| RouteMetrics::named(labels)),
            recursion_available: forwards,
            block: None,
        };
        Self { address, routes, unrouted }
    }

    /// Never waits, and allocates nothing if the answer is local or cached. A reply is appended to `out`.
    pub fn handle(&self, packet: &[u8], arrival: &Arrival, out: &mut Vec<u8>) -> Outcome {
        let start = out.len();
        // A bug that one packet sets off must not take the others down. The panic hook reports it.
        let outcome = catch_unwind(AssertUnwindSafe(|| match Query::parse(packet) {
            Some(ref query) => self.serve(query, arrival, out),
            None => self.handle_unusual(packet, arrival, out),
        }));
        outcome.unwrap_or_else(|_| {
            out.truncate(start);
            Outcome::Silence
        })
    }

    /// The general path, for what the fast parser declines.
    #[cold]
    pub fn handle_unusual(&self, packet: &[u8], arrival: &Arrival, out: &mut Vec<u8>) -> Outcome {
        match general::examine(packet, arrival) {
            Verdict::Plain(packet) => Query::parse(&packet)
                .map_or(Outcome::Silence, |query| self.serve(&query, arrival, out)),
            Verdict::Error(reply) => {
                out.extend(reply);
                Outcome::Replied
            }
            Verdict::Silence => Outcome::Silence,
        }
    }

    fn serve(&self, query: &Query<'_>, arrival: &Arrival, out: &mut Vec<u8>) -> Outcome {
        match self.route(query.name(), query.record_type).filter(|_| query.is_internet_class()) {
            Some(route) => route.serve(query, arrival, out),
            None => {
                self.unrouted.count_request(query, arrival);
                self.unrouted.send(query, arrival, Reply::error(Rcode::REFUSED, Plugin::None), out)
            }
        }
    }

    pub fn route(&self, name: NameRef<'_>, record_type: RecordType) -> Option<&Arc<Route>> {
        let mut matching = self.routes.iter().filter(|route| name.is_within(route.zone.view()));
        let longest = matching.next()?;
        // A zone's DS record is its parent's (RFC 4035 section 2.4).
        let is_parents = record_type == RecordType::DS && longest.zone.view() == name;
        if is_parents { matching.next().or(Some(longest)) } else { Some(longest) }
    }
}
