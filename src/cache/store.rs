//! A bounded hash table whose readers take no lock and write nothing shared.
//!
//! Cache crates take a read lock and count a reference on every hit, and both make cores fight over a cache
//! line. Here a question may lie in any of a few neighbouring slots, each an atomic pointer, and a hand
//! that sweeps the slots evicts what was not used since it last came by (the CLOCK algorithm).

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::{ArcSwapOption, Guard};
use parking_lot::Mutex;

use super::Entry;
use crate::wire::Question;

const WINDOW: usize = 32;
const BYTES_PER_ENTRY: usize = 512;
/// Room for a few replies of the largest size, however low the capacity.
const MIN_BYTES: usize = 256 << 10;
const EMPTY: u8 = 0;

pub struct Store {
    /// A byte of each slot's hash, so that a lookup reads few slots.
    tags: Box<[AtomicU8]>,
    slots: Box<[ArcSwapOption<Entry>]>,
    max_entries: usize,
    max_bytes: usize,
    usage: Mutex<Usage>,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Usage {
    pub entries: usize,
    pub bytes: usize,
    pub evictions: u64,
    hand: usize,
}

/// An entry, held without counting a reference.
pub struct Found(Guard<Option<Arc<Entry>>>);

impl Deref for Found {
    type Target = Entry;
    fn deref(&self) -> &Entry {
        self.0.as_ref().expect("only a full slot is found")
    }
}

fn tag(hash: u64) -> u8 {
    (hash as u8).max(EMPTY + 1)
}

impl Store {
    pub(super) fn new(capacity: usize) -> Self {
        // Half empty, so that a window is hardly ever full.
        let slots = 2 * capacity + WINDOW;
        Self {
            tags: (0..slots).map(|_| AtomicU8::new(EMPTY)).collect(),
            slots: (0..slots).map(|_| ArcSwapOption::empty()).collect(),
            max_entries: capacity,
            max_bytes: (capacity * BYTES_PER_ENTRY).max(MIN_BYTES),
            usage: Mutex::default(),
        }
    }

    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }

    fn window(&self, hash: u64) -> Range<usize> {
        let start = (((hash >> 32) * (self.slots.len() - WINDOW + 1) as u64) >> 32) as usize;
        start..start + WINDOW
    }

    #[inline]
    fn locate(&self, hash: u64, is_wanted: impl Fn(&Question) -> bool) -> Option<(usize, Found)> {
        let window = self.window(hash);
        let tagged = window
            .clone()
            .zip(&self.tags[window])
            .filter(|(_, stored)| stored.load(Relaxed) == tag(hash));
        tagged.map(|(slot, _)| (slot, self.slots[slot].load())).find_map(|(slot, guard)| {
            guard
                .as_ref()
                .is_some_and(|entry| is_wanted(&entry.question))
                .then(|| (slot, Found(guard)))
        })
    }

    #[inline]
    pub(super) fn find(&self, hash: u64, is_wanted: impl Fn(&Question) -> bool) -> Option<Found> {
        self.locate(hash, is_wanted).map(|(_, found)| found)
    }

    fn slot_of(&self, question: &Question) -> Option<usize> {
        self.locate(question.hash_value(), |stored| stored == question).map(|(slot, _)| slot)
    }

    pub(super) fn insert(&self, entry: Entry) {
        let usage = &mut *self.usage.lock();
        let window = self.window(entry.question.hash_value());
        let own_or_free = self.slot_of(&entry.question).inspect(|_| entry.mark_used());
        let own_or_free = own_or_free
            .or_else(|| window.clone().find(|slot| self.tags[*slot].load(Relaxed) == EMPTY));
        let slot = own_or_free.unwrap_or_else(|| {
            usage.evictions += 1;
            window.clone().find(|slot| self.is_unused(*slot)).unwrap_or(window.start)
        });
        self.replace(usage, slot, Some(entry));

        let mut steps = 0;
        while usage.entries > self.max_entries || usage.bytes > self.max_bytes {
            // A stride, because to sweep in order would leave the slots ahead of the hand crowded.
            usage.hand = (usage.hand + 2_147_483_647) % self.slots.len();
            steps += 1;
            // Busy readers can mark entries as fast as we clear them, so give up being fair after one round.
            let hand = usage.hand;
            if hand != slot
                && self.tags[hand].load(Relaxed) != EMPTY
                && (self.is_unused(hand) || steps > self.slots.len())
            {
                self.replace(usage, hand, None);
                usage.evictions += 1;
            }
        }
    }

    fn is_unused(&self, slot: usize) -> bool {
        self.slots[slot].load().as_ref().is_some_and(|entry| !entry.take_used())
    }

    pub(super) fn remove(&self, question: &Question) {
        let mut usage = self.usage.lock();
        if let Some(slot) = self.slot_of(question) {
            self.replace(&mut usage, slot, None);
        }
    }

    pub(super) fn remove_where(&self, is_unwanted: impl Fn(&Entry) -> bool) -> usize {
        let mut usage = self.usage.lock();
        let unwanted = (0..self.slots.len())
            .filter(|slot| self.slots[*slot].load().as_deref().is_some_and(&is_unwanted));
        unwanted.map(|slot| self.replace(&mut usage, slot, None)).count()
    }

    /// A reader that sees the tag and the slot disagree just misses.
    fn replace(&self, usage: &mut Usage, slot: usize, entry: Option<Entry>) {
        self.tags[slot]
            .store(entry.as_ref().map_or(EMPTY, |entry| tag(entry.question.hash_value())), Relaxed);
        if let Some(entry) = &entry {
            usage.entries += 1;
            usage.bytes += entry.size();
        }
        if let Some(old) = self.slots[slot].swap(entry.map(Arc::new)) {
            usage.entries -= 1;
            usage.bytes -= old.size();
        }
    }
}
