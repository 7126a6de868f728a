//! A zone from a watched file, and from the files that it includes.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use arc_swap::{ArcSwapOption, Guard};
use foldhash::HashSet;
use tracing::{info, warn};

use super::hosts::{LINGER, ORPHANED};
use super::{Feed, Snapshot, SourceKind, WatchedFile};
use crate::corefile::{Location, Problems, Severity};
use crate::files::{self, FileWatch, Observer, Reading};
use crate::wire::{Name, RecordType};
use crate::zone::file::{self, Contents, FileZone, MAX_SIZE, PlacedRecord};
use crate::{changes, logging};

/// A hash of each file that a reading opened, or nothing if it could not be read.
type Versions = HashMap<PathBuf, Option<u64>>;

enum Event {
    Changed(PathBuf, Option<u64>),
    Orphaned,
    Stop,
}

/// Watches until it is dropped.
pub struct ZoneFile {
    pub file: WatchedFile,
    pub origin: Name,
    pub feed: Arc<Feed>,
    zone: ArcSwapOption<FileZone>,
    events: Sender<Event>,
}

fn hash(bytes: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(bytes)
}

fn read(path: &Path, origin: &Name) -> (Contents, Versions) {
    let mut versions = Versions::new();
    let contents = file::read(path, origin, &mut |path| {
        let bytes = files::read_regular(path, MAX_SIZE);
        versions.insert(path.to_owned(), bytes.as_deref().ok().map(hash));
        bytes
    });
    (contents, versions)
}

impl ZoneFile {
    /// What a start would say of the file.
    pub fn check(path: &Path, origin: &Name) -> Problems {
        read(path, origin).0.problems
    }

    /// The file is read before this returns. One with errors is refused, unless a `predecessor` still serves
    /// its last good version. One that is missing is waited for, if it is watched.
    pub fn start(
        file: &WatchedFile,
        origin: &Name,
        predecessor: Option<&Self>,
    ) -> Result<Arc<Self>, Problems> {
        let (contents, versions) = read(&file.path, origin);
        let inherited = predecessor.and_then(|old| old.zone.load_full());
        let is_awaited = file.reload.is_some() && !file.path.exists();
        if contents.problems.has_errors() && inherited.is_none() && !is_awaited {
            return Err(contents.problems);
        }
        let (events, received) = channel();
        let feed = Feed::new(SourceKind::File, file.path.display().to_string());
        let (file, origin, zone) = (file.clone(), origin.clone(), ArcSwapOption::empty());
        let source = Arc::new(Self { file, origin, feed, zone, events: events.clone() });
        if let Some(zone) = inherited {
            source.publish(zone, 0);
        }
        let mut reloader =
            Reloader { versions, watches: HashMap::new(), events, removal: None, refused: None };
        reloader.accept(&source, contents);
        if let Some(poll) = source.file.reload {
            let weak = Arc::downgrade(&source);
            let thread = thread::Builder::new().name("zone-file".into());
            thread.spawn(move || reloader.run(&weak, &received, poll)).map_err(|error| {
                Location::whole_file(&source.feed.label)
                    .error(format!("cannot start a watcher: {error}"))
            })?;
        }
        Ok(source)
    }

    /// Absent until the file has been read without errors.
    #[inline]
    pub fn zone(&self) -> Guard<Option<Arc<FileZone>>> {
        self.zone.load()
    }

    fn publish(&self, zone: Arc<FileZone>, skipped: usize) {
        let zone_records = zone.records.len();
        self.zone.store(Some(zone));
        changes::announce();
        self.feed.publish(Snapshot { complete: true, skipped, ..Snapshot::default() });
        self.feed.note_change(zone_records, SystemTime::now());
    }

    fn serve(&self, records: Vec<PlacedRecord>, skipped: usize) {
        self.publish(Arc::new(FileZone::new(self.origin.clone(), records)), skipped);
    }
}

impl Drop for ZoneFile {
    fn drop(&mut self) {
        // This fails only if nothing watches.
        let _ = self.events.send(Event::Stop);
    }
}

struct Reloader {
    versions: Versions,
    watches: HashMap<PathBuf, FileWatch>,
    events: Sender<Event>,
    /// When to stop serving the records that the file has lost, and what to serve then.
    removal: Option<(Instant, Contents)>,
    /// What was last logged of a file that is not served.
    refused: Option<Problems>,
}

