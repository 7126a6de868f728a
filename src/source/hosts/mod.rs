//! Records from a watched hosts file.

mod linger;
mod parse;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use linger::Lingering;
pub use parse::{Parsed, parse};
use tracing::{info, warn};

use super::{Feed, Snapshot, SourceKind};
use crate::config::HostsFile;
use crate::files::{self, FileWatch, Observer, Reading};
use crate::zone::Records;

const MAX_FILE_SIZE: usize = 64 << 20;
pub const ORPHANED: &str = "is a mount of a file that was deleted or replaced outside, so it will never change; mount its folder, or restart the pod";

/// Watches one file until it is dropped.
pub struct HostsSource {
    feed: Arc<Feed>,
    _watch: FileWatch,
}

impl HostsSource {
    /// Publishes the file's records, if it can be read, before it returns.
    pub fn start(file: &HostsFile) -> std::io::Result<Self> {
        let feed = Feed::new(SourceKind::Hosts, file.path.display().to_string());
        let publisher =
            Publisher { feed: feed.clone(), lingering: Lingering::default(), reported: Vec::new() };
        Ok(Self {
            _watch: FileWatch::start(&file.path, MAX_FILE_SIZE, file.reload, publisher)?,
            feed,
        })
    }

    pub fn feed(&self) -> &Arc<Feed> {
        &self.feed
    }
}

/// What serving this file would warn of.
pub fn complaints(path: &Path) -> Vec<String> {
    let name = path.display().to_string();
    let reading =
        files::read_regular(path, MAX_FILE_SIZE).map_or_else(Reading::Unreadable, Reading::Content);
    interpret(reading, &name)
        .map_or_else(|cause| vec![format!("{name} {cause}")], |parsed| parsed.complaints)
}

fn interpret(reading: Reading, path: &str) -> Result<Parsed, String> {
    match reading {
        Reading::Content(bytes) => parse(&files::decode(&bytes), path),
        Reading::Unreadable(error) => Err(format!("cannot be read: {error}")),
        Reading::Orphaned => Err(ORPHANED.to_owned()),
    }
}

struct Publisher {
    feed: Arc<Feed>,
    lingering: Lingering,
    /// The last reading's complaints, which need not be repeated when another line changes.
    reported: Vec<String>,
}

impl Observer for Publisher {
    fn changed(&mut self, reading: Reading) {
        let path = &self.feed.label;
        match interpret(reading, path) {
            Ok(parsed) => self.accept(parsed),
            Err(cause) if self.feed.set_trouble(&cause) => {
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
    fn accept(&mut self, parsed: Parsed) {
        for complaint in
            parsed.complaints.iter().filter(|complaint| !self.reported.contains(complaint))
        {
            warn!("{complaint}");
        }
        if parsed.skipped > parsed.complaints.len()
            && parsed.skipped != self.feed.snapshot().skipped
        {
            warn!("{}: {} entries are skipped in all", self.feed.label, parsed.skipped);
        }
        self.reported = parsed.complaints;
        let is_first = !self.feed.snapshot().complete;
        let count = parsed.records.len();
        let records =
            self.lingering.merge(&self.feed.snapshot().records, parsed.records, Instant::now());
        self.publish(records, parsed.skipped);
        if self.feed.set_synced() && !is_first {
            info!("hosts file {} is readable again, with {count} records", self.feed.label);
        }
    }

    fn publish(&self, records: Records, skipped: usize) {
        tracing::debug!("hosts file {} has {} records", self.feed.label, records.len());
        self.feed.publish(Snapshot { records, complete: true, expected: Vec::new(), skipped });
    }
}
