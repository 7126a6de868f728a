//! The entry point for a query: parses the packet, and picks the route that serves its name.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::general;
use super::sender::Sender;
use super::{Miss, Outcome};
use crate::chain::{Arrival, Driver, Plugin, Reply, Route, Routes, Step};
use crate::traffic::{self, Event};
use crate::wire::{Lookup, Query, Rcode};

/// Serves one listening address.
pub struct Router {
    pub address: SocketAddr,
    pub routes: Arc<Routes>,
    /// Counts the queries that no block takes.
    unrouted: Arc<Route>,
    sender: Sender,
}

impl Router {
    pub(super) fn new(
        address: SocketAddr,
        routes: Routes,
        unrouted: Route,
        forwards: bool,
    ) -> Self {
        let sender = Sender { recursion_available: forwards, has_tcp: true };
        Self { address, routes: Arc::new(routes), unrouted: Arc::new(unrouted), sender }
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
        match general::plain_query(packet, arrival) {
            Ok(packet) => Query::parse(&packet)
                .map_or(Outcome::Silence, |query| self.serve(&query, arrival, out)),
            Err(Some(reply)) => {
                out.extend(reply);
                Outcome::Replied
            }
            Err(None) => Outcome::Silence,
        }
    }

    /// Writes and observes a reply for a client that cannot retry with this server over TCP.
    pub fn send_uncut(
        &self,
        route: &Route,
        query: &Query<'_>,
        arrival: &Arrival,
        reply: &Reply,
        out: &mut Vec<u8>,
    ) {
        Sender { has_tcp: false, ..self.sender }.send(route, query, arrival, reply, out);
    }

    fn serve(&self, query: &Query<'_>, arrival: &Arrival, out: &mut Vec<u8>) -> Outcome {
        let lookup = Lookup::of(query);
        let found = self.routes.find(&lookup);
        let route = found.unwrap_or(&self.unrouted);
        route.chain.observers.iter().for_each(|observer| observer.received(route, query, arrival));
        let step = match found {
            Some(route) => Driver::new(&self.routes, route, arrival).next(&lookup),
            None => Step::Reply(Reply::empty(Rcode::REFUSED, Plugin::NONE)),
        };
        match step {
            Step::Reply(ref reply) => {
                self.sender.send(route, query, arrival, reply, out);
                Outcome::Replied
            }
            Step::Drop => {
                if traffic::is_watched() {
                    traffic::publish(&Event::unanswered(query, arrival), None);
                }
                Outcome::Silence
            }
            Step::Wait(reply) => Outcome::Wait(Miss {
                reply,
                packet: query.packet.into(),
                arrival: *arrival,
                route: route.clone(),
                sender: self.sender,
            }),
        }
    }
}
