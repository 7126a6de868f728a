//! A block's forwarders together: one query at a time for each question, whose answer goes in the cache.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::admission::Permit;
use super::flights::{FlightRole, Flights, Follower, Lead};
use super::policy::SLOW;
use super::{Condition, ForwardError, Forwarder, LastMinute, Response};
use crate::cache::Cache;
use crate::corefile::Located;
use crate::wire::{Form, NameRef, Protocol, Question};

/// A callback for each question that no upstream answered.
pub type FailureLog = Box<dyn Fn(&Question, &ForwardError) + Send + Sync>;

pub struct Resolver {
    pub forwarders: Vec<Located<Arc<Forwarder>>>,
    log_failure: FailureLog,
    /// Separate flights for UDP and TCP clients, since what fails for one protocol may work for the other.
    flights: [Arc<Flights<Shared>>; 2],
}

type Fetched = Result<Resolved, ForwardError>;

/// What a leader tells its followers.
#[derive(Clone)]
struct Shared {
    result: Fetched,
    form: Form,
}

/// A cache miss that is to be sent upstream.
#[derive(Clone)]
pub struct UpstreamRequest {
    pub question: Arc<Question>,
    pub client: IpAddr,
    pub protocol: Protocol,
    /// The EDNS size and AD flag that the client sent.
    pub form: Form,
    /// How many of the places under `max_concurrent` it takes.
    pub places: usize,
    pub cache: Option<Arc<Cache>>,
    /// When the cache was found to lack the answer.
    pub since: std::time::Instant,
}

/// An admitted request's role, as leader or follower, in the flight for its question.
pub struct Admitted {
    role: FlightRole<Shared>,
    permit: Permit,
}

#[derive(Clone)]
pub struct Resolved {
    pub response: Response,
    pub cached_for: Option<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub directive: String,
    pub address: String,
    #[serde(rename = "standing")]
    pub state: Condition,
    pub last_minute: LastMinute,
}

impl Resolver {
    pub fn new(forwarders: Vec<Located<Arc<Forwarder>>>, log_failure: FailureLog) -> Self {
        Self { forwarders, log_failure, flights: Default::default() }
    }

    /// The forwarders that handle `name`. The first is asked, and each later one only if `next` sends the query on.
    pub fn forwarders_for(
        &self,
        name: NameRef<'_>,
    ) -> impl Iterator<Item = &Located<Arc<Forwarder>>> {
        self.forwarders.iter().filter(move |forwarder| forwarder.plan.settings.handles(name))
    }

    /// The status of the upstreams that may be asked for `name`, or of all upstreams if there is no name.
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

    /// Returns `None` if the request is refused. Other requests may wait on the result, so resolve or drop it promptly.
    pub fn admit(&self, request: &UpstreamRequest) -> Option<Admitted> {
        let forwarder = self.forwarders_for(request.question.name.view()).next()?;
        let role = self.join(request);
        let permit = match role {
            FlightRole::Lead(_) => forwarder.admit(request),
            FlightRole::Follow(_) => forwarder.followers.admit(request.client, request.places),
        };
        Some(Admitted { role, permit: permit? })
    }

    fn join(&self, request: &UpstreamRequest) -> FlightRole<Shared> {
        self.flights[request.protocol as usize].join(&request.question)
    }

    /// Asks the upstreams, or waits for a request that is already asking the same question.
    pub async fn resolve(
        self: &Arc<Self>,
        request: &UpstreamRequest,
        admitted: Admitted,
    ) -> Result<Resolved, ForwardError> {
        let Admitted { role, permit } = admitted;
        // Boxed, or else each follower would be as large as a leader.
        let result = match role {
            FlightRole::Lead(lead) => Box::pin(self.lead(request, lead, permit)).await,
            FlightRole::Follow(follower) => {
                permit.run(pin!(self.follow(request, follower))).await.flatten()
            }
        };
        result.ok_or(ForwardError::Refused)?
    }

