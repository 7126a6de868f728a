//! One version of a zone, packed so that it takes about twice the memory of its text.

use std::sync::Arc;

use crate::wire::{MAX_NAME, Name, NameRef, RecordType, ResourceRecord};
use crate::zone::table::NameTable;

/// The size of a stored record's header: the type, the TTL, the file, the line and the length of the data.
const HEAD: usize = 13;

/// A record without its owner.
#[derive(Clone, Copy, Hash)]
pub struct Stored<'a> {
    pub record_type: RecordType,
    pub ttl: u32,
    /// Its place in [`FileZone::files`].
    pub file: u8,
    pub line: u32,
    /// Without compression.
    pub data: &'a [u8],
}

impl<'a> Stored<'a> {
    fn write(self, out: &mut Vec<u8>) {
        out.extend(self.record_type.0.to_le_bytes());
        out.extend(self.ttl.to_le_bytes());
        out.push(self.file);
        out.extend(self.line.to_le_bytes());
        out.extend((self.data.len() as u16).to_le_bytes());
        out.extend(self.data);
    }

    /// Reads one record, and returns it with the bytes after it.
    #[inline]
    fn read(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (head, rest) = bytes.split_first_chunk::<HEAD>()?;
        let (data, rest) = rest.split_at(u16::from_le_bytes(*head.last_chunk()?).into());
        let record = Self {
            record_type: RecordType(u16::from_le_bytes(*head.first_chunk()?)),
            ttl: u32::from_le_bytes(*head[2..].first_chunk()?),
            file: head[6],
            line: u32::from_le_bytes(*head[7..].first_chunk()?),
            data,
        };
        Some((record, rest))
    }

    pub fn owned_by(self, owner: NameRef<'_>) -> ResourceRecord {
        ResourceRecord::new(owner, self.record_type, self.ttl, self.data.into())
    }
}

/// The records of one name. Those of one type are neighbours.
#[derive(Clone, Copy)]
pub(super) struct NameRecords<'a>(&'a [u8]);

impl<'a> NameRecords<'a> {
    #[inline]
    pub fn all(mut self) -> impl Iterator<Item = Stored<'a>> + Clone {
        std::iter::from_fn(move || Stored::read(self.0).inspect(|it| self.0 = it.1).map(|it| it.0))
    }

    #[inline]
    pub fn set(self, record_type: RecordType) -> impl Iterator<Item = Stored<'a>> + Clone {
        self.all().filter(move |record| record.record_type == record_type)
    }

    #[inline]
    pub fn first(self, record_type: RecordType) -> Option<Stored<'a>> {
        self.set(record_type).next()
    }
}

/// Records in the order in which they were read.
#[derive(Default)]
pub(super) struct Draft {
    /// For each, the owner's length, the owner, and the record.
    bytes: Vec<u8>,
    starts: Vec<u32>,
    pub files: Vec<Arc<str>>,
}

impl Draft {
    pub fn push(&mut self, owner: NameRef<'_>, record: Stored<'_>) {
        self.starts.push(self.bytes.len() as u32);
        self.bytes.push(owner.wire().len() as u8);
        self.bytes.extend(owner.wire());
        record.write(&mut self.bytes);
    }

