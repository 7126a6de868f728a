//! Where a watcher publishes its records and its condition.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::files::ORPHANED;
use crate::wire::Name;
use crate::zone::{Records, SourceKind};

/// Everything that a source holds at one moment.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Snapshot {
    pub records: Records,
    /// The source has been read whole at least once, so a name that it lacks is absent.
    pub complete: bool,
    /// Names that an incomplete source is sure to be asked for. They get SERVFAIL even where they
    /// would otherwise be forwarded, so that nobody caches an upstream's negative answer.
    pub expected: Vec<Name>,
    /// Entries or objects left out as invalid.
    pub skipped: usize,
}

#[derive(Debug, Clone)]
pub struct FeedCondition {
    /// When the records last changed.
    pub changed: SystemTime,
    /// Set while the records may be out of date.
    pub trouble: Option<Trouble>,
    /// How many records the source holds, within its directives' zones or not.
    pub records: usize,
    /// Rises after each change of the records.
    pub version: u64,
}

#[derive(Debug, Clone)]
pub struct Trouble {
    pub cause: String,
    pub since: SystemTime,
    /// See [`ORPHANED`].
    pub is_orphan: bool,
}

/// Something built from feeds.
pub trait Dependent: Send + Sync {
    fn refresh(&self);
}

pub struct Feed {
    pub kind: SourceKind,
    /// The file's path or the cluster's connection, for logs and metric labels.
    pub label: String,
    snapshot: Mutex<Arc<Snapshot>>,
    is_served: AtomicBool,
    condition: Mutex<FeedCondition>,
    subscribers: Mutex<Vec<Weak<dyn Dependent>>>,
}

impl Feed {
    pub fn new(kind: SourceKind, label: String) -> Arc<Self> {
        let since = SystemTime::now();
        let trouble = Some(Trouble { cause: "not read yet".into(), since, is_orphan: false });
        Arc::new(Self {
            kind,
            label,
            snapshot: Mutex::default(),
            is_served: false.into(),
            condition: Mutex::new(FeedCondition {
                changed: since,
                trouble,
                records: 0,
                version: 0,
            }),
            subscribers: Mutex::default(),
        })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.lock().clone()
    }

    /// Whether a complete snapshot has reached the tables that queries read.
    pub fn is_served(&self) -> bool {
        self.is_served.load(SeqCst)
    }

    pub fn condition(&self) -> FeedCondition {
        self.condition.lock().clone()
    }

    /// A sentence for `explain`, while the records may be out of date.
    pub fn trouble_note(&self) -> Option<String> {
        let trouble = self.condition().trouble?;
        Some(format!("{} is out of sync: {}", self.label, trouble.cause))
    }

    pub fn subscribe(&self, subscriber: Weak<dyn Dependent>) {
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(subscriber);
    }

    /// Serves `snapshot` from now on. If it differs from the last one, the tables are rebuilt on the caller's thread.
    pub fn publish(&self, snapshot: Snapshot) {
        self.publish_as_of(snapshot, SystemTime::now());
    }

    /// As [`Self::publish`], for records that were stored earlier.
    pub fn publish_as_of(&self, snapshot: Snapshot, changed: SystemTime) {
        if *self.snapshot() == snapshot {
            return;
        }
        let (records, is_complete) = (snapshot.records.len(), snapshot.complete);
        *self.snapshot.lock() = Arc::new(snapshot);
        let subscribers = self.subscribers.lock().clone();
        subscribers.iter().filter_map(Weak::upgrade).for_each(|subscriber| subscriber.refresh());
        self.note_change(records, changed);
        self.is_served.store(is_complete, SeqCst);
    }

    /// To be called once the new records can be read. A zone file calls this itself, since its records
    /// are not in the snapshot.
    pub(super) fn note_change(&self, records: usize, changed: SystemTime) {
        let mut condition = self.condition.lock();
        (condition.records, condition.changed) = (records, changed);
        condition.version += 1;
    }

    /// Marks the records as current. Returns whether they were out of sync before.
    pub fn set_synced(&self) -> bool {
        self.condition.lock().trouble.take().is_some()
    }

    /// Marks the records as possibly out of date. Returns whether the cause is new, and so worth a log line.
    pub fn set_trouble(&self, cause: &str) -> bool {
        self.replace_trouble(cause, false)
    }

    pub fn set_orphaned(&self) -> bool {
        self.replace_trouble(ORPHANED, true)
    }

    fn replace_trouble(&self, cause: &str, is_orphan: bool) -> bool {
        let mut condition = self.condition.lock();
        let earlier = condition.trouble.take();
        let since = earlier.as_ref().map_or_else(SystemTime::now, |trouble| trouble.since);
        condition.trouble = Some(Trouble { cause: cause.into(), since, is_orphan });
        earlier.is_none_or(|trouble| trouble.cause != cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Notes what its feed says while the table is being built.
    struct Table(Arc<Feed>, Mutex<Vec<(bool, u64)>>);

    impl Dependent for Table {
        fn refresh(&self) {
            self.1.lock().push((self.0.is_served(), self.0.condition().version));
        }
    }

    #[test]
    fn records_are_announced_only_once_their_table_is_built() {
        let feed = Feed::new(SourceKind::Endpoints, "test".into());
        let table = Arc::new(Table(feed.clone(), Mutex::default()));
        feed.subscribe(Arc::<Table>::downgrade(&table));
        for (complete, skipped) in [(false, 1), (true, 1), (true, 2)] {
            feed.publish(Snapshot { complete, skipped, ..Snapshot::default() });
            assert_eq!(feed.is_served(), complete);
        }
        assert_eq!(*table.1.lock(), [(false, 0), (false, 1), (true, 2)]);
    }
}
