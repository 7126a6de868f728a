//! Records from a watched hosts file.

mod copy;
mod linger;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use copy::HostsCopy;
pub(super) use linger::LINGER;
use linger::Lingering;
use tracing::{info, warn};

use super::{Feed, Snapshot, SourceKind, WatchedFile};
use crate::files::{self, FileReader, FileWatch, Files, ORPHANED};
use crate::zone::Records;
use crate::zone::hosts_file::{HostsFile, parse};

const MAX_FILE_SIZE: usize = 64 << 20;
const WRITER_TIMEOUT: Duration = Duration::from_secs(1);

/// Watches one file until it is dropped.
pub struct HostsSource {
    feed: Arc<Feed>,
    _watch: Option<FileWatch>,
}

impl HostsSource {
    /// Publishes the file's records, if it can be read, before it returns. `inherited` is what an
    /// earlier watcher of the file serves, which an empty or missing file must not take away.
    pub fn start(file: &WatchedFile, inherited: Option<Arc<Snapshot>>) -> std::io::Result<Self> {
        let feed = Feed::new(SourceKind::Hosts, file.path.display().to_string());
        match inherited {
            Some(snapshot) => feed.publish(Arc::unwrap_or_clone(snapshot)),
            None => wait_for_writer(&file.path),
        }
        let mut publisher = Publisher {
            file: file.clone(),
            feed: feed.clone(),
            has_warned: false,
            lingering: Lingering::default(),
            reported: Vec::new(),
        };
        let mut files = Files::default();
        publisher.read(&mut files);
        let watch = file.reload.map(|poll| FileWatch::start(files, poll, publisher));
        Ok(Self { feed, _watch: watch.transpose()? })
    }

    pub fn feed(&self) -> &Arc<Feed> {
        &self.feed
    }
}

/// Waits briefly for a file that was just truncated, since at a start there are no earlier records to linger.
fn wait_for_writer(path: &Path) {
    let was_just_emptied = |meta: std::fs::Metadata| {
        let age = meta.modified().ok().and_then(|time| time.elapsed().ok());
        meta.is_file() && meta.len() == 0 && age.is_some_and(|age| age < WRITER_TIMEOUT)
    };
    let start = Instant::now();
    while path.metadata().is_ok_and(was_just_emptied) && start.elapsed() < WRITER_TIMEOUT {
        std::thread::sleep(WRITER_TIMEOUT / 100);
    }
}

/// What serving this file would warn of.
pub fn warnings(path: &Path) -> Vec<String> {
    let failed = |cause| vec![format!("{} {cause}", path.display())];
    read(path, &mut Files::default()).map_or_else(failed, |parsed| parsed.warnings)
}

fn read(path: &Path, files: &mut Files) -> Result<HostsFile, String> {
    let bytes =
        files.read(path, MAX_FILE_SIZE).map_err(|error| format!("cannot be read: {error}"))?;
    parse(&files::decode(&bytes), &path.display().to_string())
}

struct Publisher {
    file: WatchedFile,
    feed: Arc<Feed>,
    has_warned: bool,
    lingering: Lingering,
    /// The last reading's warnings, which need not be repeated when another line changes.
    reported: Vec<String>,
}

impl FileReader for Publisher {
    fn read(&mut self, files: &mut Files) {
        let result = read(&self.file.path, files).map(|parsed| self.accept(parsed));
        let (path, count) = (&self.feed.label, self.feed.snapshot().records.len());
        let news = match &result {
            Err(cause) => self.feed.set_trouble(cause).then_some(&**cause),
            Ok(()) if files.has_orphan() => self.feed.set_orphaned().then_some(ORPHANED),
            Ok(()) => {
                self.feed.set_synced();
                if std::mem::take(&mut self.has_warned) {
                    info!("hosts file {path} can be read now, and has {count} records");
                }
                None
            }
        };
        if let Some(cause) = news {
            self.has_warned = true;
            warn!("hosts file {path} {cause}; keeping its {count} records");
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.lingering.next_expiry()
    }

    fn deadline_passed(&mut self) {
        let served = self.feed.snapshot();
        // While the file cannot be read, nothing confirms that an entry was meant to go.
        if self.feed.condition().trouble.is_some() {
            self.lingering = Lingering::default();
            return;
        }
        let records = self.lingering.expire(&served.records, Instant::now());
        let skipped = served.skipped;
        drop(served);
        self.publish(records, skipped);
    }
}

impl Publisher {
    fn accept(&mut self, parsed: HostsFile) {
        for warning in parsed.warnings.iter().filter(|warning| !self.reported.contains(warning)) {
            warn!("{warning}");
        }
        if parsed.skipped > parsed.warnings.len() && parsed.skipped != self.feed.snapshot().skipped
        {
            warn!("{}: {} entries are skipped in all", self.feed.label, parsed.skipped);
        }
        self.reported = parsed.warnings;
        // Without a watch, nothing would ever end the lingering.
        let records = match self.file.reload.is_some() || parsed.records.is_empty() {
            true => {
                self.lingering.merge(&self.feed.snapshot().records, parsed.records, Instant::now())
            }
            false => parsed.records,
        };
        self.publish(records, parsed.skipped);
    }

    fn publish(&self, records: Records, skipped: usize) {
        tracing::debug!("hosts file {} has {} records", self.feed.label, records.len());
        self.feed.publish(Snapshot { records, complete: true, expected: Vec::new(), skipped });
    }
}
