//! Encoded answers that never expire, for a source that would otherwise make them anew for each query.

use std::time::Instant;

use super::{Entry, Found, Store};
use crate::wire::{Answer, Flags, Lookup, Question, StoredAnswer};

/// Bounded like a cache, and keyed by name and type alone. It must be dropped when its source changes.
pub struct Memo(Store);

fn key<'a>(lookup: &Lookup<'a>) -> Lookup<'a> {
    Lookup { flags: Flags::NONE, edns: None, ..*lookup }
}

impl Memo {
    pub fn new(capacity: usize) -> Self {
        Self(Store::new(capacity))
    }

    /// Takes no lock and allocates nothing.
    #[inline]
    pub fn get(&self, lookup: &Lookup<'_>) -> Option<Found> {
        let key = key(lookup);
        let entry = self.0.find(Question::hash_of(&key), |stored| stored.is_asked_by(&key))?;
        entry.mark_used();
        Some(entry)
    }

    pub fn insert(&self, lookup: &Lookup<'_>, answer: Answer<'_>) {
        let (question, answer) = (Question::of(&key(lookup)), StoredAnswer::new(answer));
        self.0.insert(Entry::new(question, answer, u32::MAX, Instant::now()));
    }
}
