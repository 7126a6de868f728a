//! The entries in the kernel, and each pod's share of the room.
//!
//! A pod may hold as much as is still free. Past that it replaces its own entries, so a flood costs no other
//! pod one. An expired entry stays for an outage, but only in room that is to spare.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use zerocopy::{IntoBytes, transmute};

use super::entry::{self, KernelEntry};
use super::layout::{
    EntryHeader, EntryKey, LARGE_ENTRY, MAX_ENTRIES, PodSerial, SMALL_ENTRY, Shared, ViewId,
    monotonic_ns,
};
use super::maps;
use super::observe::Summary;
use crate::cache::Subjects;

/// An hour, as is usual for `serve_stale`.
const MAX_STALE_NS: u64 = 3_600_000_000_000;

/// What the program judges an entry by.
#[derive(Clone, Copy)]
pub struct Moment {
    time_ns: u64,
    generation: u32,
    services_since_ns: u64,
}

impl Moment {
    pub fn now(shared: &Shared) -> Self {
        Self {
            time_ns: monotonic_ns(),
            generation: shared.generation.load(Relaxed),
            services_since_ns: shared.services_since_ns.load(Relaxed),
        }
    }
}

/// The server's record of an entry.
pub struct Held {
    pub pod: PodSerial,
    pub client: IpAddr,
    pub view: ViewId,
    pub query: Box<[u8]>,
    pub summary: Summary,
    pub subjects: Subjects,
    starts_ns: u64,
    ends_ns: u64,
    may_be_stale: bool,
    generation: u32,
    is_large: bool,
    /// Whether it has had a hit since its pod last needed room.
    is_used: bool,
}

impl Held {
    fn key(&self) -> EntryKey {
        EntryKey::new(self.pod, self.client, self.view, &self.query).expect("it fitted before")
    }

    fn weight(&self) -> usize {
        1 + usize::from(self.is_large)
    }

    pub fn is_live(&self, now: Moment) -> bool {
        let may_have_changed =
            self.subjects != Subjects::None && self.starts_ns < now.services_since_ns;
        now.time_ns < self.ends_ns
            && !may_have_changed
            && [0, now.generation].contains(&self.generation)
    }

    fn can_be_stale(&self, now: Moment) -> bool {
        self.may_be_stale
            && now.time_ns < self.ends_ns + MAX_STALE_NS
            && [0, now.generation].contains(&self.generation)
    }
}

/// Who an entry is for.
#[derive(Clone, Copy)]
pub struct Owner {
    pub pod: PodSerial,
    pub client: IpAddr,
    pub view: ViewId,
}

#[derive(Default)]
struct Share {
    /// By the hash of their keys.
    slots: IndexMap<u64, u16, RandomState>,
    weight: usize,
    /// Where the search for an unused entry goes on.
    hand: usize,
}

/// Is told of hits that were not reported one by one.
pub type CountHits<'a> = &'a mut dyn FnMut(&Held, u64);

pub struct Entries {
    /// In small entries. A large one counts twice.
    pub capacity: usize,
    weight: usize,
    slots: Vec<Option<Held>>,
    free_slots: Vec<u16>,
    shares: HashMap<PodSerial, Share, RandomState>,
    hasher: RandomState,
    serial: u64,
    small: maps::Entries<SMALL_ENTRY>,
    large: maps::Entries<LARGE_ENTRY>,
    shared: &'static Shared,
}

