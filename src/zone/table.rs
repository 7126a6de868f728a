//! An immutable map from a name to its encoded records.
//!
//! A name and its records lie side by side in one buffer, so a lookup in a table of any size touches the
//! index and one or two cache lines.

use std::hash::BuildHasher;
use std::net::IpAddr;

use foldhash::quality::RandomState;

use super::index::Index;
use crate::sys;
use crate::wire::{Answer, NameRef, RecordType, append_address, append_record};

const A_SIZE: usize = 16;
const AAAA_SIZE: usize = 28;
/// On the high side, since room that is never written costs nothing.
const USUAL_NODE_SIZE: usize = 128;
/// More records of one type than any reply could hold.
const MAX_RECORDS: usize = 5000;

/// A node is the name's length (1 byte), the name, the counts of A, AAAA and PTR (2 bytes each), the size
/// of the PTR records (4 bytes), and then the records in that order.
#[derive(Default)]
pub(super) struct Table {
    nodes: Vec<u8>,
    index: Index,
    hasher: RandomState,
}

#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    a: u16,
    aaaa: u16,
    ptr: u16,
    records: &'a [u8],
}

/// What to store under one name. With nothing in it, the name exists but has no records.
#[derive(Default)]
pub(super) struct Contents<'a> {
    pub ttl: u32,
    pub addresses: &'a [IpAddr],
    pub targets: &'a [NameRef<'a>],
}

impl Table {
    pub fn with_capacity(names: usize) -> Self {
        let nodes = Vec::with_capacity(names * USUAL_NODE_SIZE);
        sys::prefer_huge_pages(&nodes);
        Self { nodes, index: Index::with_capacity(names), ..Self::default() }
    }

    fn hash(&self, wire: &[u8]) -> u32 {
        (self.hasher.hash_one(wire) >> 32) as u32
    }

    #[inline(always)]
    pub fn get(&self, name: NameRef<'_>) -> Option<Node<'_>> {
        if self.index.is_empty() {
            return None;
        }
        let wire = name.wire();
        let start =
            self.index.find(self.hash(wire), |start| name_at(&self.nodes, start) == wire)?;
        let (head, records) =
            self.nodes[start as usize + 1 + wire.len()..].split_first_chunk::<10>()?;
        let [a, aaaa, ptr] = [0, 2, 4].map(|at| u16::from_le_bytes([head[at], head[at + 1]]));
        let ptr_size = u32::from_le_bytes(*head.last_chunk()?) as usize;
        let size = usize::from(a) * A_SIZE + usize::from(aaaa) * AAAA_SIZE + ptr_size;
        Some(Node { a, aaaa, ptr, records: &records[..size] })
    }

    /// Changes nothing if the name is there already.
    pub fn insert(&mut self, name: NameRef<'_>, contents: &Contents<'_>) {
        let wire = name.wire();
        let hash = self.hash(wire);
        let Self { nodes, index, .. } = self;
        if index.find(hash, |start| name_at(nodes, start) == wire).is_some() {
            return;
        }
        index.insert(
            hash,
            u32::try_from(nodes.len()).expect("the sources' limits keep a table under 4 GiB"),
        );

        let family = |v4: bool| {
            contents.addresses.iter().filter(move |ip| ip.is_ipv4() == v4).take(MAX_RECORDS)
        };
        let targets = || contents.targets.iter().take(MAX_RECORDS);
        nodes.push(wire.len() as u8);
        nodes.extend(wire);
        for count in [family(true).count(), family(false).count(), targets().count()] {
            nodes.extend((count as u16).to_le_bytes());
        }
        let size_at = nodes.len();
        nodes.extend([0; 4]);
        family(true)
            .chain(family(false))
            .for_each(|address| append_address(nodes, contents.ttl, *address));
        let ptr_start = nodes.len();
        targets()
            .for_each(|target| append_record(nodes, RecordType::PTR, contents.ttl, target.wire()));
        let ptr_size = (nodes.len() - ptr_start) as u32;
        nodes[size_at..size_at + 4].copy_from_slice(&ptr_size.to_le_bytes());
    }

    pub fn shrink_to_fit(&mut self) {
        self.nodes.shrink_to_fit();
    }
}

fn name_at(nodes: &[u8], start: u32) -> &[u8] {
    let start = start as usize;
    &nodes[start + 1..][..nodes[start].into()]
}

impl<'a> Node<'a> {
    pub fn has_addresses(self) -> bool {
        self.a > 0 || self.aaaa > 0
    }

    pub fn answer(self, record_type: RecordType) -> Option<Answer<'a>> {
        let (a, rest) = self.records.split_at(usize::from(self.a) * A_SIZE);
        let (aaaa, ptr) = rest.split_at(usize::from(self.aaaa) * AAAA_SIZE);
        let (count, records) = match record_type {
            RecordType::A => (self.a, a),
            RecordType::AAAA => (self.aaaa, aaaa),
            RecordType::PTR => (self.ptr, ptr),
            _ => return None,
        };
        (count > 0).then(|| Answer::authoritative(count, records))
    }
}
