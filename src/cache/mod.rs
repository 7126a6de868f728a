//! Stored upstream answers: what may be kept, for how long, and when it is served.

mod entry;
mod freshness;
mod lookups;
mod settings;
mod store;

use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

pub use entry::Entry;
pub use freshness::{Changes, Freshness, Holder, Outdated, Subject, Subjects};
pub use lookups::{LookupCounts, Lookups};
use parking_lot::Mutex;
pub use settings::{CacheSettings, Prefetch, Refresh, ServeStale, StoreSettings};
pub use store::{Found, Store};

use crate::wire::{Answer, Flags, Lookup, NameRef, Question, Rcode, RecordType, StoredAnswer, Ttl};

/// How long after a failed refresh clients get the stale answer without waiting (RFC 8767 section 5).
const FAILURE_MEMORY: Duration = Duration::from_secs(30);
/// As in CoreDNS. Many servers answer AAAA with NODATA and no SOA, and nearly every name lookup asks for AAAA.
const TTL_WITHOUT_SOA: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Success,
    /// NXDOMAIN, NODATA and SERVFAIL. They have their own store, so they cannot evict positive answers.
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
    pub lookups: Lookups,
    /// Set by `service_watch`.
    pub freshness: OnceLock<Freshness>,
    /// For each kind, how much of this block's answers the transparent cache holds. Its hits count as this cache's.
    pub held_for_pods: Mutex<[Held; 2]>,
    stores: [Store; 2],
    /// Serializes writers, so that they see a question move from one store to the other in one step.
    writing: Mutex<()>,
}

#[derive(Default, Clone, Copy)]
pub struct Held {
    pub entries: usize,
    pub bytes: usize,
}

impl std::ops::Add for Held {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { entries: self.entries + other.entries, bytes: self.bytes + other.bytes }
    }
}

/// The store and TTL that an answer is cached with, and what invalidates it.
#[derive(Clone, Copy)]
pub struct Lifetime {
    pub kind: Kind,
    pub ttl: u32,
    pub subjects: Subjects,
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

    /// The remaining TTL, which is zero when the entry is stale.
    pub fn remaining(&self) -> u32 {
        u64::from(self.entry.ttl).saturating_sub(self.age.as_secs()) as u32
    }
}

impl Cache {
    pub fn new(settings: CacheSettings) -> Self {
        let stores = [&settings.success, &settings.denial].map(|store| Store::new(store.capacity));
        let (lookups, freshness, held_for_pods, writing) = Default::default();
        Self { settings, lookups, freshness, held_for_pods, stores, writing }
    }

