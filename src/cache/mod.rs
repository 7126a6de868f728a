//! Stored upstream answers: what may be kept, for how long, and when it is served.

mod entry;
mod store;

use std::time::{Duration, Instant};

pub use entry::Entry;
use parking_lot::Mutex;
pub use store::{Found, Store};

use crate::config::{CacheSettings, StoreSettings};
use crate::wire::{Answer, Flags, NameRef, Query, Question, Rcode, StoredAnswer, Ttl};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Success,
    /// NXDOMAIN, no data, and SERVFAIL. They have room of their own, so they cannot displace good answers.
    Denial,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Success, Self::Denial];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Denial => "denial",
        }
    }
}

pub struct Cache {
    pub settings: CacheSettings,
    stores: [Store; 2],
    /// Makes the move of a question from one store to the other a single step among writers.
    writing: Mutex<()>,
}

pub struct Hit {
    pub entry: Found,
    pub kind: Kind,
    pub age: Duration,
}

impl Hit {
    pub fn is_stale(&self) -> bool {
        self.age.as_secs() >= self.entry.ttl.into()
    }

    /// Zero when stale.
    pub fn remaining(&self) -> u32 {
        u64::from(self.entry.ttl).saturating_sub(self.age.as_secs()) as u32
    }
}

impl Cache {
    pub fn new(settings: CacheSettings) -> Self {
        let stores = [&settings.success, &settings.denial].map(|store| Store::new(store.capacity));
        Self { settings, stores, writing: Mutex::default() }
    }

    pub fn store(&self, kind: Kind) -> &Store {
        &self.stores[kind as usize]
    }

    fn limits(&self, kind: Kind) -> &StoreSettings {
        match kind {
            Kind::Success => &self.settings.success,
            Kind::Denial => &self.settings.denial,
        }
    }

    /// An entry that is fresh, or that `serve_stale` still allows. Takes no lock and allocates nothing.
    #[inline]
    pub fn lookup(&self, query: &Query<'_>, now: Instant) -> Option<Hit> {
        self.find(Question::hash_of(query), |stored| stored.is_asked_by(query), now)
    }

    pub fn lookup_question(&self, question: &Question, now: Instant) -> Option<Hit> {
        self.find(question.hash_value(), |stored| stored == question, now)
    }

    #[inline]
    fn find(&self, hash: u64, is_wanted: impl Fn(&Question) -> bool, now: Instant) -> Option<Hit> {
        Kind::ALL.into_iter().find_map(|kind| {
            let entry = self.store(kind).find(hash, &is_wanted)?;
            let hit = Hit { age: now.saturating_duration_since(entry.stored), entry, kind };
            let is_servable_stale = |window: Duration| {
                hit.entry.answer.view().rcode.is_conclusive()
                    && hit.age < Duration::from_secs(hit.entry.ttl.into()) + window
            };
            (!hit.is_stale()
                || self.settings.serve_stale.is_some_and(|stale| is_servable_stale(stale.window)))
            .then_some(hit)
        })
    }

    /// Whether the upstream must be asked before this hit may be served.
    pub fn must_verify(&self, hit: &Hit) -> bool {
        hit.is_stale()
            && self.settings.serve_stale.is_some_and(|stale| stale.verify)
            && !hit.entry.is_failing(hit.age)
    }

    /// The TTL that a hit is served with.
    pub fn ttl(&self, hit: &Hit) -> Ttl {
        Ttl::Exactly(if self.settings.keep_ttl && !hit.is_stale() {
            hit.entry.ttl
        } else {
            hit.remaining()
        })
    }

    /// The cap on the TTL of a local answer, which is never stored.
    pub fn cap(&self, answer: Answer<'_>) -> Ttl {
        Ttl::AtMost(
            self.limits(if answer.counts.answer > 0 { Kind::Success } else { Kind::Denial })
                .max_ttl,
        )
    }

    /// Stores the answer if it may be, and gives the TTL that it then has.
    pub fn insert(&self, question: &Question, answer: &StoredAnswer, now: Instant) -> Option<u32> {
        let view = answer.view();
        if view.flags.has(Flags::TC) {
            return None;
        }
        let _writing = self.writing.lock();
        // An error never displaces an answer that can still be served (RFC 8767 section 4).
        let has_answer = || {
            self.lookup_question(question, now)
                .is_some_and(|hit| hit.entry.answer.view().rcode.is_conclusive())
        };
        if !view.rcode.is_conclusive() && has_answer() {
            return None;
        }
        let lifetime = self.lifetime(question, view);
        if let Some((kind, ttl)) = lifetime {
            self.store(kind).insert(Entry::new(question.clone(), answer.clone(), ttl, now));
        }
        // Even an answer that cannot be kept outdates the one before it.
        for other in
            Kind::ALL.into_iter().filter(|other| lifetime.is_none_or(|(kind, _)| kind != *other))
        {
            self.store(other).remove(question);
        }
        lifetime.map(|(_, ttl)| ttl)
    }

    fn lifetime(&self, question: &Question, answer: Answer<'_>) -> Option<(Kind, u32)> {
        let bounded = |kind, ttl: u32| {
            (kind, ttl.max(self.limits(kind).min_ttl).min(self.limits(kind).max_ttl))
        };
        let (kind, ttl) = match answer.rcode {
            Rcode::SERVFAIL => (Kind::Denial, self.settings.servfail.as_secs_f64().ceil() as u32),
            Rcode::NOERROR if answer.has_type(question.record_type) => {
                bounded(Kind::Success, answer.least_ttl()?)
            }
            // Without an SOA it is a referral or says nothing of how long (RFC 2308 section 5).
            Rcode::NOERROR | Rcode::NXDOMAIN => bounded(Kind::Denial, answer.negative_ttl()?),
            _ => return None,
        };
        (ttl > 0 && !self.limits(kind).disabled.contains(question.name.view()))
            .then_some((kind, ttl))
    }

    /// Removes the entries of `zone` and all below it, and gives their number.
    pub fn flush(&self, zone: NameRef<'_>) -> usize {
        self.stores
            .iter()
            .map(|store| store.remove_where(|entry| entry.question.name.view().is_within(zone)))
            .sum()
    }
}

#[cfg(test)]
mod tests;
