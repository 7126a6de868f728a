//! The server's records of the entries in the kernel, and each pod's share of the room.
//!
//! A pod may hold as much as is still free. Past that it replaces its own entries, so a flood costs no other
//! pod one. An expired entry stays for an outage, but only in room that is to spare.

use std::hash::BuildHasher;
use std::ops::Range;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::event::Action;
use super::origin::Owner;
use crate::cache::{Kind, Subjects};
use crate::chain::Plugin;
use crate::pods::kernel::entry::{EntrySize, KernelEntry, Life, normalize};
use crate::pods::kernel::layout::{EntryKey, MAX_ENTRIES, PodSerial};
use crate::pods::kernel::{Change, Time};
use crate::wire::{Query, Written};

/// An hour, as is usual for `serve_stale`.
pub const MAX_STALE: Duration = Duration::from_secs(3600);

/// A reply that the Corefile lets a pod keep.
pub struct Learned<'a> {
    pub message: &'a [u8],
    pub time: Time,
    pub life: Life,
    /// If not, our own pipeline made the reply.
    pub is_from_cluster: bool,
    /// Whether a change of our own data must end it.
    pub depends_on_our_data: bool,
    pub subjects: Subjects,
    pub summary: Summary,
    /// Whether `log` wants a line for each hit.
    pub is_logged: bool,
}

/// What metrics and logs need to know of an entry's reply.
#[derive(Clone, Copy)]
pub struct Summary {
    pub written: Written,
    pub plugin: Plugin,
    /// Set unless the reply is from our own data.
    pub cached: Option<Kind>,
}

pub struct Record {
    pub owner: Owner,
    /// As the program looks it up.
    pub query: Box<[u8]>,
    pub summary: Summary,
    pub subjects: Subjects,
    pub size: EntrySize,
    starts: Time,
    lasts_ms: u32,
    generation: u32,
    may_be_stale: bool,
    /// Whether it has had a hit since its pod last needed room.
    is_used: bool,
}

impl Record {
    pub fn key(&self) -> EntryKey {
        key(self.owner, &self.query).expect("it fitted before")
    }

    fn ends(&self) -> Time {
        self.starts + Duration::from_millis(self.lasts_ms.into())
    }
}

