//! Reads a zone file and those that it includes, and finds every problem in them.

use std::io;
use std::path::Path;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::record::{self, DEFAULT_TTL};
use super::words::{Entry, Word, entries};
use crate::corefile::{Location, Problem, Problems};
use crate::files;
use crate::wire::{Class, Name, RecordType, ResourceRecord};

/// Of a zone file and all that it includes.
pub const MAX_SIZE: usize = 16 << 20;
const MAX_RECORDS: usize = 100_000;
/// Of one name and type. The time to add one grows with their number.
const MAX_SET: usize = 2000;
/// Of those records, as they are sent. A message can hold little more.
const MAX_SET_BYTES: usize = 64_500;
/// An owner's pointer, the type, the class, the TTL and the length.
const RECORD_OVERHEAD: usize = 12;
const MAX_INCLUDES: usize = 32;
const MAX_INCLUDE_DEPTH: usize = 7;

#[derive(Debug, Clone, PartialEq)]
pub struct PlacedRecord {
    pub record: ResourceRecord,
    pub file: Arc<str>,
    pub line: u32,
}

#[derive(Default)]
pub struct Contents {
    /// If there is no error, they are all within the zone, and one is its SOA.
    pub records: Vec<PlacedRecord>,
    /// Records that are valid, but are not served.
    pub skipped: usize,
    pub problems: Problems,
}

type Open<'a> = &'a mut dyn FnMut(&Path) -> io::Result<Vec<u8>>;

/// `open` gives a file's bytes.
pub fn read(path: &Path, zone: &Name, open: Open<'_>) -> Contents {
    let mut reader = Reader {
        zone,
        open,
        contents: Contents::default(),
        set_sizes: HashMap::default(),
        size: 0,
        includes: 0,
        is_past_a_limit: false,
    };
    let whole = Location::whole_file(&path.display().to_string());
    let start =
        Defaults { origin: zone.clone(), owner: None, ttl: DEFAULT_TTL, has_ttl_line: false };
    if let Err(cause) = reader.file(path, start, 0) {
        reader.contents.problems.add(whole.error(cause));
    }
    let has_soa = reader.set_sizes.contains_key(&(zone.clone(), RecordType::SOA));
    let mut contents = reader.contents;
    if !has_soa && !contents.problems.has_errors() {
        contents.problems.add(whole.error(format!("there is no SOA record for the zone {zone}")));
    }
    contents.skip_data_beside_aliases();
    contents
}

struct Reader<'a> {
    zone: &'a Name,
    open: Open<'a>,
    contents: Contents,
    set_sizes: HashMap<(Name, RecordType), SetSize>,
    size: usize,
    includes: usize,
    is_past_a_limit: bool,
}

#[derive(Default, Clone, Copy)]
struct SetSize {
    records: usize,
    bytes: usize,
}

/// What earlier lines have set. An included file changes only its own copy.
#[derive(Clone)]
struct Defaults {
    origin: Name,
    owner: Option<Name>,
    ttl: u32,
    has_ttl_line: bool,
}

/// The file that is being read.
struct Place<'a> {
    path: &'a Path,
    name: Arc<str>,
    lines: Vec<&'a str>,
    line: u32,
    depth: usize,
}

impl Place<'_> {
    fn location(&self) -> Location {
        let text = self.lines.get(self.line as usize - 1).copied().unwrap_or_default();
        Location::line_of(&self.name, self.line, &text[..text.floor_char_boundary(200)])
    }
}

