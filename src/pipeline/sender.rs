//! Writes every reply, except the error replies of the general path.

use std::cell::Cell;

use crate::chain::{Arrival, Exchange, Reply, Route};
use crate::traffic::{self, Event};
use crate::wire::{DEFAULT_DATAGRAM, Flags, Query, Style, Written, write_reply};

#[derive(Clone, Copy)]
pub(super) struct Sender {
    /// Whether any block on the address forwards.
    pub recursion_available: bool,
    /// Whether the client can retry with this server over TCP.
    pub has_tcp: bool,
}

impl Sender {
    /// Appends the reply to `out`, and shows it to the block's observers and to any watcher.
    #[inline]
    pub fn send(
        self,
        route: &Route,
        query: &Query<'_>,
        arrival: &Arrival,
        reply: &Reply,
        out: &mut Vec<u8>,
    ) {
        let written = &self.write(route, query, arrival, reply, out);
        for observer in &route.chain.observers {
            observer.sent(route, &Exchange { query, arrival, reply, written });
        }
        if traffic::is_watched() {
            publish(&Exchange { query, arrival, reply, written });
        }
    }

    #[inline]
    fn write(
        self,
        route: &Route,
        query: &Query<'_>,
        arrival: &Arrival,
        reply: &Reply,
        out: &mut Vec<u8>,
    ) -> Written {
        let mut answer = reply.answer();
        if self.recursion_available && !reply.is_relayed {
            answer.flags = answer.flags | Flags::RA;
        }
        let mut style = Style {
            protocol: arrival.protocol,
            bufsize: route.chain.bufsize,
            allows_partial: false,
            ttl: reply.ttl,
            shuffle: reply.is_shuffled.then(shuffle_seed),
        };
        if !self.has_tcp {
            // A retry over TCP would reach the cluster's DNS, which does not know the local names.
            style.allows_partial = !reply.is_relayed;
            // The reply must fit in one frame, without IP fragmentation.
            style.bufsize = Some(style.bufsize.unwrap_or(u16::MAX).min(DEFAULT_DATAGRAM));
        }
        write_reply(query, answer, style, out)
    }
}

#[cold]
#[inline(never)]
fn publish(Exchange { query, arrival, reply, written }: &Exchange<'_>) {
    traffic::publish(&Event::answered(query, arrival, reply, written.rcode), Some(reply.answer()));
}

/// A Weyl sequence, which the writer mixes further. The order of addresses need not be secret.
fn shuffle_seed() -> u64 {
    thread_local!(static STATE: Cell<u64> = Cell::new(rand::random()));
    let seed = STATE.get().wrapping_add(0x9e37_79b9_7f4a_7c15);
    STATE.set(seed);
    seed ^ seed >> 29
}
