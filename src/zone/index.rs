//! Finds a node's offset by the hash of its name.
//!
//! In a large table a lookup's cost is its cache and TLB misses. A slot has both the hash and the offset,
//! which saves the miss that hashbrown spends on its tags, and the slots can lie in huge pages.

use crate::sys;

#[derive(Default)]
pub(super) struct Index {
    /// Open addressing, never more than two thirds full. Zero is free; see [`slot`].
    slots: Vec<u64>,
    len: usize,
}

fn slot(hash: u32, offset: u32) -> u64 {
    u64::from(hash) << 32 | (u64::from(offset) + 1)
}

impl Index {
    pub fn with_capacity(entries: usize) -> Self {
        let slots = vec![0; entries * 3 / 2 + 2];
        sys::prefer_huge_pages(&slots);
        Self { slots, len: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Starts at the hash's own place, and stops at a slot that is free or wanted.
    #[inline(always)]
    fn probe(&self, hash: u32, is_wanted: impl Fn(u64) -> bool) -> usize {
        let mut place = ((u64::from(hash) * self.slots.len() as u64) >> 32) as usize;
        while self.slots[place] != 0 && !is_wanted(self.slots[place]) {
            place = if place + 1 < self.slots.len() { place + 1 } else { 0 };
        }
        place
    }

    #[inline(always)]
    pub fn find(&self, hash: u32, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        if self.is_empty() {
            return None;
        }
        let place =
            self.probe(hash, |slot| (slot >> 32) as u32 == hash && is_wanted(slot as u32 - 1));
        (self.slots[place] as u32).checked_sub(1)
    }

    pub fn insert(&mut self, hash: u32, offset: u32) {
        if (self.len + 1) * 3 > self.slots.len() * 2 {
            let old = std::mem::replace(self, Self::with_capacity(2 * self.len + 1));
            old.slots
                .into_iter()
                .filter(|slot| *slot != 0)
                .for_each(|slot| self.insert((slot >> 32) as u32, slot as u32 - 1));
        }
        let free = self.probe(hash, |_| false);
        self.slots[free] = slot(hash, offset);
        self.len += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_survive_collisions_wrapping_and_growth() {
        let hash =
            |offset: u32| [0, u32::MAX, offset.wrapping_mul(0x9e37_79b9)][offset as usize % 3];
        let mut index = Index::default();
        for offset in 0..500 {
            assert_eq!(index.find(hash(offset), |found| found == offset), None);
            index.insert(hash(offset), offset);
        }
        for offset in 0..500 {
            assert_eq!(index.find(hash(offset), |found| found == offset), Some(offset));
        }
    }
}
