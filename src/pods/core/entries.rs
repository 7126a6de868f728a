//! The server's records of the entries in the kernel, and each pod's share of the room.
//!
//! A pod may hold as much as is still free. Past that it replaces its own entries, so a flood costs no other pod one.
//! An expired entry is kept in case of an outage, but only while there is spare room.

use std::hash::BuildHasher;
use std::ops::Range;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::action::Action;
use super::origin::{Origin, Owner};
use super::record::{EntryRecord, Learned, MAX_STALE, key};
use crate::cache::Subjects;
use crate::pods::kernel::entry::{KernelEntry, normalize};
use crate::pods::kernel::layout::{MAX_ENTRIES, ON_POLICIES, ON_SERVICES, PodSerial};
use crate::pods::kernel::{Change, Time};
use crate::wire::{Flags, NameRef, Query, Rcode, with_compression};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Expiry {
    Live,
    /// Past its TTL, but it may be served stale in an outage.
    Expired,
    Ended,
}

#[derive(Default)]
struct Share {
    /// Older entries have ended, and the reply to an older query is not kept.
    since: Time,
    /// The slots of the pod's entries, by the hash of their keys.
    slots: IndexMap<u64, u16, RandomState>,
    weight: usize,
    /// The hand of the clock algorithm that picks an entry to evict.
    hand: usize,
}

#[derive(Default)]
pub struct Entries {
    /// The total weight allowed, where a small entry weighs 1.
    capacity: usize,
    watches_policies: bool,
    weight: usize,
    slots: Vec<Option<EntryRecord>>,
    free_slots: Vec<u16>,
    shares: HashMap<PodSerial, Share>,
    hasher: RandomState,
    serial: u64,
    generation: u32,
    services_since: Time,
    /// While room is short, entries that expired this long ago are removed. It is half of the last sweep's
    /// `oldest_stale`.
    stale_limit: Duration,
    oldest_stale: Duration,
}

impl Entries {
    /// Ends all entries, since they were made under the old Corefile.
    pub fn reload(
        &mut self,
        capacity: usize,
        watches_policies: bool,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        (self.capacity, self.watches_policies) = (capacity.min(MAX_ENTRIES), watches_policies);
        Vec::from_iter(self.shares.keys().copied())
            .into_iter()
            .for_each(|pod| self.end_before(pod, now, out));
    }

    pub fn set_generation(&mut self, generation: u32) {
        self.generation = generation;
    }

    pub fn add_pod(&mut self, pod: PodSerial) {
        self.shares.entry(pod).or_default();
    }

    /// The pod's entries stay until the next sweep.
    pub fn remove_pod(&mut self, pod: PodSerial) {
        self.shares.remove(&pod);
    }

    /// Ends the pod's entries from before `time`, with one write to the kernel. A sweep removes them later.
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

    pub fn get(&self, slot: u16) -> Option<&EntryRecord> {
        self.slots.get(usize::from(slot))?.as_ref()
    }

    pub fn expiry(&self, record: &EntryRecord, now: Time) -> Expiry {
        let share = self.shares.get(&record.owner.pod);
        let is_current = share.is_some_and(|it| record.starts >= it.since)
            && (record.generation == 0 || record.generation >= self.generation);
        let may_have_changed =
            record.subjects != Subjects::None && record.starts < self.services_since;
        match record.ends() {
            ends if is_current && now < ends && !may_have_changed => Expiry::Live,
            ends if is_current && record.may_be_stale && now < ends + MAX_STALE => Expiry::Expired,
            _ => Expiry::Ended,
        }
    }

    pub fn mark_used(&mut self, slot: u16) {
        if let Some(Some(record)) = self.slots.get_mut(usize::from(slot)) {
            record.is_used = true;
        }
    }

    /// Removes the entry for this query. Any new reply outdates it, even one that cannot be cached.
    pub fn forget(&mut self, owner: Owner, query: &Query<'_>, out: &mut Vec<Action>) {
        if let Some(key) = key(owner, &normalize(query))
            && let Some(share) = self.shares.get(&owner.pod)
            && let Some(&slot) = share.slots.get(&self.hasher.hash_one(key))
        {
            self.remove(slot, out);
        }
    }

    /// Keeps the reply, unless it is of no use or there is no room for it.
    pub fn insert(
        &mut self,
        origin: &Origin,
        query: &Query<'_>,
        learned: &Learned<'_>,
        cluster_domain: NameRef<'_>,
        out: &mut Vec<Action>,
    ) {
        let Learned { message, time, life, is_from_cluster, subjects, mut summary, .. } = *learned;
        let (owner, normalized) = (origin.owner(), normalize(query));
        let Some(key) = key(owner, &normalized) else { return };
        if self.shares.get(&owner.pod).is_none_or(|share| origin.time < share.since) {
            return;
        }
        // Compressed, it takes less room, and its records' names take each client's spelling from its question.
        let entry = match is_from_cluster {
            true => {
                with_compression(message).and_then(|it| KernelEntry::new(query, &it, time, life))
            }
            false => KernelEntry::new(query, message, time, life),
        };
        let Some(mut entry) = entry else { return };
        let (size, header) = (entry.size(), &mut entry.header);
        summary.written.size = header.size.into();
        header.is_reported = learned.is_logged;
        header.generation = if learned.depends_on_our_data { origin.generation } else { 0 };
        if subjects != Subjects::None {
            header.dependencies |= ON_SERVICES;
        }
        if self.watches_policies && summary.cached.is_some() {
            header.dependencies |= ON_POLICIES;
        }
        // An old NXDOMAIN for an outside name could hide the answer of the pod's next name server.
        let is_outside_denial =
            summary.written.rcode == Rcode::NXDOMAIN && !query.name().is_within(cluster_domain);
        header.may_be_stale =
            is_from_cluster && !is_outside_denial && !summary.written.flags.has(Flags::TC);
        let is_of_use = header.lasts_ms > 0 || header.may_be_stale;
        if !is_of_use || !self.make_room(owner.pod, size.weight(), out) {
            return;
        }

        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            (self.slots.len() - 1) as u16
        });
        self.serial += 1;
        (header.serial, header.slot) = (self.serial, slot);
        let share = self.shares.get_mut(&owner.pod).expect("it was found above");
        share.slots.insert(self.hasher.hash_one(key), slot);
        share.weight += size.weight();
        self.weight += size.weight();
        self.slots[usize::from(slot)] = Some(EntryRecord {
            owner,
            query: normalized,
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

    /// Picks one of the pod's entries to evict, by the clock (second chance) algorithm.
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

    fn remove(&mut self, slot: u16, out: &mut Vec<Action>) {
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

    /// Removes ended and outdated entries. Once the cache is half full, a pod with more than an equal share of that
    /// half also loses its oldest expired entries.
    pub fn sweep(
        &mut self,
        slots: Range<usize>,
        is_outdated: &dyn Fn(&EntryRecord) -> bool,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        if slots.start == 0 {
            self.stale_limit = std::mem::take(&mut self.oldest_stale) / 2;
        }
        let half = self.capacity / 2;
        for slot in slots.map(|it| it as u16) {
            let Some(record) = self.get(slot) else { continue };
            let is_gone = match self.expiry(record, now) {
                _ if is_outdated(record) => true,
                Expiry::Live => false,
                Expiry::Ended => true,
                Expiry::Expired => {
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
