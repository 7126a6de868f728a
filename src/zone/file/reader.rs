//! Reads a zone file and those that it includes, and finds every problem in them.

use std::io;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashSet;

use super::generate;
use super::record::{self, DEFAULT_TTL};
use super::store::{Draft, FileZone, Stored};
use super::words::{Statement, Word, entries, spelled_name};
use crate::corefile::{Location, Problem, Problems};
use crate::files;
use crate::wire::{Class, Name, NameRef, RecordType, ResourceRecord, comparable_data};

/// The limit on the text of a zone file, all that it includes, and all that `$GENERATE` makes.
pub const MAX_SIZE: usize = 64 << 20;
/// The limit on the stored size of the records, with their full names.
const MAX_STORED: usize = 128 << 20;
const MAX_RECORDS: usize = 1_000_000;
/// The limit on one RRset's size on the wire. A message can hold little more.
const MAX_SET_BYTES: usize = 64_500;
/// An owner's pointer, the type, the class, the TTL and the length.
const RECORD_OVERHEAD: usize = 12;
const MAX_INCLUDES: usize = 32;
const MAX_INCLUDE_DEPTH: usize = 7;
const MAX_SKIP_WARNINGS: usize = 10;
const SIGNED: &str = "this zone is signed, and DNSSEC is not served; use the file from before the signing, or `forward` the zone to a server that has it";

pub struct Contents {
    /// Absent if any problem is an error.
    pub zone: Option<FileZone>,
    pub problems: Problems,
}

type Open<'a> = &'a mut dyn FnMut(&Path) -> io::Result<Vec<u8>>;

/// `open` gives a file's bytes.
pub fn read(path: &Path, zone: &Name, open: Open<'_>) -> Contents {
    let mut reader = Reader {
        zone,
        open,
        draft: Draft::default(),
        findings: Findings::default(),
        has_soa: false,
        size: 0,
        includes: 0,
        must_stop: false,
    };
    let whole = Location::whole_file(&path.display().to_string());
    let origin = zone.view().wire().into();
    let start = Defaults { origin, owner: None, ttl: DEFAULT_TTL, has_ttl_line: false };
    let result = reader.file(path, start, 0);
    let Reader { draft, mut findings, has_soa, must_stop, .. } = reader;
    if let Err(cause) = result {
        findings.problems.add(whole.error(cause));
    }
    let files = draft.files.clone();
    let review =
        |owner: NameRef<'_>, records: &mut Vec<Stored<'_>>| findings.review(owner, records, &files);
    let built = (!must_stop).then(|| draft.build(zone, review));
    let Findings { mut problems, skipped } = findings;
    if !has_soa && !problems.has_errors() {
        problems.add(whole.error(format!("there is no SOA record for the zone {zone}")));
    }
    let mut zone = built.filter(|_| !problems.has_errors());
    zone.iter_mut().for_each(|zone| zone.skipped = skipped);
    Contents { zone, problems }
}

struct Reader<'a> {
    zone: &'a Name,
    open: Open<'a>,
    draft: Draft,
    findings: Findings,
    has_soa: bool,
    size: usize,
    includes: usize,
    /// Set after an error that every later line would repeat.
    must_stop: bool,
}

#[derive(Default)]
struct Findings {
    problems: Problems,
    skipped: usize,
}

/// What earlier lines have set. An included file changes only its own copy.
#[derive(Clone)]
struct Defaults {
    /// In wire format, with its letter case.
    origin: Vec<u8>,
    owner: Option<Name>,
    ttl: u32,
    has_ttl_line: bool,
}

/// The file that is being read.
struct Place<'a> {
    path: &'a Path,
    name: Arc<str>,
    line: u32,
    text: &'a str,
    depth: usize,
}

impl Place<'_> {
    fn location(&self) -> Location {
        let text = &self.text[..self.text.floor_char_boundary(200)];
        Location::line_of(
            &self.name,
            self.line,
            text.split(['\n', '\r']).next().unwrap_or_default(),
        )
    }
}