fn key(Owner { pod, client, view }: Owner, normalized: &[u8]) -> Option<EntryKey> {
    EntryKey::new(pod, client, view, normalized)
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Freshness {
    Live,
    /// It may be given in an outage.
    Expired,
    Ended,
}

#[derive(Default)]
struct Share {
    /// Older entries have ended, and the reply to an older query is not kept.
    since: Time,
    /// By the hash of their keys.
    slots: IndexMap<u64, u16, RandomState>,
    weight: usize,
    /// Where the search for an unused entry goes on.
    hand: usize,
}

#[derive(Default)]
pub struct Entries {
    /// In small entries.
    capacity: usize,
    weight: usize,
    slots: Vec<Option<Record>>,
    free_slots: Vec<u16>,
    shares: HashMap<PodSerial, Share>,
    hasher: RandomState,
    serial: u64,
    generation: u32,
    services_since: Time,
    /// While room is short, expired entries that are older than this go. It is half the oldest of the last sweep.
    stale_limit: Duration,
    oldest_stale: Duration,
}

impl Entries {
    pub fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity.min(MAX_ENTRIES);
    }

    pub fn set_generation(&mut self, generation: u32) {
        self.generation = generation;
    }

    pub fn add_pod(&mut self, pod: PodSerial) {
        self.shares.entry(pod).or_default();
    }

    /// A sweep removes its entries.
    pub fn remove_pod(&mut self, pod: PodSerial) {
        self.shares.remove(&pod);
    }

    /// One write ends them all in the kernel. A sweep removes them.
    pub fn end_before(&mut self, pod: PodSerial, time: Time, out: &mut Vec<Action>) {
        if let Some(share) = self.shares.get_mut(&pod) {
            share.since = share.since.max(time);
            out.push(Action::Kernel(Change::EntriesSince(pod, share.since)));
        }
    }

    pub fn expire_services(&mut self, now: Time, out: &mut Vec<Action>) {
        self.services_since = now;
        out.push(Action::Kernel(Change::ServicesSince(now)));
    }

    /// All records are in the slots below this.
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub fn get(&self, slot: u16) -> Option<&Record> {
        self.slots.get(usize::from(slot))?.as_ref()
    }

    pub fn find(&self, owner: Owner, query: &Query<'_>) -> Option<u16> {
        let hash = self.hasher.hash_one(key(owner, &normalize(query))?);
        self.shares.get(&owner.pod)?.slots.get(&hash).copied()
    }

    pub fn freshness(&self, record: &Record, now: Time) -> Freshness {
        let share = self.shares.get(&record.owner.pod);
        let is_current = share.is_some_and(|it| record.starts >= it.since)
            && (record.generation == 0 || record.generation >= self.generation);
        let may_have_changed =
            record.subjects != Subjects::None && record.starts < self.services_since;
        match record.ends() {
            ends if is_current && now < ends && !may_have_changed => Freshness::Live,
            ends if is_current && record.may_be_stale && now < ends + MAX_STALE => {
                Freshness::Expired
            }
            _ => Freshness::Ended,
        }
    }

    pub fn mark_used(&mut self, slot: u16) {
        if let Some(Some(record)) = self.slots.get_mut(usize::from(slot)) {
            record.is_used = true;
        }
    }

    /// `sent` is when the query left.
    pub fn insert(
        &mut self,
        owner: Owner,
        (query, sent): (&Query<'_>, Time),
        mut entry: KernelEntry,
        (summary, subjects): (Summary, Subjects),
        out: &mut Vec<Action>,
    ) {
        let (query, size) = (normalize(query), entry.size());
        let is_allowed = self.shares.get(&owner.pod).is_some_and(|share| sent >= share.since);
        let Some(key) = key(owner, &query).filter(|_| is_allowed) else { return };
        if !self.make_room(owner.pod, size.weight(), out) {
            return;
        }
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            (self.slots.len() - 1) as u16
        });
        self.serial += 1;
        (entry.header.serial, entry.header.slot) = (self.serial, slot);
        let share = self.shares.entry(owner.pod).or_default();
        share.slots.insert(self.hasher.hash_one(key), slot);
        share.weight += size.weight();
        self.weight += size.weight();
        let header = entry.header;
        self.slots[usize::from(slot)] = Some(Record {
            owner,
            query,
            summary,
            subjects,
            size,
            starts: header.starts,
            lasts_ms: header.lasts_ms,
            generation: header.generation,
            may_be_stale: header.may_be_stale,
            is_used: false,
        });
        out.push(Action::Kernel(Change::StoreEntry(key.into(), entry)));
    }

    fn make_room(&mut self, pod: PodSerial, weight: usize, out: &mut Vec<Action>) -> bool {
        // A pod whose share has shrunk gives back a little more than it takes.
        for _ in 0..=weight {
            if self.shares[&pod].weight + weight <= self.capacity.saturating_sub(self.weight) {
                return true;
            }
            let Some(victim) = self.find_unused(pod) else { return false };
            self.remove(victim, out);
        }
        self.weight + weight <= self.capacity
    }

    /// The clock algorithm.
    fn find_unused(&mut self, pod: PodSerial) -> Option<u16> {
        let share = self.shares.get_mut(&pod)?;
        for _ in 0..share.slots.len() {
            share.hand = (share.hand + 1) % share.slots.len();
            let record = self.slots[usize::from(share.slots[share.hand])].as_mut()?;
            if !std::mem::take(&mut record.is_used) {
                break;
            }
        }
        share.slots.get_index(share.hand).map(|(_, &slot)| slot)
    }

    pub fn remove(&mut self, slot: u16, out: &mut Vec<Action>) {
        let Some(record) = self.slots[usize::from(slot)].take() else { return };
        let (key, weight) = (record.key(), record.size.weight());
        if let Some(share) = self.shares.get_mut(&record.owner.pod) {
            share.slots.swap_remove(&self.hasher.hash_one(key));
            share.weight -= weight;
        }
        self.weight -= weight;
        self.free_slots.push(slot);
        out.push(Action::Kernel(Change::RemoveEntry(key.into(), record.size)));
        out.push(Action::Vacated(slot, record));
    }

    /// Once half of the room is taken, a pod with more than its part of that loses its oldest expired entries too.
    pub fn sweep(
        &mut self,
        slots: Range<usize>,
        is_outdated: &dyn Fn(&Record) -> bool,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        if slots.start == 0 {
            self.stale_limit = std::mem::take(&mut self.oldest_stale) / 2;
        }
        let half = self.capacity / 2;
        for slot in slots.map(|it| it as u16) {
            let Some(record) = self.get(slot) else { continue };
            let is_gone = match self.freshness(record, now) {
                _ if is_outdated(record) => true,
                Freshness::Live => false,
                Freshness::Ended => true,
                Freshness::Expired => {
                    let age = now.since(record.ends());
                    let is_over = self.shares[&record.owner.pod].weight > half / self.shares.len();
                    if is_over {
                        self.oldest_stale = self.oldest_stale.max(age);
                    }
                    is_over && self.weight > half && age >= self.stale_limit
                }
            };
            if is_gone {
                self.remove(slot, out);
            }
        }
    }
}
