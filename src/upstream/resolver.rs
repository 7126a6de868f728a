//! A block's forwarders together: one query at a time for each question, whose answer goes in the cache.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::admission::Permit;
use super::flights::{Flights, Role};
use super::{
    Condition, Delivery, Failure, Forwarder, HEDGE_AFTER, LastMinute, Response, Transport,
};
use crate::cache::Cache;
use crate::corefile::Located;
use crate::wire::{Form, NameRef, Protocol, Question};

/// Is told of each question that no upstream answered.
pub type FailureLog = Box<dyn Fn(&Question, &Failure) + Send + Sync>;

pub struct Resolver {
    pub forwarders: Vec<Located<Arc<Forwarder>>>,
    log_failure: FailureLog,
    flights: Arc<Flights<Fetched>>,
    /// Of queries that go by TCP only because their clients did. What is lost over UDP must not fail them.
    tcp_flights: Arc<Flights<Fetched>>,
}

type Fetched = Result<Resolved, Failure>;

/// One query's turn at the upstreams.
pub struct UpstreamRequest {
    pub question: Arc<Question>,
    pub client: IpAddr,
    pub protocol: Protocol,
    /// As the client sent it.
    pub form: Form,
    /// How many of the places under `max_concurrent` it takes.
    pub places: usize,
    pub cache: Option<Arc<Cache>>,
    /// When the cache was found to lack the answer.
    pub since: Instant,
}

/// A request's part in the flight for its question.
pub struct Admitted {
    role: Role<Fetched>,
    permit: Permit,
}

#[derive(Clone)]
pub struct Resolved {
    pub response: Response,
    pub cached_for: Option<u32>,
}

#[derive(Debug)]
pub enum Unresolved {
    Failed(Failure),
    /// Its client has too many queries waiting.
    Refused,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub directive: String,
    pub address: String,
    #[serde(rename = "standing")]
    pub state: Condition,
    #[serde(default)]
    pub last_minute: LastMinute,
}

impl Resolver {
    pub fn new(forwarders: Vec<Located<Arc<Forwarder>>>, log_failure: FailureLog) -> Self {
        Self { forwarders, log_failure, flights: Arc::default(), tcp_flights: Arc::default() }
    }

    /// The first one is asked, and each later one only if the one before says so.
    pub fn forwarders_for(
        &self,
        name: NameRef<'_>,
    ) -> impl Iterator<Item = &Located<Arc<Forwarder>>> {
        self.forwarders.iter().filter(move |forwarder| forwarder.plan.settings.handles(name))
    }

    /// The upstreams that may be asked for `name`, or all.
    pub fn statuses(&self, name: Option<NameRef<'_>>) -> Vec<UpstreamStatus> {
        let mut list = Vec::new();
        for forwarder in &self.forwarders {
            if name.is_none_or(|name| forwarder.plan.settings.handles(name)) {
                list.extend(forwarder.upstreams().iter().map(|upstream| UpstreamStatus {
                    directive: forwarder.at.to_string(),
                    address: upstream.address.to_string(),
                    state: upstream.condition(),
                    last_minute: upstream.last_minute(),
                }));
            }
        }
        list
    }

    /// `None` if the request is refused. Others may wait for what this gives, so resolve it or drop it.
    pub fn admit(&self, request: &UpstreamRequest) -> Option<Admitted> {
        let forwarder = self.forwarders_for(request.question.name.view()).next()?;
        let follows_tcp = request.protocol == Protocol::Tcp
            && forwarder.plan.settings.transport == Transport::Follow;
        let flights = if follows_tcp { &self.tcp_flights } else { &self.flights };
        let role = flights.join(&request.question);
        let permit = match role {
            Role::Lead(_) => forwarder.admit(request),
            Role::Follow(_) => forwarder.followers.admit(request.client, request.places),
        };
        Some(Admitted { role, permit: permit? })
    }

