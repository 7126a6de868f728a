//! A block's forwarders together: one query at a time for each question, whose answer goes in the cache.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::flights::{Flights, Role};
use super::{Failure, Forwarder, HealthState, Permit, Response};
use crate::cache::Cache;
use crate::corefile::Located;
use crate::wire::{NameRef, Protocol, Question};

/// Is told of each question that no upstream answered.
pub type FailureLog = Box<dyn Fn(&Question, &Failure) + Send + Sync>;

pub struct Resolver {
    pub forwarders: Vec<Located<Arc<Forwarder>>>,
    log_failure: FailureLog,
    flights: Flights<Resolved>,
}

/// One query's turn at the upstreams.
pub struct UpstreamRequest {
    pub question: Arc<Question>,
    pub client: Protocol,
    pub cache: Option<Arc<Cache>>,
    /// When the cache was found to lack the answer.
    pub since: Instant,
    pub _permit: Permit,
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
    pub state: HealthState,
}

impl Resolver {
    pub fn new(forwarders: Vec<Located<Arc<Forwarder>>>, log_failure: FailureLog) -> Self {
        Self { forwarders, log_failure, flights: Flights::default() }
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
                    state: upstream.state(),
                }));
            }
        }
        list
    }

    /// Asks the upstreams, unless someone else is asking the same. Others may come to depend on
    /// this future, so it must be run to its end.
    pub async fn resolve(&self, request: UpstreamRequest) -> Option<Resolved> {
        match self.flights.join(&request.question) {
            Role::Follow(result) => result.await.ok(),
            Role::Lead(lead) => self.fetch(&request).await.inspect(|it| lead.complete(it)),
        }
    }

    async fn fetch(&self, request: &UpstreamRequest) -> Option<Resolved> {
        let UpstreamRequest { question, cache, since, .. } = request;
        // The flight that this one just missed may have filled the cache.
        if let Some(hit) = cache.as_ref().and_then(|cache| cache.lookup_question(question, *since))
            && hit.entry.stored >= *since
        {
            let response = Response { answer: hit.entry.answer.clone(), from: None };
            return Some(Resolved { response, cached_for: Some(hit.remaining()) });
        }
        let response = self.ask(request).await.inspect_err(|it| (self.log_failure)(question, it));
        let (response, now) = (response.ok(), Instant::now());
        let cached_for = cache.as_ref().and_then(|cache| {
            let cached_for =
                response.as_ref().and_then(|it| cache.insert(question, &it.answer, now));
            if cached_for.is_none() {
                cache.note_refresh(question, response.as_ref().map(|it| it.answer.view()), now);
            }
            cached_for
        });
        Some(Resolved { response: response?, cached_for })
    }

    async fn ask(&self, request: &UpstreamRequest) -> Result<Response, Failure> {
        let mut result = Err(Failure::NoUpstream);
        for (index, forwarder) in self.forwarders_for(request.question.name.view()).enumerate() {
            // The request came with the first one's permit.
            let _permit =
                (index > 0).then(|| forwarder.admit().ok_or(Failure::Full)).transpose()?;
            result = forwarder.ask(&request.question, request.client).await;
            let goes_on = |it: &Response| forwarder.plan.settings.goes_to_next(it.answer.view());
            if !result.as_ref().is_ok_and(goes_on) {
                break;
            }
        }
        result
    }
}
