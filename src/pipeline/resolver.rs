//! A block's cache and forwarders, and the upstream queries that are in flight between them.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::error_log::ErrorLog;
use crate::cache::Cache;
use crate::config::{self, Located, Problem};
use crate::forward::{Failure, Forwarder, Permit, Plan};
use crate::wire::{NameRef, Protocol, Question, StoredAnswer};

pub struct Resolver {
    pub cache: Option<Arc<Cache>>,
    pub forwarders: Vec<Arc<Forwarder>>,
    pub(super) errors: ErrorLog,
    flights: Mutex<HashMap<Arc<Question>, Vec<oneshot::Sender<Resolved>>>>,
    runtime: Handle,
}

/// One upstream query, which all who have the same question share.
#[derive(Clone)]
pub(super) struct Flight {
    pub question: Arc<Question>,
    pub client: Protocol,
    /// When the cache was found to lack the answer.
    pub since: Instant,
    /// Held by the client and the flight, since either may outlast the other.
    pub _permit: Arc<Permit>,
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
        Ok(Self { cache, forwarders, errors, flights: Mutex::default(), runtime: runtime.clone() })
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
        let Some(permit) = permit.map(Arc::new) else { return false };
        drop(self.join(&Flight {
            question: Arc::new(question.clone()),
            client: Protocol::Udp,
            since,
            _permit: permit,
        }));
        true
    }

    /// Starts the flight unless its like is under way. The channel closes if there is no answer.
    pub(super) fn join(self: &Arc<Self>, flight: &Flight) -> oneshot::Receiver<Resolved> {
        let (sender, receiver) = oneshot::channel();
        match self.flights.lock().entry(flight.question.clone()) {
            Entry::Occupied(mut waiters) => {
                waiters.get_mut().push(sender);
                return receiver;
            }
            Entry::Vacant(slot) => drop(slot.insert(vec![sender])),
        }
        let mut landing =
            Landing { resolver: self.clone(), flight: flight.clone(), resolved: None };
        self.runtime.spawn(async move {
            landing.resolved = landing.resolver.fetch(&landing.flight).await;
            drop(landing);
        });
        receiver
    }

    async fn fetch(&self, flight: &Flight) -> Option<Resolved> {
        let question = &flight.question;
        let cache = self.cache_for(question.name.view());
        // The flight that this one just missed may have filled the cache.
        if let Some(hit) = cache.and_then(|cache| cache.lookup_question(question, flight.since))
            && hit.entry.stored >= flight.since
        {
            return Some(Resolved {
                answer: hit.entry.answer.clone(),
                cached_for: Some(hit.remaining()),
            });
        }
        let result = self.ask(flight).await;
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

    async fn ask(&self, flight: &Flight) -> Result<StoredAnswer, Failure> {
        let mut result = Err(Failure::NoUpstream);
        for forwarder in self.forwarders_for(flight.question.name.view()) {
            result = forwarder.ask(&flight.question, flight.client).await;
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

/// Ends a flight when dropped, so that not even a panic leaves its waiters behind.
struct Landing {
    resolver: Arc<Resolver>,
    flight: Flight,
    resolved: Option<Resolved>,
}

impl Drop for Landing {
    fn drop(&mut self) {
        let waiters =
            self.resolver.flights.lock().remove(&self.flight.question).unwrap_or_default();
        if let Some(resolved) = &self.resolved {
            // A waiter may have run out of patience.
            waiters.into_iter().for_each(|waiter| drop(waiter.send(resolved.clone())));
        }
    }
}