    /// Asks the upstreams, unless someone else is asking the same.
    pub async fn resolve(
        &self,
        request: &UpstreamRequest,
        mut admitted: Admitted,
    ) -> Result<Resolved, Unresolved> {
        let arrived = tokio::time::Instant::now();
        let mut waited = Duration::ZERO;
        loop {
            let Admitted { role, permit } = admitted;
            match role {
                Role::Lead(lead) => {
                    // Boxed, or else each follower would be as large as a leader.
                    let fetch = Box::pin(self.fetch(request, permit.others_held, waited));
                    let result = permit.run(fetch).await.ok_or(Unresolved::Refused)?;
                    // A follower may yet get the answer.
                    if result.as_ref().is_err_and(Failure::is_timeout)
                        && let Some(cache) = &request.cache
                        && !lead.has_followers()
                    {
                        cache.hold_timeout(&request.question, Instant::now());
                    }
                    lead.complete(&result);
                    return result.map_err(Unresolved::Failed);
                }
                Role::Follow(follower) => {
                    let result = permit.run(pin!(follower.result())).await;
                    waited = arrived.elapsed();
                    match result.ok_or(Unresolved::Refused)? {
                        Some(Ok(resolved)) => return Ok(resolved),
                        // The leader's time ran out, which says little of a follower's.
                        Some(Err(it)) if it.is_timeout() && self.has_time_left(request, waited) => {
                        }
                        Some(Err(failure)) => return Err(Unresolved::Failed(failure)),
                        // The leader was refused, which is no reason to refuse this client.
                        None => waited = Duration::ZERO,
                    }
                }
            }
            admitted = self.admit(request).ok_or(Unresolved::Refused)?;
        }
    }

    fn has_time_left(&self, request: &UpstreamRequest, waited: Duration) -> bool {
        let first = self.forwarders_for(request.question.name.view()).next();
        first.is_some_and(|it| waited + HEDGE_AFTER <= it.time_for_query())
    }

    async fn fetch(
        &self,
        request: &UpstreamRequest,
        client_load: usize,
        waited: Duration,
    ) -> Fetched {
        let UpstreamRequest { question, cache, since, .. } = request;
        // The flight that this one just missed may have filled the cache.
        if let Some(hit) = cache.as_ref().and_then(|cache| cache.lookup_question(question, *since))
            && hit.entry.stored >= *since
        {
            let response = Response { answer: hit.entry.answer.clone(), from: None };
            return Ok(Resolved { response, cached_for: Some(hit.remaining()) });
        }
        let result = self.ask(request, client_load, waited).await;
        let cached_for = cache.as_ref().and_then(|cache| remember(cache, question, &result));
        let response = result.inspect_err(|failure| (self.log_failure)(question, failure))?;
        Ok(Resolved { response, cached_for })
    }

    async fn ask(
        &self,
        request: &UpstreamRequest,
        client_load: usize,
        waited: Duration,
    ) -> Result<Response, Failure> {
        let UpstreamRequest { protocol, form, .. } = *request;
        let delivery = Delivery { protocol, form, client_load, is_retry: false };
        let mut result = Err(Failure::NoUpstream);
        for (index, forwarder) in self.forwarders_for(request.question.name.view()).enumerate() {
            let ask = pin!(forwarder.ask(&request.question, delivery, waited));
            result = match index {
                // The request came with the first one's permit.
                0 => ask.await,
                _ => {
                    let permit = forwarder.admit(request).ok_or(Failure::Full)?;
                    permit.run(ask).await.ok_or(Failure::Full)?
                }
            };
            let goes_on = |it: &Response| forwarder.plan.settings.goes_to_next(it.answer.view());
            if !result.as_ref().is_ok_and(goes_on) {
                break;
            }
        }
        result
    }
}

/// Tells the cache what came of a question, and gives the answer's TTL if it was stored.
fn remember(cache: &Cache, question: &Question, result: &Result<Response, Failure>) -> Option<u32> {
    let now = Instant::now();
    match result {
        Ok(Response { from: Some(upstream), .. }) if upstream.is_removed() => None,
        Ok(Response { answer, .. }) => cache.insert(question, answer, now).or_else(|| {
            cache.note_refresh(question, Some(answer.view()), now);
            None
        }),
        Err(_) => {
            cache.note_refresh(question, None, now);
            None
        }
    }
}
