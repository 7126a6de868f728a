//! A block's cache and forwarders, and how a miss passes between them.

use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::error_log::ErrorLog;
use super::flights::{Flights, Role};
use crate::cache::Cache;
use crate::config::{self, Located, Problem};
use crate::forward::{Failure, Forwarder, Permit, Plan};
use crate::wire::{NameRef, Protocol, Question, StoredAnswer};

pub struct Resolver {
    pub cache: Option<Arc<Cache>>,
    pub forwarders: Vec<Arc<Forwarder>>,
    pub(super) errors: ErrorLog,
    flights: Flights<Resolved>,
    runtime: Handle,
}

/// One query's turn at the upstreams.
pub(super) struct Errand {
    pub question: Arc<Question>,
    pub client: Protocol,
    /// When the cache was found to lack the answer.
    pub since: Instant,
    pub _permit: Permit,
}

#[derive(Clone)]
pub(super) struct Resolved {
    pub answer: StoredAnswer,
    pub cached_for: Option<u32>,
}

impl Resolver {
    pub(super) fn start(
        block: &config::Block,
        previous: Option<&Self>,
        runtime: &Handle,
    ) -> Result<Self, Problem> {
        let old_forwarders = previous.map_or(&[][..], |previous| &previous.forwarders);
        let mut forwarders = Vec::new();
        for forward in &block.forwards {
            let plan = Plan::new(forward, block);
            forwarders.push(match old_forwarders.iter().find(|old| *old.plan == plan) {
                Some(old) => old.clone(),
                None => Arc::new(Forwarder::start(
                    Located { value: plan, at: forward.at.clone() },
                    runtime,
                )?),
            });
        }
        // What other upstreams said may not be what these would say.
        let asks_the_same = old_forwarders.len() == forwarders.len()
            && old_forwarders
                .iter()
                .zip(&forwarders)
                .all(|(old, new)| old.plan.settings.routes_like(&new.plan.settings));
        let cache = block.cache.as_ref().map(|settings| {
            let old = previous.and_then(|previous| previous.cache.clone());
            old.filter(|old| asks_the_same && old.settings == settings.value)
                .unwrap_or_else(|| Arc::new(Cache::new(settings.value.clone())))
        });
        let errors = ErrorLog::new(block.errors.as_ref(), runtime);
        Ok(Self {
            cache,
            forwarders,
            errors,
            flights: Flights::default(),
            runtime: runtime.clone(),
        })
    }

    #[inline]
    pub fn cache_for(&self, name: NameRef<'_>) -> Option<&Cache> {
        self.cache.as_deref().filter(|cache| cache.settings.zones.contains(name))
    }

    /// The first one is asked, and each later one only if `next` says so.
    pub fn forwarders_for(&self, name: NameRef<'_>) -> impl Iterator<Item = &Arc<Forwarder>> {
        self.forwarders.iter().filter(move |forwarder| forwarder.plan.settings.handles(name))
    }

    /// Fetches a cached answer again, with nobody waiting. Returns whether there was room for that.
    pub(super) fn refresh(self: &Arc<Self>, question: &Question, since: Instant) -> bool {
        let permit = self
            .forwarders_for(question.name.view())
            .next()
            .and_then(|forwarder| forwarder.admit());
        let Some(permit) = permit else { return false };
        let question = Arc::new(question.clone());
        self.resolve_apart(Errand { question, client: Protocol::Udp, since, _permit: permit });
        true
    }

    /// As [`Self::resolve`], in a task that goes on if the caller stops waiting.
    pub(super) fn resolve_apart(self: &Arc<Self>, errand: Errand) -> JoinHandle<Option<Resolved>> {
        let resolver = self.clone();
        self.runtime.spawn(async move { resolver.resolve(errand).await })
    }

    /// Asks the upstreams, unless someone else is asking the same. Others may come to depend on
    /// this future, so it must be run to its end.
    pub(super) async fn resolve(&self, errand: Errand) -> Option<Resolved> {
        match self.flights.board(&errand.question) {
            Role::Follow(landing) => landing.await.ok(),
            Role::Lead(lead) => self.fetch(&errand).await.inspect(|resolved| lead.land(resolved)),
        }
    }

    async fn fetch(&self, errand: &Errand) -> Option<Resolved> {
        let question = &errand.question;
        let cache = self.cache_for(question.name.view());
        // The flight that this one just missed may have filled the cache.
        if let Some(hit) = cache.and_then(|cache| cache.lookup_question(question, errand.since))
            && hit.entry.stored >= errand.since
        {
            return Some(Resolved {
                answer: hit.entry.answer.clone(),
                cached_for: Some(hit.remaining()),
            });
        }
        let result = self.ask(errand).await;
        let now = Instant::now();
        if !result.as_ref().is_ok_and(|answer| answer.view().rcode.is_conclusive())
            && let Some(hit) = cache.and_then(|cache| cache.lookup_question(question, now))
        {
            hit.entry.refresh_failed(hit.age);
        }
        let answer = result
            .inspect_err(|failure| {
                self.errors.report(question.name.view(), question.record_type, failure)
            })
            .ok()?;
        Some(Resolved {
            cached_for: cache.and_then(|cache| cache.insert(question, &answer, now)),
            answer,
        })
    }

    async fn ask(&self, errand: &Errand) -> Result<StoredAnswer, Failure> {
        let mut result = Err(Failure::NoUpstream);
        for (index, forwarder) in self.forwarders_for(errand.question.name.view()).enumerate() {
            // The errand came with the first one's permit.
            let _permit =
                (index > 0).then(|| forwarder.admit().ok_or(Failure::Full)).transpose()?;
            result = forwarder.ask(&errand.question, errand.client).await;
            if !result
                .as_ref()
                .is_ok_and(|answer| forwarder.plan.settings.next.contains(&answer.view().rcode))
            {
                break;
            }
        }
        result
    }
}
