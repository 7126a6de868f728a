//! The records of one kind of source, merged into a table.

use std::hash::{BuildHasher, Hash};

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::addresses::AddressRecords;
use super::table::NameTable;
use super::{Loopback, Record, Records, Scope};
use crate::wire::{Name, NameRef};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceKind {
    Hosts,
    Endpoints,
    File,
}

impl SourceKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hosts => "hosts",
            Self::Endpoints => "endpoints",
            Self::File => "file",
        }
    }
}

/// Records, and how their directive serves them.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub records: &'a Records,
    pub scope: &'a Scope,
    pub loopback: Loopback,
}

impl<'a> Input<'a> {
    /// The record as a client sees it, if at all.
    pub fn served(&self, record: Record<'a>, to_loopback: bool) -> Option<Record<'a>> {
        match self.loopback {
            _ if !self.scope.covers(record.name) => None,
            Loopback::Replace { with, always }
                if record.address.is_loopback() && (always || !to_loopback) =>
            {
                Some(Record { address: with?, ..record })
            }
            _ => Some(record),
        }
    }
}

/// The table of one kind of source. Each kind has its own, so a changed slice never waits for a large hosts file.
#[derive(Default)]
pub struct Layer {
    names: NameTable,
    /// The few names whose addresses differ for clients that are not on loopback.
    for_remote_clients: NameTable,
    pub(super) has_wildcards: bool,
    /// Until the source is complete: the names that it is sure to be asked for.
    pub(super) awaited: Option<Vec<Name>>,
}

/// One record of one input, with a hash key so that sorting groups equal names or addresses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    key: u64,
    input: u32,
    record: u32,
}

impl Layer {
    pub fn build(inputs: &[Input<'_>], awaited: Option<Vec<Name>>) -> Self {
        let hasher = foldhash::quality::RandomState::default();
        let record = |row: &Row| inputs[row.input as usize].records.get(row.record as usize);
        let served =
            |row: &Row, to_loopback| inputs[row.input as usize].served(record(row), to_loopback);
        let scope = |row: &Row| inputs[row.input as usize].scope;
        // One set of records has one TTL (RFC 2181 section 5.2).
        let ttl = |rows: &[Row]| rows.iter().map(|row| scope(row).ttl).min().unwrap_or(0);

        let mut by_name = Vec::new();
        let mut by_address = Vec::new();
        for (input, source) in (0..).zip(inputs) {
            for (index, entry) in (0..)
                .zip(source.records.iter())
                .filter(|(_, entry)| source.scope.covers(entry.name))
            {
                by_name.push(Row { key: hasher.hash_one(entry.name), input, record: index });
                if let Some(entry) = source
                    .served(entry, true)
                    .filter(|entry| source.scope.reverse && !entry.name.is_wildcard())
                {
                    by_address.push(Row {
                        key: hasher.hash_one(entry.address),
                        input,
                        record: index,
                    });
                }
            }
        }
        let address = |row: &Row| served(row, true).map(|record| record.address);
        let names = group(&mut by_name, |row| record(row).name);
        let addresses = group(&mut by_address, address);
        let capacity = names.len() + addresses.len();
        let mut layer =
            Self { names: NameTable::with_capacity(capacity), awaited, ..Self::default() };

        for rows in names {
            let name = record(&rows[0]).name;
            let seen_by = |on_loopback| {
                distinct(rows.iter().filter_map(|row| Some(served(row, on_loopback)?.address)))
            };
            let addresses = seen_by(true);
            layer.names.insert(name, |out| AddressRecords::write(out, ttl(rows), &addresses, &[]));
            if addresses.iter().any(|address| address.is_loopback()) {
                let write =
                    |out: &mut _| AddressRecords::write(out, ttl(rows), &seen_by(false), &[]);
                layer.for_remote_clients.insert(name, write);
            }
            layer.has_wildcards |= name.is_wildcard();
        }
        for rows in addresses {
            let Some(name) = address(&rows[0]).map(Name::reverse) else { continue };
            let targets = distinct(rows.iter().map(|row| record(row).name));
            layer
                .names
                .insert(name.view(), |out| AddressRecords::write(out, ttl(rows), &[], &targets));
        }
        layer.names.finish();
        layer
    }

    pub(super) fn has_descendants(&self, name: NameRef<'_>) -> bool {
        self.names.has_descendants(name)
    }

    #[inline(always)]
    pub(super) fn get(
        &self,
        name: NameRef<'_>,
        client_on_loopback: bool,
    ) -> Option<AddressRecords<'_>> {
        if !client_on_loopback && let Some(value) = self.for_remote_clients.get(name) {
            return AddressRecords::read(value);
        }
        AddressRecords::read(self.names.get(name)?)
    }
}

/// The rows that share a value, each group in the order of its sources, and the groups in the order of their
/// first rows, which keeps the build's reads sequential.
fn group<T: Ord>(rows: &mut [Row], value: impl Fn(&Row) -> T) -> Vec<&[Row]> {
    rows.sort_unstable_by(|a, b| {
        a.key.cmp(&b.key).then_with(|| value(a).cmp(&value(b))).then(a.cmp(b))
    });
    let mut groups: Vec<_> = rows.chunk_by(|a, b| a.key == b.key && value(a) == value(b)).collect();
    groups.sort_by_cached_key(|rows| (rows[0].input, rows[0].record));
    groups
}

/// The items in their order, each once.
fn distinct<T: Copy + Eq + Hash>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.collect();
    if items.len() > 1 {
        let mut seen = HashSet::default();
        items.retain(|item| seen.insert(*item));
    }
    items
}
