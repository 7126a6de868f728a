//! What a source knows: names, their addresses, and where each came from.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU32;

use crate::wire::NameRef;

/// A list of records, packed so that a million of them cost little more than their text.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Records {
    names: Vec<u8>,
    places: Vec<Box<str>>,
    entries: Vec<Packed>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Packed {
    name_start: u32,
    name_length: u8,
    address: IpAddr,
    place: u32,
    line: Option<NonZeroU32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Record<'a> {
    pub name: NameRef<'a>,
    pub address: IpAddr,
    pub provenance: Provenance<'a>,
}

/// A file and line, or an EndpointSlice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Provenance<'a> {
    pub place: &'a str,
    pub line: Option<NonZeroU32>,
}

impl Records {
    pub fn push(&mut self, record: Record<'_>) {
        if self.places.last().is_none_or(|last| **last != *record.provenance.place) {
            self.places.push(record.provenance.place.into());
        }
        self.entries.push(Packed {
            name_start: self.names.len() as u32,
            name_length: record.name.wire().len() as u8,
            address: record.address,
            place: self.places.len() as u32 - 1,
            line: record.provenance.line,
        });
        self.names.extend_from_slice(record.name.wire());
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, index: usize) -> Record<'_> {
        let entry = &self.entries[index];
        let name = &self.names[entry.name_start as usize..][..entry.name_length.into()];
        Record {
            name: NameRef::from_canonical(name),
            address: entry.address,
            provenance: Provenance { place: &self.places[entry.place as usize], line: entry.line },
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }
}

impl<'a> Extend<Record<'a>> for Records {
    fn extend<I: IntoIterator<Item = Record<'a>>>(&mut self, records: I) {
        records.into_iter().for_each(|record| self.push(record));
    }
}

impl fmt::Display for Provenance<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(out, "{}:{line}", self.place),
            None => out.write_str(self.place),
        }
    }
}
