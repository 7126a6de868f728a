//! A reply that is made ahead of its queries, for the kernel cache to replay.

use std::cell::RefCell;

use super::Router;
use crate::chain::{Arrival, Driver, Exchange, NoReplay, ReplayCounter, ReplayLimits, Step, Trace};
use crate::metrics::Counter;
use crate::wire::{Flags, Lookup, Query};

pub struct Recording {
    pub message: Vec<u8>,
    pub is_shuffled: bool,
    pub limits: ReplayLimits,
    /// Together they count all that a query and this reply would.
    pub counters: Vec<ReplayCounter>,
}

impl Router {
    /// Runs the driver and the writer as for a client, but counts, logs and sends nothing.
    pub fn record(&self, query: &Query<'_>, arrival: &Arrival) -> Result<Recording, NoReplay> {
        let lookup = Lookup::of(query);
        let route = self.routes.find(&lookup).ok_or(NoReplay::NotAnswered)?;
        let trace = RefCell::new(Trace { is_brief: true, ..Trace::default() });
        let driver = Driver::new(&self.routes, route, arrival).traced(&trace);
        let (step, captured) = Counter::capture(|| driver.next(&lookup));
        let limits = trace.into_inner().replay;
        limits.refusal.map_or(Ok(()), Err)?;
        let Step::Reply(reply) = step else { return Err(NoReplay::NotAnswered) };
        if !reply.rcode.is_conclusive() {
            return Err(NoReplay::NotAnswered);
        }

        let mut message = Vec::new();
        let written = self.sender.write(route, query, arrival, &reply, &mut message);
        if written.flags.has(Flags::TC) {
            return Err(NoReplay::TooLarge);
        }
        let exchange = Exchange { query, arrival, reply: &reply, written: &written };
        let mut counters: Vec<ReplayCounter> =
            vec![Box::new(move |times| captured.iter().for_each(|counter| counter.add(times)))];
        for observer in &route.chain.observers {
            counters.extend(observer.replay(route, &exchange)?);
        }
        Ok(Recording { message, is_shuffled: reply.is_shuffled, limits, counters })
    }
}