impl Reader<'_> {
    fn file(&mut self, path: &Path, mut defaults: Defaults, depth: usize) -> Result<(), String> {
        let name: Arc<str> = path.display().to_string().into();
        let bytes = (self.open)(path).map_err(|error| format!("{name} cannot be read: {error}"))?;
        self.size += bytes.len();
        self.limit(self.size <= MAX_SIZE, || format!("{} MiB of text", MAX_SIZE >> 20))?;
        let text = files::decode(&bytes);
        let lines = text.lines().flat_map(|line| line.split('\r')).collect();
        let mut place = Place { path, name, lines, line: 0, depth };
        for entry in entries(&text) {
            place.line = entry.line;
            if let Err(cause) = self.entry(entry, &mut defaults, &place) {
                self.contents.problems.add(place.location().error(cause));
            }
            // Some other kind of file has an error on each line.
            if self.is_past_a_limit || self.contents.problems.left_out() > MAX_RECORDS {
                break;
            }
        }
        Ok(())
    }

    fn limit(&mut self, is_within: bool, limit: impl Fn() -> String) -> Result<(), String> {
        self.is_past_a_limit |= !is_within;
        if is_within { Ok(()) } else { Err(format!("the zone is past the limit of {}", limit())) }
    }

    fn entry(
        &mut self,
        entry: Entry,
        defaults: &mut Defaults,
        place: &Place<'_>,
    ) -> Result<(), String> {
        let words = entry.words?;
        let (first, mut rest) = words.split_first().expect("an entry has words");
        if first.text.starts_with('$') && !first.is_quoted {
            return self.directive(&first.text, rest, defaults, place);
        }
        if entry.is_indented {
            rest = &words;
        } else {
            defaults.owner = Some(record::name(first, defaults.origin.view())?);
        }
        let owner = defaults.owner.clone();
        let owner = owner.ok_or("this line begins with a space, but no name stands before it")?;
        let (record, own_ttl) = record::parse(owner, rest, defaults.origin.view(), defaults.ttl)?;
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
            ("$ORIGIN", [name]) => defaults.origin = record::name(name, defaults.origin.view())?,
            ("$TTL", [ttl]) => {
                (defaults.ttl, defaults.has_ttl_line) = (record::ttl(&ttl.text)?, true)
            }
            ("$INCLUDE", [path, origin @ ..]) if origin.len() < 2 => {
                let mut inner = defaults.clone();
                if let [origin] = origin {
                    inner.origin = record::name(origin, defaults.origin.view())?;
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
            ("$GENERATE", _) => return Err("$GENERATE is not supported; use `template`".into()),
            _ => {
                return Err(
                    "expected `$ORIGIN NAME`, `$TTL TIME` or `$INCLUDE FILE [ORIGIN]`".into()
                );
            }
        }
        Ok(())
    }

    fn add(&mut self, mut record: ResourceRecord, place: &Place<'_>) -> Result<(), String> {
        let (zone, record_type) = (self.zone, record.record_type);
        if record.class != Class::IN {
            return Err(format!("the class is {}, and only IN is served", record.class));
        }
        if record_type == RecordType::DNAME {
            return Err("DNAME is not supported; use `rewrite name suffix`".into());
        }
        if record_type == RecordType::SOA && record.owner != *zone {
            let message = format!(
                "this SOA is for {}, but the file is served as the zone {zone}",
                record.owner
            );
            self.contents.problems.add(place.location().warning(message));
            record.owner = zone.clone();
        }
        if !record.owner.view().is_within(zone.view()) {
            let message = || format!("{} is outside the zone {zone}", record.owner);
            self.contents.skip(|| place.location().warning(message() + ", so it is not served"));
            return Ok(());
        }
        let size = self.set_sizes.entry((record.owner.clone(), record_type)).or_default();
        size.records += 1;
        size.bytes += RECORD_OVERHEAD + record.data.len();
        let size = *size;
        if size.records > 1 && matches!(record_type, RecordType::SOA | RecordType::CNAME) {
            let message = format!(
                "{} has a {record_type} record already, so this is not served",
                record.owner
            );
            self.contents.skip(|| place.location().warning(message));
            return Ok(());
        }
        self.limit(size.bytes <= MAX_SET_BYTES, || {
            format!("{MAX_SET_BYTES} bytes for one name and type")
        })?;
        self.limit(size.records <= MAX_SET, || format!("{MAX_SET} records of one name and type"))?;
        self.limit(self.contents.records.len() < MAX_RECORDS, || format!("{MAX_RECORDS} records"))?;
        self.contents.records.push(PlacedRecord {
            record,
            file: place.name.clone(),
            line: place.line,
        });
        Ok(())
    }
}

impl Contents {
    /// Only the first few are reported.
    fn skip(&mut self, warning: impl FnOnce() -> Problem) {
        self.skipped += 1;
        if self.skipped <= 10 {
            self.problems.add(warning());
        }
    }

    /// An alias has no other data (RFC 1034 section 3.6.2), and wins over it as in CoreDNS. The zone's own
    /// name keeps its SOA and NS records.
    fn skip_data_beside_aliases(&mut self) {
        let owners = |wanted| -> HashSet<_> {
            let records = self.records.iter().filter(|it| it.record.record_type == wanted);
            records.map(|it| it.record.owner.clone()).collect()
        };
        let (aliases, apex) = (owners(RecordType::CNAME), owners(RecordType::SOA));
        let is_hidden = |PlacedRecord { record, .. }: &mut PlacedRecord| {
            let is_kept = record.record_type == RecordType::CNAME
                || apex.contains(&record.owner)
                    && matches!(record.record_type, RecordType::SOA | RecordType::NS);
            aliases.contains(&record.owner) && !is_kept
        };
        let hidden: Vec<_> = self.records.extract_if(.., is_hidden).collect();
        for PlacedRecord { record, file, line } in hidden {
            let message =
                format!("{} is an alias, so its other records are not served", record.owner);
            self.skip(|| Location::line_of(&file, line, "").warning(message));
        }
    }
}
