//! A bounded hash table whose readers take no lock and write nothing shared.
//!
//! A question may lie in any of a few neighbouring slots of one page, each an atomic pointer. A page is
//! allocated for its first entry, so the table grows as it fills and never moves an entry. A hand that
//! sweeps the slots evicts what was not used since it last came by (the CLOCK algorithm).

use std::ops::Deref;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwapOption, Guard};
use parking_lot::Mutex;

use super::Entry;
use crate::wire::Question;

const PAGE_SLOTS: usize = 256;
const WINDOW: usize = 32;
const BYTES_PER_ENTRY: usize = 512;
/// Room for a few replies of the largest size, however low the capacity.
const MIN_BYTES: usize = 256 << 10;
const EMPTY: u8 = 0;
/// To free more entries than this takes over a millisecond.
const FREED_IN_PLACE: usize = 2000;

pub struct Store {
    pages: Box<[OnceLock<Box<Page>>]>,
    max_entries: usize,
    max_bytes: usize,
    usage: Mutex<Usage>,
}

struct Page {
    /// A byte of each slot's hash, so that a lookup reads few slots.
    tags: [AtomicU8; PAGE_SLOTS],
    entries: [ArcSwapOption<Entry>; PAGE_SLOTS],
}

#[derive(Clone, Copy)]
struct Slot<'a> {
    page: &'a Page,
    index: usize,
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
        let pages = (2 * capacity).div_ceil(PAGE_SLOTS).max(1);
        Self {
            pages: (0..pages).map(|_| OnceLock::new()).collect(),
            max_entries: capacity,
            max_bytes: (capacity * BYTES_PER_ENTRY).max(MIN_BYTES),
            usage: Mutex::default(),
        }
    }

    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }

    #[inline]
    fn page_for(&self, hash: u64) -> &OnceLock<Box<Page>> {
        &self.pages[(((hash >> 32) * self.pages.len() as u64) >> 32) as usize]
    }

    #[inline(always)]
    pub(super) fn find(&self, hash: u64, is_wanted: impl Fn(&Question) -> bool) -> Option<Found> {
        self.page_for(hash).get()?.locate(hash, is_wanted).map(|(_, found)| found)
    }

    fn slot_of(&self, question: &Question) -> Option<Slot<'_>> {
        let hash = question.hash_value();
        self.page_for(hash).get()?.locate(hash, |stored| stored == question).map(|(slot, _)| slot)
    }

    pub(super) fn insert(&self, entry: Entry) {
        let usage = &mut *self.usage.lock();
        let hash = entry.question.hash_value();
        let page = self.page_for(hash).get_or_init(Page::empty);
        let own_or_free = self.slot_of(&entry.question).inspect(|_| entry.mark_used());
        let own_or_free = own_or_free.or_else(|| page.window(hash).find(|slot| slot.is_empty()));
        let slot = own_or_free.unwrap_or_else(|| {
            usage.evictions += 1;
            let first = Slot { page, index: window_start(hash) };
            page.window(hash).find(|slot| slot.is_unused()).unwrap_or(first)
        });
        slot.replace(usage, Some(entry));
        self.evict_excess(usage, slot);
    }

    fn evict_excess(&self, usage: &mut Usage, newest: Slot<'_>) {
        let slots = self.pages.len() * PAGE_SLOTS;
        let mut steps = 0;
        while usage.entries > self.max_entries || usage.bytes > self.max_bytes {
            // A stride, because to sweep in order would leave the slots ahead of the hand crowded.
            usage.hand = (usage.hand + 2_654_435_761) % slots;
            steps += 1;
            let Some(page) = self.pages[usage.hand / PAGE_SLOTS].get() else { continue };
            let slot = Slot { page, index: usage.hand % PAGE_SLOTS };
            let is_newest = std::ptr::eq(slot.page, newest.page) && slot.index == newest.index;
            // Busy readers can mark entries as fast as the hand clears them, so after one round evict regardless.
            if !is_newest && !slot.is_empty() && (slot.is_unused() || steps > slots) {
                slot.replace(usage, None);
                usage.evictions += 1;
            }
        }
    }

    pub(super) fn remove(&self, question: &Question) {
        let mut usage = self.usage.lock();
        if let Some(slot) = self.slot_of(question) {
            slot.replace(&mut usage, None);
        }
    }

    pub(super) fn remove_where(&self, is_unwanted: impl Fn(&Entry) -> bool) -> usize {
        self.replace_where(&is_unwanted, |_| None)
    }

    pub(super) fn expire_where(&self, is_outdated: impl Fn(&Entry) -> bool) {
        self.replace_where(&is_outdated, |entry| Some(entry.expired()));
    }

    /// Locks one page at a time, so that a writer never waits for the whole table.
    fn replace_where(
        &self,
        is_chosen: &dyn Fn(&Entry) -> bool,
        replace: fn(&Entry) -> Option<Entry>,
    ) -> usize {
        let mut count = 0;
        for page in self.pages.iter().filter_map(OnceLock::get) {
            let mut usage = self.usage.lock();
            for slot in
                (0..PAGE_SLOTS).map(|index| Slot { page, index }).filter(|it| !it.is_empty())
            {
                if let Some(entry) =
                    page.entries[slot.index].load().as_deref().filter(|it| is_chosen(it))
                {
                    slot.replace(&mut usage, replace(entry));
                    count += 1;
                }
            }
        }
        count
    }
}

