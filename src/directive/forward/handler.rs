//! What `forward` does with a lookup.

use std::sync::Arc;
use std::time::Duration;

use crate::chain::{Driver, Handler, Plugin, Reply, Resolution, Step, within};
use crate::metrics::FLOODS;
use crate::upstream::{ForwardError, Resolved, Resolver, UpstreamRequest};
use crate::wire::{Flags, Form, Lookup, MAX_DATAGRAM, Protocol, Question, Rcode, RecordType, Ttl};

/// CoreDNS waits a second for the reply to its health check.
const PROBE_DEADLINE: Duration = Duration::from_millis(700);
/// A waiting query keeps copies of its EDNS options, so large ones take more places under `max_concurrent`.
const OPTION_BYTES_PER_PLACE: usize = 256;

pub(super) struct Forwarding(pub Arc<Resolver>);

impl Handler for Forwarding {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        if self.0.forwarders_for(lookup.name).next().is_none() {
            return driver.next(lookup);
        }
        if driver.is_dry() {
            self.describe(lookup, driver);
            return driver.withhold();
        }
        if self.0.forwarders.iter().any(|forwarder| forwarder.catch_probe(lookup)) {
            // A final answer, so that the servers in the loop do not try again.
            return driver.empty(Rcode::NXDOMAIN);
        }
        let request = request_for(lookup, driver);
        FLOODS.note(request.client, request.since);
        let Some(admitted) = self.0.admit(&request) else { return driver.empty(Rcode::REFUSED) };
        let (resolver, plugin) = (self.0.clone(), driver.plugin);
        let reply = Box::pin(async move {
            reply_to(resolver.resolve(&request, admitted).await, request.protocol, plugin)
        });
        // This is CoreDNS's health check. If it times out, CoreDNS stops sending queries here, even for local names.
        if lookup.record_type == RecordType::NS && lookup.name.is_root() && lookup.edns.is_none() {
            return Step::Wait(Box::pin(within(
                driver.arrival.time + PROBE_DEADLINE,
                reply,
                plugin,
            )));
        }
        Step::Wait(reply)
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}

impl Forwarding {
    #[cold]
    fn describe(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) {
        driver.explain(|trace| {
            if trace.conclusion.is_none() {
                let reason = "no source holds or owns the name, and the server's cache lacks it";
                trace.conclude(Resolution::Forwarded, reason);
            }
            trace.upstreams = self.0.statuses(Some(lookup.name));
        });
    }
}

fn request_for(lookup: &Lookup<'_>, driver: &Driver<'_>) -> UpstreamRequest {
    let largest = driver.route.chain.bufsize.unwrap_or(MAX_DATAGRAM as u16);
    UpstreamRequest {
        question: Arc::new(Question::of(lookup)),
        client: driver.arrival.client_ip(),
        protocol: driver.arrival.protocol,
        form: Form {
            edns_size: lookup.edns.map(|edns| edns.udp_size.min(largest)),
            asks_ad: lookup.flags.has(Flags::AD),
        },
        places: 1 + lookup.edns.map_or(0, |edns| edns.options.len() / OPTION_BYTES_PER_PLACE),
        cache: driver.cache.cloned(),
        since: driver.arrival.time,
    }
}

fn reply_to(result: Result<Resolved, ForwardError>, client: Protocol, plugin: Plugin) -> Reply {
    let failed = || Reply::empty(Rcode::SERVFAIL, plugin);
    let (mut reply, upstream) = match result {
        // A TCP client has no other transport to try, and would read an empty truncated reply as NODATA.
        Ok(it) if client == Protocol::Tcp && it.response.answer.view().is_cut() => {
            (failed(), it.response.from)
        }
        Ok(Resolved { response, cached_for }) => {
            let ttl = cached_for.map_or(Ttl::Keep, Ttl::Exactly);
            (Reply::relayed(response.answer.view(), ttl, plugin), response.from)
        }
        Err(ForwardError::Refused) => (Reply::empty(Rcode::REFUSED, plugin), None),
        Err(error) => (failed(), error.upstream()),
    };
    reply.upstream = upstream;
    reply
}
