//! One stored answer, and what is known of its use.
//!
//! Workers share entries, so to limit contention a hit writes to its entry only about once a second.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use super::{Prefetch, Subjects};
use crate::wire::{Question, StoredAnswer};

/// The bytes that the allocator and the `Arc`'s reference counts add to an entry.
const OVERHEAD: usize = 64;

/// A cached answer. The times in its atomic fields are in seconds since `stored`.
pub struct Entry {
    pub question: Question,
    pub answer: StoredAnswer,
    pub stored: Instant,
    pub ttl: u32,
    pub subjects: Subjects,
    /// The upstream that gave it.
    pub from: Option<SocketAddr>,
    used: AtomicBool,
    hits: AtomicU32,
    last_hit: AtomicU32,
    next_refresh: AtomicU32,
    failing_until: AtomicU32,
}

impl Entry {
    pub(super) fn new(question: Question, answer: StoredAnswer, ttl: u32, stored: Instant) -> Self {
        Self {
            question,
            answer,
            stored,
            ttl,
            subjects: Subjects::None,
            from: None,
            used: AtomicBool::new(false),
            hits: AtomicU32::new(1),
            last_hit: AtomicU32::new(0),
            next_refresh: AtomicU32::new(0),
            failing_until: AtomicU32::new(0),
        }
    }

    pub(super) fn expired(&self) -> Self {
        let ttl = self.ttl.min(self.stored.elapsed().as_secs() as u32);
        Self {
            subjects: self.subjects,
            from: self.from,
            ..Self::new(self.question.clone(), self.answer.clone(), ttl, self.stored)
        }
    }

    pub(super) fn size(&self) -> usize {
        size_of::<Self>() + OVERHEAD + self.question.heap_size() + self.answer.heap_size()
    }

    pub fn mark_used(&self) {
        if !self.used.load(Relaxed) {
            self.used.store(true, Relaxed);
        }
    }

    pub(super) fn take_used(&self) -> bool {
        self.used.swap(false, Relaxed)
    }

    /// Counts a hit, and returns whether the entry is popular and close enough to expiry to prefetch.
    pub fn is_due(&self, prefetch: Prefetch, age: Duration) -> bool {
        let now = age.as_secs() as u32;
        let last = self.last_hit.load(Relaxed);
        if now > last {
            self.last_hit.store(now, Relaxed);
            if u64::from(now - last) > prefetch.gap.as_secs() {
                self.hits.store(0, Relaxed);
            }
        }
        let is_popular = self.hits.load(Relaxed) >= prefetch.amount
            || self.hits.fetch_add(1, Relaxed) + 1 >= prefetch.amount;
        is_popular && now >= prefetch.age(self.ttl)
    }

    /// True for one caller a second, and never in the entry's first second.
    pub fn claim_refresh(&self, age: Duration) -> bool {
        let now = age.as_secs() as u32;
        self.next_refresh.load(Relaxed) < now && self.next_refresh.fetch_max(now, Relaxed) < now
    }

    /// `pause` is how long the entry then counts as failing (RFC 8767 section 5).
    pub(super) fn refresh_failed(&self, age: Duration, pause: Duration) {
        let until = age.as_secs() as u32 + pause.as_secs_f64().ceil() as u32;
        self.failing_until.store(until, Relaxed);
    }

    pub fn is_failing(&self, age: Duration) -> bool {
        age.as_secs() < self.failing_until.load(Relaxed).into()
    }
}
