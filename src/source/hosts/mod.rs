//! Records from a watched hosts file.

mod entry;
mod linger;
mod parse;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use entry::{HostsEntry, hosts_line};
pub(super) use linger::LINGER;
use linger::Lingering;
pub use parse::{HostsFile, parse};
use tracing::{info, warn};

use super::{Feed, Snapshot, SourceKind, WatchedFile};
use crate::files::{self, FileWatch, Observer, Reading};
use crate::zone::Records;

const MAX_FILE_SIZE: usize = 64 << 20;
const WRITER_TIMEOUT: Duration = Duration::from_secs(1);
pub const ORPHANED: &str = "is a mount of a file that was deleted or replaced outside, so it will never change; mount its folder, or restart the pod";

/// Watches one file until it is dropped.
pub struct HostsSource {
    feed: Arc<Feed>,
    _watch: FileWatch,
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
        let publisher = Publisher {
            feed: feed.clone(),
            is_watched: file.reload.is_some(),
            has_warned: false,
            lingering: Lingering::default(),
            reported: Vec::new(),
        };
        Ok(Self {
            _watch: FileWatch::start(&file.path, MAX_FILE_SIZE, file.reload, publisher)?,
            feed,
        })
    }

    pub fn feed(&self) -> &Arc<Feed> {
        &self.feed
    }
}

/// At a start there are no earlier records to linger, so a file that was just emptied gets a moment.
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
    let name = path.display().to_string();
    let reading =
        files::read_regular(path, MAX_FILE_SIZE).map_or_else(Reading::Unreadable, Reading::Content);
    interpret(reading, &name)
        .map_or_else(|cause| vec![format!("{name} {cause}")], |parsed| parsed.warnings)
}

fn interpret(reading: Reading, path: &str) -> Result<HostsFile, String> {
    match reading {
        Reading::Content(bytes) => parse(&files::decode(&bytes), path),
        Reading::Unreadable(error) => Err(format!("cannot be read: {error}")),
        Reading::Orphaned => Err(ORPHANED.to_owned()),
    }
}

struct Publisher {
    feed: Arc<Feed>,
    is_watched: bool,
    has_warned: bool,
    lingering: Lingering,
    /// The last reading's warnings, which need not be repeated when another line changes.
    reported: Vec<String>,
}

impl Observer for Publisher {
    fn changed(&mut self, reading: Reading) {
        let path = &self.feed.label;
        match interpret(reading, path) {
            Ok(parsed) => self.accept(parsed),
            Err(cause) if self.feed.set_trouble(&cause) => {
                self.has_warned = true;
                warn!(
                    "hosts file {path} {cause}; keeping its {} records",
                    self.feed.snapshot().records.len()
                );
            }
            Err(_) => {}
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
        let count = parsed.records.len();
        // Without a watch, nothing would ever end the lingering.
        let records = match self.is_watched || count == 0 {
            true => {
                self.lingering.merge(&self.feed.snapshot().records, parsed.records, Instant::now())
            }
            false => parsed.records,
        };
        self.publish(records, parsed.skipped);
        self.feed.set_synced();
        if std::mem::take(&mut self.has_warned) {
            info!("hosts file {} can be read now, and has {count} records", self.feed.label);
        }
    }

    fn publish(&self, records: Records, skipped: usize) {
        tracing::debug!("hosts file {} has {} records", self.feed.label, records.len());
        self.feed.publish(Snapshot { records, complete: true, expected: Vec::new(), skipped });
    }
}