    pub fn record_count(&self) -> usize {
        self.starts.len()
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The place of `file` in [`Self::files`].
    pub fn file(&mut self, file: &Arc<str>) -> u8 {
        let known = self.files.iter().position(|known| known == file);
        known.unwrap_or_else(|| {
            self.files.push(file.clone());
            self.files.len() - 1
        }) as u8
    }

    /// `review` gets the records of each name, sorted by type, and may drop or change some.
    pub fn build(
        mut self,
        origin: &Name,
        mut review: impl FnMut(NameRef<'_>, &mut Vec<Stored<'_>>),
    ) -> FileZone {
        let split = |start: &u32| {
            let (length, rest) = self.bytes[*start as usize..].split_first().expect("an owner");
            rest.split_at((*length).into())
        };
        self.starts.sort_unstable_by_key(|start| (split(start).0, *start));
        let names = || self.starts.chunk_by(|a, b| split(a).0 == split(b).0);
        let (mut table, mut records) = (NameTable::with_capacity(names().count()), Vec::new());
        let (mut record_count, mut cut_lengths) = (0, [false; MAX_NAME + 1]);
        for starts in names() {
            let owner = NameRef::from_canonical(split(&starts[0]).0);
            records.clear();
            records.extend(starts.iter().filter_map(|it| Some(Stored::read(split(it).1)?.0)));
            records.sort_by_key(|record| record.record_type.0);
            review(owner, &mut records);
            record_count += records.len();
            table.insert(owner, |out| records.iter().for_each(|record| record.write(out)));
            let is_cut = |record: &Stored<'_>| match record.record_type {
                RecordType::NS => owner != origin.view(),
                other => other == RecordType::DNAME,
            };
            cut_lengths[owner.wire().len()] |= records.iter().any(is_cut);
        }
        table.finish();
        let apex = table.get(origin.view()).map(NameRecords).into_iter().flat_map(NameRecords::all);
        let mut authority = Vec::new();
        apex.filter(|it| matches!(it.record_type, RecordType::SOA | RecordType::NS))
            .for_each(|record| record.write(&mut authority));
        let (origin, files) = (origin.clone(), self.files);
        FileZone { origin, record_count, skipped: 0, files, table, cut_lengths, authority }
    }
}

pub struct FileZone {
    pub origin: Name,
    pub record_count: usize,
    /// The number of records that are valid, but are not served.
    pub skipped: usize,
    pub files: Vec<Arc<str>>,
    table: NameTable,
    /// Whether a name of this length has a delegation or a DNAME. It spares most lookups of ancestors.
    cut_lengths: [bool; MAX_NAME + 1],
    /// The zone's own SOA and NS records again, since nearly every reply has some.
    authority: Vec<u8>,
}

impl FileZone {
    #[inline]
    pub(super) fn node(&self, name: NameRef<'_>) -> Option<NameRecords<'_>> {
        self.table.get(name).map(NameRecords)
    }

    pub(super) fn has_descendants(&self, name: NameRef<'_>) -> bool {
        self.table.has_descendants(name)
    }

    #[inline]
    pub(super) fn may_be_cut(&self, name: NameRef<'_>) -> bool {
        self.cut_lengths[name.wire().len()]
    }

    #[inline]
    pub(super) fn authority(&self) -> NameRecords<'_> {
        NameRecords(&self.authority)
    }

    pub fn records(&self) -> impl Iterator<Item = (NameRef<'_>, Stored<'_>)> {
        self.table
            .iter()
            .flat_map(|(owner, node)| NameRecords(node).all().map(move |it| (owner, it)))
    }

    /// This zone plus the RRsets of `old` that it lacks, or `None` if it lacks none. A name that has become a CNAME, or
    /// is no longer one, counts as changed and keeps no old records.
    pub fn with_sets_lost_from(&self, old: &Self) -> Option<Self> {
        let is_lost = |(owner, record): &(NameRef<'_>, Stored<'_>)| {
            self.node(*owner).is_none_or(|node| {
                let has = |record_type| node.first(record_type).is_some();
                record.record_type != RecordType::CNAME
                    && !has(record.record_type)
                    && !has(RecordType::CNAME)
            })
        };
        let mut lost = old.records().filter(is_lost).peekable();
        lost.peek()?;
        let mut draft = Draft { files: self.files.clone(), ..Draft::default() };
        self.records().for_each(|(owner, record)| draft.push(owner, record));
        for (owner, record) in lost {
            let file = draft.file(&old.files[usize::from(record.file)]);
            draft.push(owner, Stored { file, ..record });
        }
        Some(Self { skipped: self.skipped, ..draft.build(&self.origin, |_, _| {}) })
    }
}