/// Frees a large table on another thread, since its last owner after a reload may be a thread that serves queries.
impl Drop for Store {
    fn drop(&mut self) {
        if self.usage.get_mut().entries > FREED_IN_PLACE {
            let pages = std::mem::take(&mut self.pages);
            // If the thread cannot be spawned, the pages are freed here.
            let _ = std::thread::Builder::new().name("cache-drop".into()).spawn(|| drop(pages));
        }
    }
}

fn window_start(hash: u64) -> usize {
    (hash >> 8) as usize % PAGE_SLOTS
}

impl Page {
    fn empty() -> Box<Self> {
        Box::new(Self {
            tags: [const { AtomicU8::new(EMPTY) }; PAGE_SLOTS],
            entries: [const { ArcSwapOption::const_empty() }; PAGE_SLOTS],
        })
    }

    #[inline]
    fn window(&self, hash: u64) -> impl Iterator<Item = Slot<'_>> {
        let start = window_start(hash);
        (start..start + WINDOW).map(|index| Slot { page: self, index: index % PAGE_SLOTS })
    }

    #[inline(always)]
    fn locate(
        &self,
        hash: u64,
        is_wanted: impl Fn(&Question) -> bool,
    ) -> Option<(Slot<'_>, Found)> {
        for slot in self.window(hash).filter(|slot| slot.tag() == tag(hash)) {
            let guard = self.entries[slot.index].load();
            if guard.as_ref().is_some_and(|entry| is_wanted(&entry.question)) {
                return Some((slot, Found(guard)));
            }
        }
        None
    }
}

impl Slot<'_> {
    #[inline]
    fn tag(self) -> u8 {
        self.page.tags[self.index].load(Relaxed)
    }

    fn is_empty(self) -> bool {
        self.tag() == EMPTY
    }

    fn is_unused(self) -> bool {
        self.page.entries[self.index].load().as_ref().is_some_and(|entry| !entry.take_used())
    }

    /// A reader that sees the tag and the entry disagree just misses.
    fn replace(self, usage: &mut Usage, entry: Option<Entry>) {
        let new_tag = entry.as_ref().map_or(EMPTY, |entry| tag(entry.question.hash_value()));
        self.page.tags[self.index].store(new_tag, Relaxed);
        if let Some(entry) = &entry {
            usage.entries += 1;
            usage.bytes += entry.size();
        }
        if let Some(old) = self.page.entries[self.index].swap(entry.map(Arc::new)) {
            usage.entries -= 1;
            usage.bytes -= old.size();
        }
    }
}