    /// The entries and bytes of this kind, in the server and in the kernel together.
    pub fn held(&self, kind: Kind) -> Held {
        let own = self.store(kind).usage();
        Held { entries: own.entries, bytes: own.bytes } + self.held_for_pods.lock()[kind as usize]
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
    #[inline(always)]
    pub fn lookup(&self, lookup: &Lookup<'_>, now: Instant) -> Option<Hit> {
        self.find(Question::hash_of(lookup), |stored| stored.is_asked_by(lookup), now)
    }

    pub fn lookup_question(&self, question: &Question, now: Instant) -> Option<Hit> {
        self.find(question.hash_value(), |stored| stored == question, now)
    }

    #[inline(always)]
    fn find(&self, hash: u64, is_wanted: impl Fn(&Question) -> bool, now: Instant) -> Option<Hit> {
        for kind in Kind::ALL {
            let Some(entry) = self.store(kind).find(hash, &is_wanted) else { continue };
            let hit = Hit { age: now.saturating_duration_since(entry.stored), entry, kind };
            let is_servable_stale = |window: Duration| {
                hit.entry.answer.view().rcode.is_conclusive()
                    && hit.age < Duration::from_secs(hit.entry.ttl.into()) + window
            };
            if !hit.is_stale()
                || self.settings.serve_stale.is_some_and(|stale| is_servable_stale(stale.window))
            {
                return Some(hit);
            }
        }
        None
    }

    /// Whether the upstream must be asked before this hit may be served.
    pub fn must_verify(&self, hit: &Hit) -> bool {
        hit.is_stale()
            && self.settings.serve_stale.is_some_and(|stale| stale.refresh != Refresh::Immediate)
            && !hit.entry.is_failing(hit.age)
    }

    /// Counts a hit, and returns true to one caller a second if the entry is stale or due for a prefetch.
    pub fn claim_refresh(&self, hit: &Hit) -> bool {
        let Hit { entry, age, .. } = hit;
        let is_due = match self.settings.serve_stale {
            Some(stale) if hit.is_stale() => stale.recheck.is_none() || !entry.is_failing(*age),
            _ => self.settings.prefetch.is_some_and(|prefetch| entry.is_due(prefetch, *age)),
        };
        is_due && entry.claim_refresh(*age)
    }

    /// The TTL that a hit is served with.
    pub fn ttl(&self, hit: &Hit) -> Ttl {
        Ttl::Exactly(match self.settings.serve_stale {
            Some(stale) if hit.is_stale() => stale.ttl,
            _ if self.settings.keep_ttl => hit.entry.ttl,
            _ => hit.remaining(),
        })
    }

    /// Whether a stored answer is better than a new one. An error never displaces an answer that can
    /// still be served (RFC 8767 section 4).
    pub fn prefers(&self, stored: &Hit, new: Answer<'_>) -> bool {
        let is_positive =
            || new.rcode == Rcode::NOERROR && new.has_type(stored.entry.question.record_type);
        if self.settings.prefer_positive && stored.kind == Kind::Success && !is_positive() {
            return true;
        }
        new.is_failure() && stored.entry.answer.view().rcode.is_conclusive()
    }

    /// Records a failed refresh, if the upstreams gave no answer or a worse one than the stored answer.
    pub fn note_refresh(&self, question: &Question, new: Option<Answer<'_>>, now: Instant) {
        if let Some(stale) = self.settings.serve_stale
            && let Some(hit) = self.lookup_question(question, now)
            && new.is_none_or(|new| self.prefers(&hit, new))
        {
            hit.entry.refresh_failed(hit.age, stale.recheck.unwrap_or(FAILURE_MEMORY));
        }
    }

    /// Stores the answer if it is cacheable, and returns the TTL that it is stored with.
    pub fn insert(
        &self,
        question: &Question,
        answer: &StoredAnswer,
        from: Option<SocketAddr>,
        now: Instant,
    ) -> Option<u32> {
        let view = answer.view();
        if view.flags.has(Flags::TC) {
            return None;
        }
        let _writing = self.writing.lock();
        if self.lookup_question(question, now).is_some_and(|hit| self.prefers(&hit, view)) {
            return None;
        }
        let lifetime = self.lifetime(question, view, Kind::Denial, now);
        if let Some(Lifetime { kind, ttl, subjects }) = lifetime {
            let mut entry = Entry::new(question.clone(), answer.clone(), ttl, now);
            (entry.subjects, entry.from) = (subjects, from);
            self.store(kind).insert(entry);
        }
        // Even an answer that cannot be kept outdates the one before it.
        for other in
            Kind::ALL.into_iter().filter(|other| lifetime.is_none_or(|it| it.kind != *other))
        {
            self.store(other).remove(question);
        }
        lifetime.map(|it| it.ttl)
    }

    /// `denial_limit` is the kind whose `max_ttl` caps a negative answer.
    fn lifetime(
        &self,
        question: &Question,
        answer: Answer<'_>,
        denial_limit: Kind,
        now: Instant,
    ) -> Option<Lifetime> {
        let freshness = self.freshness.get();
        let watched_denial = freshness.and_then(|it| it.watched_denial(question, answer));
        let bounded = |kind, ttl: u32| {
            // Negative TTLs are capped so that new names appear soon. With a watch, that cap is not needed.
            let ceiling = if watched_denial.is_some() || kind == Kind::Success {
                Kind::Success
            } else {
                denial_limit
            };
            (kind, ttl.max(self.limits(kind).min_ttl).min(self.limits(ceiling).max_ttl))
        };
        let (kind, ttl) = match answer.rcode {
            Rcode::SERVFAIL => (Kind::Denial, self.settings.servfail.as_secs_f64().ceil() as u32),
            Rcode::NOERROR if answer.has_type(question.record_type) => {
                bounded(Kind::Success, answer.least_ttl()?)
            }
            Rcode::NOERROR | Rcode::NXDOMAIN => bounded(Kind::Denial, denial_ttl(answer)?),
            _ => return None,
        };
        let (name, mut lifetime) =
            (question.name.view(), Lifetime { kind, ttl, subjects: Subjects::None });
        if let Some(freshness) = freshness {
            lifetime.subjects =
                watched_denial.into_iter().fold(freshness.subjects(name, answer), Subjects::with);
            lifetime.ttl = ttl.min(freshness.limit(name, answer, lifetime.subjects, now));
        }
        (lifetime.ttl > 0 && !self.limits(kind).disabled.contains(name)).then_some(lifetime)
    }

    /// How long the transparent cache may keep this answer for a pod. Unlike in the server's cache, `min_ttl` never
    /// extends that beyond the answer's own TTL.
    pub fn lifetime_of_copy(&self, question: &Question, answer: Answer<'_>) -> Option<Lifetime> {
        // Every lookup of an IPv4-only name gets NODATA for AAAA. That hides no new name, so it has the same cap as a
        // positive answer.
        let lacks_ipv6 = answer.rcode == Rcode::NOERROR && question.record_type == RecordType::AAAA;
        let denial_limit = if lacks_ipv6 { Kind::Success } else { Kind::Denial };
        let own = self.lifetime(question, answer, denial_limit, Instant::now())?;
        let ttl = if own.kind == Kind::Denial { denial_ttl(answer) } else { answer.least_ttl() }?;
        self.settings
            .zones
            .contains(question.name.view())
            .then_some(Lifetime { ttl: ttl.min(own.ttl), ..own })
    }

    pub fn prefetch_age(&self, ttl: u32) -> u32 {
        self.settings.prefetch.map_or(ttl, |prefetch| prefetch.age(ttl))
    }

    /// Removes the entries of `zone` and all below it, and gives their number.
    pub fn flush(&self, zone: NameRef<'_>) -> usize {
        let is_within = |entry: &Entry| entry.question.name.view().is_within(zone);
        let flushed = self.stores.iter().map(|store| store.remove_where(is_within)).sum();
        crate::changes::announce();
        flushed
    }
}

impl Holder for Cache {
    fn forget(&self, outdated: &Outdated) {
        // Taking the lock waits out any insert that computed its TTL before the change, so the sweep sees that entry.
        drop(self.writing.lock());
        for store in &self.stores {
            match outdated {
                Outdated::These(changed) => {
                    _ = store.remove_where(|entry| entry.subjects.meet(changed))
                }
                Outdated::All => store.expire_where(|entry| entry.subjects != Subjects::None),
            }
        }
    }
}

/// The TTL of a negative answer, or `None` for an error or a referral.
fn denial_ttl(answer: Answer<'_>) -> Option<u32> {
    let is_denial = answer.rcode == Rcode::NXDOMAIN
        || answer.rcode == Rcode::NOERROR && answer.counts.authority == 0;
    let brief = || answer.least_ttl().map_or(TTL_WITHOUT_SOA, |ttl| ttl.min(TTL_WITHOUT_SOA));
    answer.negative_ttl().or_else(|| is_denial.then(brief))
}

#[cfg(test)]
mod tests;