impl Entries {
    pub fn new(
        small: maps::Entries<SMALL_ENTRY>,
        large: maps::Entries<LARGE_ENTRY>,
        shared: &'static Shared,
    ) -> Self {
        let (slots, free_slots, shares, hasher) = Default::default();
        Self {
            capacity: 0,
            weight: 0,
            slots,
            free_slots,
            shares,
            hasher,
            serial: 0,
            small,
            large,
            shared,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Held> {
        self.slots.iter().flatten()
    }

    /// For a hit that was reported.
    pub fn hit(&mut self, slot: u32, pod: PodSerial) -> Option<&Held> {
        let held = self.slots.get_mut(slot as usize)?.as_mut().filter(|it| it.pod == pod)?;
        held.is_used = true;
        Some(held)
    }

    fn slot_of(&self, Owner { pod, client, view }: Owner, query: &[u8]) -> Option<u16> {
        let key = EntryKey::new(pod, client, view, &entry::key_of(query))?;
        self.shares.get(&pod)?.slots.get(&self.hasher.hash_one(key)).copied()
    }

    pub fn forget(&mut self, owner: Owner, query: &[u8], count: CountHits<'_>) {
        self.slot_of(owner, query).inspect(|&slot| self.remove(slot, count));
    }

    /// The entry that may answer `query` in an outage.
    pub fn stale(&self, owner: Owner, query: &[u8]) -> Option<&Held> {
        let held = self.slots[usize::from(self.slot_of(owner, query)?)].as_ref();
        held.filter(|it| it.can_be_stale(Moment::now(self.shared)))
    }

    /// With TTLs of zero.
    pub fn reply(&self, held: &Held, query: &[u8]) -> Option<Vec<u8>> {
        let key: [u8; _] = transmute!(held.key());
        match held.is_large {
            true => entry::stale_reply(&self.large.get(&key, 0).ok()?, query),
            false => entry::stale_reply(&self.small.get(&key, 0).ok()?, query),
        }
    }

    /// Once half of the room is taken, a pod with more than its part of that loses its expired entries, oldest first.
    pub fn remove_ended(&mut self, count: CountHits<'_>) {
        let now = Moment::now(self.shared);
        self.remove_where(|held| !held.is_live(now) && !held.can_be_stale(now), count);
        let half = self.capacity.min(MAX_ENTRIES) / 2;
        if self.weight <= half {
            return;
        }
        let (part, held) = (half / self.shares.len(), (0..=u16::MAX).zip(&self.slots));
        let expired = held.filter_map(|(slot, it)| {
            it.as_ref().filter(|it| !it.is_live(now)).map(|it| (it.ends_ns, it.pod, slot))
        });
        let mut expired: Vec<_> = expired.collect();
        expired.sort_unstable();
        for (_, pod, slot) in expired {
            if self.weight > half && self.shares[&pod].weight > part {
                self.remove(slot, count);
            }
        }
    }

    pub fn insert(
        &mut self,
        owner: Owner,
        entry: KernelEntry,
        summary: Summary,
        count: CountHits<'_>,
    ) {
        let (Owner { pod, client, view }, KernelEntry { query, mut header, data, subjects }) =
            (owner, entry);
        let Some(key) = EntryKey::new(pod, client, view, &query) else { return };
        let hash = self.hasher.hash_one(key);
        if let Some(&old) = self.shares.entry(pod).or_default().slots.get(&hash) {
            self.remove(old, count);
        }
        let held = Held {
            pod,
            client,
            view,
            query,
            summary,
            subjects,
            may_be_stale: header.may_be_stale,
            starts_ns: header.starts_ns,
            ends_ns: header.starts_ns + u64::from(header.lasts_ms) * 1_000_000,
            generation: header.generation,
            is_large: size_of::<EntryHeader>() + data.len() > SMALL_ENTRY,
            is_used: false,
        };
        if !self.make_room(pod, held.weight(), count) {
            return;
        }
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            (self.slots.len() - 1) as u16
        });
        self.serial += 1;
        (header.serial, header.slot) = (self.serial, slot);
        let key: [u8; _] = transmute!(key);
        let stored = match held.is_large {
            true => self.large.insert(key, value(&header, &data), 0),
            false => self.small.insert(key, value(&header, &data), 0),
        };
        // The kernel may be short of memory.
        if stored.is_err() {
            return self.free_slots.push(slot);
        }
        let share = self.shares.entry(pod).or_default();
        share.slots.insert(hash, slot);
        share.weight += held.weight();
        self.weight += held.weight();
        self.slots[usize::from(slot)] = Some(held);
    }

    fn make_room(&mut self, pod: PodSerial, weight: usize, count: CountHits<'_>) -> bool {
        // A pod whose share has shrunk gives back a little more than it takes.
        for _ in 0..=weight {
            let free = self.capacity.min(MAX_ENTRIES).saturating_sub(self.weight);
            let share = self.shares.entry(pod).or_default();
            if share.weight + weight <= free {
                return true;
            }
            let Some(victim) = self.find_unused(pod, count) else { return false };
            self.remove(victim, count);
        }
        self.weight + weight <= self.capacity.min(MAX_ENTRIES)
    }

    /// The clock algorithm.
    fn find_unused(&mut self, pod: PodSerial, count: CountHits<'_>) -> Option<u16> {
        let share = self.shares.get_mut(&pod)?;
        for _ in 0..share.slots.len() {
            share.hand = (share.hand + 1) % share.slots.len();
            let slot = share.slots[share.hand];
            let held = self.slots[usize::from(slot)].as_mut()?;
            take_hits(self.shared, slot, held, count);
            if !std::mem::take(&mut held.is_used) {
                break;
            }
        }
        share.slots.get_index(share.hand).map(|(_, &slot)| slot)
    }

    fn remove(&mut self, slot: u16, count: CountHits<'_>) {
        let Some(mut held) = self.slots[usize::from(slot)].take() else { return };
        let key = held.key();
        let bytes: [u8; _] = transmute!(key);
        let _ = if held.is_large { self.large.remove(&bytes) } else { self.small.remove(&bytes) };
        take_hits(self.shared, slot, &mut held, count);
        if let Some(share) = self.shares.get_mut(&held.pod) {
            share.slots.swap_remove(&self.hasher.hash_one(key));
            share.weight -= held.weight();
        }
        self.weight -= held.weight();
        self.free_slots.push(slot);
    }

    /// Gives their number.
    pub fn remove_where(&mut self, is_gone: impl Fn(&Held) -> bool, count: CountHits<'_>) -> usize {
        let gone =
            (0..=u16::MAX).zip(&self.slots).filter(|(_, it)| it.as_ref().is_some_and(&is_gone));
        let gone: Vec<_> = gone.map(|(slot, _)| slot).collect();
        gone.iter().for_each(|&slot| self.remove(slot, count));
        self.shares.retain(|_, share| share.weight > 0);
        gone.len()
    }

    pub fn count_hits(&mut self, count: CountHits<'_>) {
        for (slot, held) in (0..=u16::MAX).zip(&mut self.slots) {
            held.iter_mut().for_each(|held| take_hits(self.shared, slot, held, count));
        }
    }
}

fn take_hits(shared: &Shared, slot: u16, held: &mut Held, count: CountHits<'_>) {
    let hits = &shared.hits[usize::from(slot)];
    if hits.load(Relaxed) > 0 {
        held.is_used = true;
        count(held, hits.swap(0, Relaxed).into());
    }
}

fn value<const SIZE: usize>(header: &EntryHeader, data: &[u8]) -> [u8; SIZE] {
    let mut value = [0; SIZE];
    let (start, rest) = value.split_at_mut(size_of::<EntryHeader>());
    start.copy_from_slice(header.as_bytes());
    rest[..data.len()].copy_from_slice(data);
    value
}
