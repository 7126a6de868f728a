//! An immutable map from a name to bytes, which also knows the empty non-terminals: names that only have descendants.
//!
//! A name and its bytes lie side by side in one buffer, so a lookup in a table of any size touches the
//! index and one or two cache lines.

use std::cmp::Ordering;
use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use super::index::Index;
use crate::sys;
use crate::wire::NameRef;

/// A generous estimate for preallocation, since pages that are never written cost nothing.
const USUAL_NODE_SIZE: usize = 128;

/// A node is the name's length (1 byte), the name, the value's length (4 bytes), and the value.
#[derive(Default)]
pub(super) struct NameTable {
    nodes: Vec<u8>,
    index: Index,
    hasher: RandomState,
    /// The names' distinct parents, sorted by their reversed bytes so that the names below any name are adjacent. A
    /// node for every ancestor would take memory quadratic in a name's length.
    parents: Vec<Parent>,
}

/// A parent name, stored as the tail of some node's name.
#[derive(Clone, Copy)]
struct Parent {
    start: u32,
    length: u8,
}

impl NameTable {
    pub fn with_capacity(names: usize) -> Self {
        let nodes = Vec::with_capacity(names * USUAL_NODE_SIZE);
        sys::prefer_huge_pages(&nodes);
        Self { nodes, index: Index::with_capacity(names), ..Self::default() }
    }

    fn hash(&self, wire: &[u8]) -> u32 {
        (self.hasher.hash_one(wire) >> 32) as u32
    }

    #[inline(always)]
    pub fn get(&self, name: NameRef<'_>) -> Option<&[u8]> {
        if self.index.is_empty() {
            return None;
        }
        let wire = name.wire();
        let start =
            self.index.find(self.hash(wire), |start| self.name_at(start as usize) == wire)?;
        Some(self.value_at(start as usize + 1 + wire.len()))
    }

    #[inline(always)]
    fn name_at(&self, start: usize) -> &[u8] {
        &self.nodes[start + 1..][..self.nodes[start].into()]
    }

    #[inline(always)]
    fn value_at(&self, at: usize) -> &[u8] {
        let (length, rest) = self.nodes[at..].split_first_chunk().expect("a whole node");
        &rest[..u32::from_le_bytes(*length) as usize]
    }

    fn parent(&self, parent: Parent) -> &[u8] {
        &self.nodes[parent.start as usize..][..parent.length.into()]
    }

    pub fn has_descendants(&self, name: NameRef<'_>) -> bool {
        let first =
            self.parents.partition_point(|it| from_end(self.parent(*it), name.wire()).is_lt());
        let later = self.parents[first..].iter().map(|it| self.parent(*it));
        // A matching byte suffix may start inside a label, so check the label boundaries too.
        later
            .take_while(|wire| wire.ends_with(name.wire()))
            .any(|wire| NameRef::from_canonical(wire).is_within(name))
    }

    /// In the order of their insertion.
    pub fn iter(&self) -> impl Iterator<Item = (NameRef<'_>, &[u8])> {
        self.starts().map(|start| {
            let name = self.name_at(start);
            (NameRef::from_canonical(name), self.value_at(start + 1 + name.len()))
        })
    }

    fn starts(&self) -> impl Iterator<Item = usize> {
        let within = |start| (start < self.nodes.len()).then_some(start);
        std::iter::successors(within(0), move |&start| {
            let value = start + 1 + self.name_at(start).len();
            within(value + 4 + self.value_at(value).len())
        })
    }

    /// `write` appends the value. Nothing changes if the name is there already.
    pub fn insert(&mut self, name: NameRef<'_>, write: impl FnOnce(&mut Vec<u8>)) {
        if self.get(name).is_some() {
            return;
        }
        let start = u32::try_from(self.nodes.len()).expect("the limits keep a table under 4 GiB");
        self.index.insert(self.hash(name.wire()), start);
        self.nodes.push(name.wire().len() as u8);
        self.nodes.extend(name.wire());
        self.nodes.extend([0; 4]);
        let value = self.nodes.len();
        write(&mut self.nodes);
        let length = (self.nodes.len() - value) as u32;
        self.nodes[value - 4..value].copy_from_slice(&length.to_le_bytes());
    }

    /// To be called after the last insertion.
    pub fn finish(&mut self) {
        self.nodes.shrink_to_fit();
        let (mut parents, mut seen) = (Vec::new(), Index::default());
        for start in self.starts() {
            let name = self.name_at(start);
            let Some(wire) = NameRef::from_canonical(name).parent().map(NameRef::wire) else {
                continue;
            };
            let hash = self.hash(wire);
            if seen.find(hash, |known| self.parent(parents[known as usize]) == wire).is_none() {
                seen.insert(hash, parents.len() as u32);
                let start = (start + 1 + name.len() - wire.len()) as u32;
                parents.push(Parent { start, length: wire.len() as u8 });
            }
        }
        parents.sort_unstable_by(|a, b| from_end(self.parent(*a), self.parent(*b)));
        self.parents = parents;
    }
}

fn from_end(a: &[u8], b: &[u8]) -> Ordering {
    a.iter().rev().cmp(b.iter().rev())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Name;

    #[test]
    fn exactly_the_ancestors_have_descendants() {
        let name = |text| Name::from_escaped(text).unwrap();
        let mut table = NameTable::default();
        for text in ["a.b.c.test", "x.bc.test", r"y.z\001d.test", "leaf.test"] {
            table.insert(name(text).view(), |value| value.extend(text.bytes()));
        }
        table.finish();
        for text in ["b.c.test", "c.test", "bc.test", "test", "."] {
            assert!(table.has_descendants(name(text).view()), "{text}");
        }
        for text in ["a.b.c.test", "leaf.test", "d.test", "b.test", "est", "other"] {
            assert!(!table.has_descendants(name(text).view()), "{text}");
        }
        assert_eq!(table.get(name("leaf.test").view()), Some(&b"leaf.test"[..]));
        assert_eq!(table.iter().count(), 4);
    }
}
