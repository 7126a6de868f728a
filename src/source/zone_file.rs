//! A zone from a watched file, and from the files that it includes.

use std::path::Path;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use arc_swap::{ArcSwapOption, Guard};
use tracing::{info, warn};

use super::hosts::LINGER;
use super::{Feed, Snapshot, SourceKind, WatchedFile};
use crate::corefile::{Location, Problems, Severity};
use crate::files::{FileReader, FileWatch, Files, ORPHANED};
use crate::wire::Name;
use crate::zone::file::{self, Contents, FileZone, MAX_SIZE};
use crate::{changes, logging};

/// Watches until it is dropped.
pub struct ZoneFile {
    pub file: WatchedFile,
    pub origin: Name,
    pub feed: Arc<Feed>,
    zone: Arc<ArcSwapOption<FileZone>>,
    _watch: Option<FileWatch>,
}

fn read(path: &Path, origin: &Name, files: &mut Files) -> Contents {
    file::read(path, origin, &mut |path| files.read(path, MAX_SIZE))
}

impl ZoneFile {
    /// The problems that a start would report for the file.
    pub fn check(path: &Path, origin: &Name) -> Problems {
        read(path, origin, &mut Files::default()).problems
    }

    /// Reads the file before it returns. A file with errors is refused, unless a `predecessor` still serves its last
    /// good version. A missing file is waited for, if it is watched.
    pub fn start(
        file: &WatchedFile,
        origin: &Name,
        predecessor: Option<&Self>,
    ) -> Result<Arc<Self>, Problems> {
        let mut files = Files::default();
        let contents = read(&file.path, origin, &mut files);
        let inherited = predecessor.and_then(|old| old.zone.load_full());
        let is_awaited = file.reload.is_some() && !file.path.exists();
        if contents.zone.is_none() && inherited.is_none() && !is_awaited {
            return Err(contents.problems);
        }
        let feed = Feed::new(SourceKind::File, file.path.display().to_string());
        let zone = Arc::<ArcSwapOption<_>>::default();
        let mut publisher = Publisher {
            file: file.clone(),
            origin: origin.clone(),
            feed: feed.clone(),
            zone: zone.clone(),
            removal: None,
            refused: None,
        };
        inherited.into_iter().for_each(|zone| publisher.publish(zone));
        publisher.accept(contents, &files);
        let watch = file.reload.map(|poll| FileWatch::start(files, poll, publisher));
        let _watch = watch.transpose().map_err(|error| {
            Location::whole_file(&feed.label).error(format!("cannot start a watcher: {error}"))
        })?;
        Ok(Arc::new(Self { file: file.clone(), origin: origin.clone(), feed, zone, _watch }))
    }

    /// Absent until the file has been read without errors.
    #[inline]
    pub fn zone(&self) -> Guard<Option<Arc<FileZone>>> {
        self.zone.load()
    }
}

struct Publisher {
    file: WatchedFile,
    origin: Name,
    feed: Arc<Feed>,
    zone: Arc<ArcSwapOption<FileZone>>,
    /// When to stop serving the records that the file has lost, and what to serve then.
    removal: Option<(Instant, Arc<FileZone>)>,
    /// What was last logged of a file that is not served.
    refused: Option<Problems>,
}

impl FileReader for Publisher {
    fn read(&mut self, files: &mut Files) {
        self.accept(read(&self.file.path, &self.origin, files), files);
    }

    fn deadline(&self) -> Option<Instant> {
        self.removal.as_ref().map(|(deadline, _)| *deadline)
    }

    fn deadline_passed(&mut self) {
        self.removal.take().into_iter().for_each(|(_, zone)| self.publish(zone));
    }
}

impl Publisher {
    fn publish(&self, zone: Arc<FileZone>) {
        let (records, skipped) = (zone.record_count, zone.skipped);
        self.zone.store(Some(zone));
        changes::announce();
        self.feed.publish(Snapshot { complete: true, skipped, ..Snapshot::default() });
        self.feed.note_change(records, SystemTime::now());
    }

    fn accept(&mut self, Contents { zone, problems }: Contents, files: &Files) {
        let (path, served) = (&self.feed.label, self.zone.load_full());
        // Keep the earlier deadline, so that further edits cannot prolong records that an earlier edit removed.
        let deadline = self.removal.take().map_or_else(|| Instant::now() + LINGER, |(it, _)| it);
        let Some(zone) = zone.map(Arc::new) else {
            let first = problems.iter().find(|it| it.severity == Severity::Error);
            self.feed.set_trouble(&first.map(ToString::to_string).unwrap_or_default());
            if self.refused.replace(problems.clone()).as_ref() != Some(&problems) {
                logging::problems(&problems);
                let kept = served.map_or(0, |zone| zone.record_count);
                warn!("zone file {path} is refused; keeping its {kept} records");
            }
            return;
        };
        self.refused = None;
        logging::problems(&problems);
        let count = zone.record_count;
        // Removed records are served a moment longer, since the file may be half written.
        let watched = served.filter(|_| self.file.reload.is_some());
        match watched.and_then(|old| zone.with_sets_lost_from(&old)) {
            None => self.publish(zone),
            Some(merged) => {
                self.publish(Arc::new(merged));
                self.removal = Some((deadline, zone));
            }
        }
        if !files.has_orphan() {
            self.feed.set_synced();
            info!("zone file {path} has {count} records for {}", self.origin);
        } else if self.feed.set_orphaned() {
            warn!("zone file {path} {ORPHANED}");
        }
    }
}