    /// `None` if another client's query displaces it.
    async fn lead(
        &self,
        request: &UpstreamRequest,
        lead: Lead<Shared>,
        permit: Permit,
    ) -> Option<Fetched> {
        let client_load = permit.others_held;
        let result = permit.run(pin!(self.fetch(request, client_load))).await?;
        let shared = Shared { result, form: request.form };
        lead.complete(&shared);
        Some(shared.result)
    }

    /// Waits for the leader's result. A failure is accepted only if its flight began after this client asked and used
    /// the same EDNS and AD settings, or if there is too little time left for another flight.
    async fn follow(
        self: &Arc<Self>,
        request: &UpstreamRequest,
        mut follower: Follower<Shared>,
    ) -> Option<Fetched> {
        let forwarder = self.forwarders_for(request.question.name.view()).next()?;
        let reachable = if forwarder.plan.settings.has_next() { usize::MAX } else { 1 };
        let time: Duration = self
            .forwarders_for(request.question.name.view())
            .take(reachable)
            .map(|it| it.plan.time_for_query())
            .sum();
        let (deadline, mut is_first) = (Instant::now() + time, true);
        let parts = |form: Form| (form.edns_size.is_some(), form.asks_ad);
        loop {
            let Ok(shared) = timeout_at(deadline, follower.result()).await else {
                return Some(Err(ForwardError::Late));
            };
            if let Some(Shared { result, form }) = shared
                && (result.as_ref().is_ok_and(|it| !it.response.answer.view().is_failure())
                    || !is_first && parts(form) == parts(request.form)
                    || deadline < Instant::now() + if result.is_ok() { time / 2 } else { SLOW })
            {
                return Some(result);
            }
            is_first = false;
            follower = match self.join(request) {
                FlightRole::Follow(follower) => follower,
                // The flight gets its own task, since later followers need it to outlast this client's deadline.
                FlightRole::Lead(lead) => {
                    let (permit, follower) = (forwarder.admit(request)?, lead.follow());
                    let (resolver, request) = (self.clone(), request.clone());
                    tokio::spawn(async move { resolver.lead(&request, lead, permit).await });
                    follower
                }
            };
        }
    }

    async fn fetch(&self, request: &UpstreamRequest, client_load: usize) -> Fetched {
        let UpstreamRequest { question, cache, since, .. } = request;
        // The flight that this one just missed may have filled the cache.
        if let Some(hit) = cache.as_ref().and_then(|cache| cache.lookup_question(question, *since))
            && hit.entry.stored >= *since
        {
            let response = Response { answer: hit.entry.answer.clone(), from: None };
            return Ok(Resolved { response, cached_for: Some(hit.remaining()) });
        }
        let result = self.ask(request, client_load).await;
        let cached_for = cache.as_ref().and_then(|cache| remember(cache, question, &result));
        let response = result.inspect_err(|failure| (self.log_failure)(question, failure))?;
        Ok(Resolved { response, cached_for })
    }

    async fn ask(
        &self,
        request: &UpstreamRequest,
        client_load: usize,
    ) -> Result<Response, ForwardError> {
        let mut result = Err(ForwardError::NoUpstream);
        for (index, forwarder) in self.forwarders_for(request.question.name.view()).enumerate() {
            let ask = pin!(forwarder.ask(request, client_load));
            result = match index {
                // The request already holds a permit for the first forwarder.
                0 => ask.await,
                _ => {
                    let permit = forwarder.admit(request).ok_or(ForwardError::Full)?;
                    permit.run(ask).await.ok_or(ForwardError::Full)?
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
fn remember(
    cache: &Cache,
    question: &Question,
    result: &Result<Response, ForwardError>,
) -> Option<u32> {
    let now = Instant::now().into_std();
    match result {
        Ok(Response { from: Some(upstream), .. }) if upstream.is_removed() => None,
        Ok(Response { answer, from }) => cache
            .insert(question, answer, from.as_ref().map(|it| it.address.socket), now)
            .or_else(|| {
                cache.note_refresh(question, Some(answer.view()), now);
                None
            }),
        Err(_) => {
            cache.note_refresh(question, None, now);
            None
        }
    }
}