impl Reloader {
    fn run(mut self, source: &Weak<ZoneFile>, events: &Receiver<Event>, poll: Duration) {
        loop {
            if let Err(error) = self.watch_files(poll) {
                warn!("cannot watch a zone file: {error}");
            }
            let wait =
                self.removal.as_ref().map(|(at, _)| at.saturating_duration_since(Instant::now()));
            let event = events.recv_timeout(wait.unwrap_or(poll));
            let Some(source) = source.upgrade() else { return };
            match event {
                Ok(Event::Stop) | Err(RecvTimeoutError::Disconnected) => return,
                Ok(Event::Changed(path, version)) => {
                    if self.versions.get(&path).is_some_and(|known| *known != version) {
                        let contents;
                        (contents, self.versions) = read(&source.file.path, &source.origin);
                        self.accept(&source, contents);
                    }
                }
                Ok(Event::Orphaned) if source.feed.set_trouble(ORPHANED) => {
                    warn!("zone file {} {ORPHANED}", source.feed.label);
                }
                Ok(Event::Orphaned) => {}
                Err(RecvTimeoutError::Timeout) => {
                    if let Some((_, contents)) = self.removal.take() {
                        source.serve(contents.records, contents.skipped);
                    }
                }
            }
        }
    }

    fn watch_files(&mut self, poll: Duration) -> io::Result<()> {
        self.watches.retain(|path, _| self.versions.contains_key(path));
        for path in self.versions.keys() {
            if !self.watches.contains_key(path) {
                let notifier = Notifier { path: path.clone(), events: self.events.clone() };
                self.watches
                    .insert(path.clone(), FileWatch::start(path, MAX_SIZE, Some(poll), notifier)?);
            }
        }
        Ok(())
    }

    fn accept(&mut self, source: &ZoneFile, contents: Contents) {
        self.removal = None;
        let (path, served) = (&source.feed.label, source.zone.load_full());
        let mut errors = contents.problems.iter().filter(|it| it.severity == Severity::Error);
        if let Some(first) = errors.next() {
            source.feed.set_trouble(&first.to_string());
            if self.refused.replace(contents.problems.clone()).as_ref() != Some(&contents.problems)
            {
                logging::problems(&contents.problems);
                let kept = served.map_or(0, |zone| zone.records.len());
                warn!("zone file {path} is refused; keeping its {kept} records");
            }
            return;
        }
        self.refused = None;
        logging::problems(&contents.problems);
        let count = contents.records.len();
        let watched = served.filter(|_| source.file.reload.is_some());
        let lost = watched.map(|zone| lost_records(&zone.records, &contents.records));
        match lost.filter(|lost| !lost.is_empty()) {
            None => source.serve(contents.records, contents.skipped),
            Some(lost) => {
                source.serve([&contents.records[..], &lost].concat(), contents.skipped);
                self.removal = Some((Instant::now() + LINGER, contents));
            }
        }
        source.feed.set_synced();
        info!("zone file {path} has {count} records for {}", source.origin);
    }
}

/// The sets that `new` lacks. They are served a moment longer, since the file may be half written. A name that
/// has become an alias, or is no longer one, has changed at once.
fn lost_records(old: &[PlacedRecord], new: &[PlacedRecord]) -> Vec<PlacedRecord> {
    let sets: HashSet<_> = new.iter().map(|it| (&it.record.owner, it.record.record_type)).collect();
    let names: HashSet<_> = new.iter().map(|it| &it.record.owner).collect();
    let is_lost = |PlacedRecord { record, .. }: &&PlacedRecord| {
        let was_replaced = sets.contains(&(&record.owner, record.record_type))
            || sets.contains(&(&record.owner, RecordType::CNAME))
            || record.record_type == RecordType::CNAME && names.contains(&record.owner);
        !was_replaced
    };
    old.iter().filter(is_lost).cloned().collect()
}

struct Notifier {
    path: PathBuf,
    events: Sender<Event>,
}

impl Observer for Notifier {
    fn changed(&mut self, reading: Reading) {
        let event = match reading {
            Reading::Content(bytes) => Event::Changed(self.path.clone(), Some(hash(&bytes))),
            Reading::Unreadable(_) => Event::Changed(self.path.clone(), None),
            Reading::Orphaned => Event::Orphaned,
        };
        // This fails only once the zone is no longer served.
        let _ = self.events.send(event);
    }
}
