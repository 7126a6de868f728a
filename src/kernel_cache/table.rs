//! The entries that are in the kernel, and the counting of their hits.

use std::collections::HashMap;
use std::time::Instant;

use tracing::debug;
use zerocopy::transmute;

use super::hits::Hits;
use super::program::{self, Entries, Entry, Key, MAX_ENTRIES};
use crate::chain::ReplayCounter;
use crate::wire::Query;

pub struct Table {
    entries: Entries,
    replays: HashMap<Key, Replay>,
    last_serial: u64,
    /// The hits that have been counted.
    pub replies: u64,
    pub hits: Hits,
}

/// Our side of an entry.
struct Replay {
    serial: u64,
    generation: u64,
    ends: Instant,
    counters: Vec<ReplayCounter>,
    counted: u64,
}

impl Replay {
    fn is_live(&self, generation: u64, now: Instant) -> bool {
        self.generation == generation && now < self.ends
    }

    /// Gives the number of hits since the last call.
    fn count_hits(&mut self, key: Key, entries: &Entries) -> u64 {
        let Ok(bytes) = entries.get(&transmute!(key), 0) else { return 0 };
        let entry: Entry = transmute!(bytes);
        let new = entry.hits.saturating_sub(self.counted);
        self.counted += new;
        self.counters.iter().for_each(|counter| counter(new));
        new
    }
}

impl Table {
    pub fn new(entries: Entries, hits: Hits) -> Self {
        Self { entries, replays: HashMap::new(), last_serial: 0, replies: 0, hits }
    }

    pub fn is_empty(&self) -> bool {
        self.replays.is_empty()
    }

    pub fn live_entries(&self, generation: u64) -> impl Iterator<Item = &Key> {
        let now = Instant::now();
        self.replays.iter().filter(move |(_, it)| it.is_live(generation, now)).map(|(key, _)| key)
    }

    /// Whether the question of `query` has a live entry, in any form.
    pub fn holds(&self, query: &Query<'_>, generation: u64) -> bool {
        let is_same =
            |held: Query<'_>| held.name() == query.name() && held.record_type == query.record_type;
        self.live_entries(generation).any(|key| Query::parse(&key.packet()).is_some_and(is_same))
    }

    /// Whether `key` has no live entry, and there is room for one.
    pub fn wants(&self, key: &Key, generation: u64, now: Instant) -> bool {
        match self.replays.get(key) {
            Some(replay) => !replay.is_live(generation, now),
            None => self.replays.len() < MAX_ENTRIES,
        }
    }

    pub fn insert(
        &mut self,
        key: Key,
        mut entry: Entry,
        ends: Instant,
        counters: Vec<ReplayCounter>,
    ) {
        self.remove(key);
        self.last_serial += 1;
        entry.serial = self.last_serial;
        self.hits.remember(&key, &entry);
        let Entry { serial, generation, .. } = entry;
        let replay = Replay { serial, generation, ends, counters, counted: 0 };
        let (key_bytes, bytes): ([u8; size_of::<Key>()], [u8; size_of::<Entry>()]) =
            (transmute!(key), transmute!(entry));
        match self.entries.insert(key_bytes, bytes, 0) {
            Ok(()) => drop(self.replays.insert(key, replay)),
            Err(error) => {
                self.hits.forget(serial);
                debug!("cannot add to the kernel cache: {}", program::cause(&error));
            }
        }
    }

    /// Only for an entry that is no longer live, so that no hit comes after the last count.
    fn remove(&mut self, key: Key) {
        if let Some(mut replay) = self.replays.remove(&key) {
            self.replies += replay.count_hits(key, &self.entries);
            // It fails only if there is no such entry.
            let _ = self.entries.remove(&transmute!(key));
            self.hits.forget(replay.serial);
        }
    }

    pub fn remove_ended(&mut self, generation: u64) {
        let now = Instant::now();
        let ended = self.replays.iter().filter(|(_, replay)| !replay.is_live(generation, now));
        for key in Vec::from_iter(ended.map(|(key, _)| *key)) {
            self.remove(key);
        }
    }

    pub fn count_hits(&mut self) {
        for (key, replay) in &mut self.replays {
            self.replies += replay.count_hits(*key, &self.entries);
        }
    }
}
