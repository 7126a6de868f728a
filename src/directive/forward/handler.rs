//! What `forward` does with a lookup.

use std::sync::Arc;

use crate::chain::{Driver, Handler, Plugin, Reply, Resolution, Step, within};
use crate::upstream::{Resolved, Resolver, STALL, UpstreamRequest};
use crate::wire::{Lookup, Protocol, Question, Rcode, RecordType, Ttl};

pub(super) struct Forwarding(pub Arc<Resolver>);

impl Handler for Forwarding {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let Some(forwarder) = self.0.forwarders_for(lookup.name).next() else {
            return driver.next(lookup);
        };
        if driver.is_traced() {
            return self.describe(lookup, driver);
        }
        if self.0.forwarders.iter().any(|forwarder| forwarder.catch_probe(lookup)) {
            // A final answer, so that the servers in the loop do not try again.
            return driver.empty(Rcode::NXDOMAIN);
        }
        let Some(permit) = forwarder.admit() else { return driver.empty(Rcode::REFUSED) };
        let (resolver, plugin, client) = (self.0.clone(), driver.plugin, driver.arrival.protocol);
        let request = UpstreamRequest {
            question: Arc::new(Question::of(lookup)),
            client,
            cache: driver.cache.cloned(),
            since: driver.arrival.time,
            _permit: permit,
        };
        let reply =
            Box::pin(async move { reply_to(resolver.resolve(request).await, client, plugin) });
        // If CoreDNS's probe goes unanswered, it stops sending us our own names too.
        if lookup.record_type == RecordType::NS && lookup.name.is_root() && lookup.edns.is_none() {
            return Step::Wait(Box::pin(within(driver.arrival.time + STALL, reply, plugin)));
        }
        Step::Wait(reply)
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}

impl Forwarding {
    #[cold]
    fn describe(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        driver.explain(|trace| {
            if trace.conclusion.is_none() {
                let reason = "no source holds or owns the name, and it is not cached";
                trace.conclude(Resolution::Forwarded, reason);
            }
            trace.upstreams = self.0.statuses(Some(lookup.name));
        });
        Step::Wait(Box::pin(std::future::pending()))
    }
}

fn reply_to(resolved: Option<Resolved>, client: Protocol, plugin: Plugin) -> Reply {
    // A client on TCP has no other transport to try, and would take an empty reply for a denial.
    let is_usable = |it: &Resolved| client == Protocol::Udp || !it.response.answer.view().is_cut();
    let Some(Resolved { response, cached_for }) = resolved.filter(is_usable) else {
        return Reply::empty(Rcode::SERVFAIL, plugin);
    };
    let ttl = cached_for.map_or(Ttl::Keep, Ttl::Exactly);
    let mut reply = Reply::relayed(response.answer.view(), ttl, plugin);
    reply.upstream = response.from;
    reply
}