impl Reader<'_> {
    fn file(&mut self, path: &Path, mut defaults: Defaults, depth: usize) -> Result<(), String> {
        let name: Arc<str> = path.display().to_string().into();
        let bytes = (self.open)(path).map_err(|error| format!("{name} cannot be read: {error}"))?;
        self.count_text(bytes.len())?;
        let text = files::decode(&bytes);
        let mut place = Place { path, name, line: 0, text: "", depth };
        for entry in entries(&text) {
            (place.line, place.text) = (entry.line, entry.text);
            if let Err(cause) = self.entry(entry, &mut defaults, &place) {
                self.findings.problems.add(place.location().error(cause));
            }
            // Give up on a file that is not a zone file at all, which has an error on each line.
            self.must_stop |= self.findings.problems.left_out() > MAX_RECORDS / 10;
            if self.must_stop {
                break;
            }
        }
        Ok(())
    }

    fn count_text(&mut self, bytes: usize) -> Result<(), String> {
        self.size += bytes;
        self.limit(self.size <= MAX_SIZE, || format!("{} MiB of text", MAX_SIZE >> 20))
    }

    fn limit(&mut self, is_within: bool, limit: impl Fn() -> String) -> Result<(), String> {
        self.must_stop |= !is_within;
        if is_within { Ok(()) } else { Err(format!("the zone is past the limit of {}", limit())) }
    }

    fn entry(
        &mut self,
        entry: Statement<'_>,
        defaults: &mut Defaults,
        place: &Place<'_>,
    ) -> Result<(), String> {
        let words = entry.words?;
        let (first, mut rest) = words.split_first().expect("an entry has words");
        if first.text.starts_with('$') && !first.is_quoted {
            return self.directive(&first.text, rest, defaults, place);
        }
        if entry.text.starts_with(char::is_whitespace) {
            rest = &words;
        } else {
            defaults.owner = Some(record::name(first, &defaults.origin)?);
        }
        let owner = defaults.owner.clone();
        let owner = owner.ok_or("this line begins with a space, but no name stands before it")?;
        self.record(owner, rest, defaults, place)
    }

    fn record(
        &mut self,
        owner: Name,
        words: &[Word],
        defaults: &mut Defaults,
        place: &Place<'_>,
    ) -> Result<(), String> {
        if record::header(words)?.is_some_and(|(it, _)| it.record_type.is_from_signing()) {
            // Drop the other problems: fixing them is no use while the zone is signed.
            (self.must_stop, self.findings) = (true, Findings::default());
            return Err(SIGNED.into());
        }
        let (record, own_ttl) = record::parse(owner, words, &defaults.origin, defaults.ttl)?;
        defaults.ttl = own_ttl.filter(|_| !defaults.has_ttl_line).unwrap_or(defaults.ttl);
        self.add(record, place)
    }

    fn directive(
        &mut self,
        name: &str,
        words: &[Word],
        defaults: &mut Defaults,
        place: &Place<'_>,
    ) -> Result<(), String> {
        match (name.to_ascii_uppercase().as_str(), words) {
            ("$ORIGIN", [name]) => defaults.origin = spelled_name(name, &defaults.origin)?,
            ("$TTL", [ttl]) => {
                (defaults.ttl, defaults.has_ttl_line) = (record::ttl(&ttl.text)?, true)
            }
            ("$INCLUDE", [path, origin @ ..]) if origin.len() < 2 => {
                let mut inner = defaults.clone();
                if let [origin] = origin {
                    inner.origin = spelled_name(origin, &defaults.origin)?;
                }
                self.includes += 1;
                self.limit(self.includes <= MAX_INCLUDES, || format!("{MAX_INCLUDES} includes"))?;
                self.limit(place.depth < MAX_INCLUDE_DEPTH, || {
                    format!(
                        "{MAX_INCLUDE_DEPTH} includes within one another; does one include itself?"
                    )
                })?;
                let folder = place.path.parent().unwrap_or(Path::new(""));
                self.file(&folder.join(&path.text), inner, place.depth + 1)?;
            }
            ("$GENERATE", [range, template @ ..]) => {
                for number in generate::numbers(range)? {
                    let words = generate::record(template, number)?;
                    let size =
                        |words: &[Word]| words.iter().map(|it| it.text.len() + 1).sum::<usize>();
                    self.count_text(size(&words).max(size(template)))?;
                    let owner = record::name(&words[0], &defaults.origin)?;
                    self.record(owner, &words[1..], defaults, place)?;
                }
            }
            _ => {
                return Err("expected `$ORIGIN NAME`, `$TTL TIME`, `$INCLUDE FILE [ORIGIN]` or `$GENERATE RANGE RECORD`".into());
            }
        }
        Ok(())
    }

    fn add(&mut self, mut record: ResourceRecord, place: &Place<'_>) -> Result<(), String> {
        let (zone, record_type) = (self.zone, record.record_type);
        if record.class != Class::IN {
            return Err(format!("the class is {}, and only IN is served", record.class));
        }
        if record_type == RecordType::SOA && record.owner != *zone {
            let message = format!(
                "this SOA is for {}, but the file is served as the zone {zone}",
                record.owner
            );
            self.findings.problems.add(place.location().warning(message));
            record.owner = zone.clone();
        }
        if !record.owner.view().is_within(zone.view()) {
            let message = || format!("{} is outside the zone {zone}", record.owner);
            self.findings.skip(|| place.location().warning(message() + ", so it is not served"));
            return Ok(());
        }
        self.has_soa |= record_type == RecordType::SOA;
        self.limit(self.draft.record_count() < MAX_RECORDS, || format!("{MAX_RECORDS} records"))?;
        self.limit(self.draft.size() <= MAX_STORED, || {
            format!("{} MiB of records", MAX_STORED >> 20)
        })?;
        let (file, line) = (self.draft.file(&place.name), place.line);
        let stored = Stored { record_type, ttl: record.ttl, file, line, data: &record.data };
        self.draft.push(record.owner.view(), stored);
        Ok(())
    }
}

impl Findings {
    fn skip(&mut self, warning: impl FnOnce() -> Problem) {
        self.skipped += 1;
        if self.skipped <= MAX_SKIP_WARNINGS {
            self.problems.add(warning());
        }
    }

    /// Makes the records of one name, which are sorted by type, keep the rules of RFC 2181 sections 5 and 10.
    fn review(&mut self, owner: NameRef<'_>, records: &mut Vec<Stored<'_>>, files: &[Arc<str>]) {
        if records.len() == 1 {
            return;
        }
        let at = |it: &Stored<'_>| Location::line_of(&files[usize::from(it.file)], it.line, "");
        let has = |wanted| records.iter().any(|it| it.record_type == wanted);
        let (is_alias, is_apex) = (has(RecordType::CNAME), has(RecordType::SOA));
        for set in records.chunk_by_mut(|a, b| a.record_type == b.record_type) {
            let least = set.iter().map(|it| it.ttl).min().unwrap_or_default();
            set.iter_mut().for_each(|it| it.ttl = least);
        }
        let (mut seen, mut last_type) = (HashSet::default(), None);
        records.retain(|it| {
            let record_type = it.record_type;
            if !seen.insert((record_type, comparable_data(record_type, it.data))) {
                return false;
            }
            let is_second = last_type.replace(record_type) == Some(record_type);
            // An alias wins over other data, as in CoreDNS.
            let cause = match record_type {
                RecordType::SOA | RecordType::CNAME | RecordType::DNAME if is_second => {
                    format!("has a {record_type} record already, so this is not served")
                }
                RecordType::SOA | RecordType::NS if is_apex => return true,
                _ if is_alias && record_type != RecordType::CNAME => {
                    "is an alias, so its other records are not served".into()
                }
                _ => return true,
            };
            self.skip(|| at(it).warning(format!("{owner} {cause}")));
            false
        });
        for set in records.chunk_by(|a, b| a.record_type == b.record_type) {
            if set.iter().map(|it| RECORD_OVERHEAD + it.data.len()).sum::<usize>() > MAX_SET_BYTES {
                let limit = format!("{MAX_SET_BYTES} bytes for one name and type");
                self.problems
                    .add(at(&set[0]).error(format!("{owner} is past the limit of {limit}")));
            }
        }
    }
}
