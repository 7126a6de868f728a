//! Follows a file through edits, renames, ConfigMap swaps and bind mounts.
//!
//! An inotify watch follows an inode, not a path, and any of these can change the inode. So an event is
//! only a hint: each one re-arms the watches and compares the file with what was last seen. A poll does
//! the same, for filesystems that send no events.

use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant, SystemTime};

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tracing::warn;

/// The longest time between polls while inotify cannot be had.
const UNWATCHED_POLL: Duration = Duration::from_millis(250);
/// Lets a burst of writes end, and bounds the work that a busy folder can cause.
const SETTLE: Duration = Duration::from_millis(5);
/// A file this fresh can change again without its timestamps showing it.
const TIMESTAMP_GRAIN: Duration = Duration::from_millis(50);

pub enum Reading {
    Content(Vec<u8>),
    Unreadable(io::Error),
    /// The path is a bind mount of a file that was deleted or replaced outside, so it will never change again.
    Orphaned,
}

pub trait Observer: Send + 'static {
    /// Called at the start, and whenever the file is other than it was.
    fn changed(&mut self, reading: Reading);

    /// When [`Self::deadline_passed`] should be called.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// The file has just been looked at, and any change reported.
    fn deadline_passed(&mut self) {}
}

/// Watches until it is dropped.
pub struct FileWatch {
    stopped: Arc<AtomicBool>,
    wake: SyncSender<()>,
}

impl FileWatch {
    /// The first reading is made before this returns. Without `poll` it is the only one.
    pub fn start(
        path: &Path,
        limit: usize,
        poll: Option<Duration>,
        observer: impl Observer,
    ) -> io::Result<Self> {
        let (wake, events) = mpsc::sync_channel(1);
        let watch = Self { stopped: Arc::default(), wake: wake.clone() };
        let mut poller = Poller {
            path: path.to_owned(),
            limit,
            observer,
            stamp: None,
            seen: None,
            orphaned: false,
        };
        poller.look();
        if let Some(poll) = poll {
            let stopped = watch.stopped.clone();
            let inotify = Inotify::new(path, wake, events);
            std::thread::Builder::new()
                .name("file-watch".into())
                .spawn(move || poller.run(inotify, poll, &stopped))?;
        }
        Ok(watch)
    }
}

impl Drop for FileWatch {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        // If the channel is full, the thread is about to wake anyway.
        let _ = self.wake.try_send(());
    }
}

/// What `stat` says about a file's identity and content.
#[derive(PartialEq, Eq, Clone, Copy)]
struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    changed: Duration,
    links: u64,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let meta = std::fs::metadata(path).ok()?;
        let changed = Duration::new(meta.ctime().max(0) as u64, meta.ctime_nsec() as u32);
        Some(Self {
            device: meta.dev(),
            inode: meta.ino(),
            size: meta.size(),
            changed,
            links: meta.nlink(),
        })
    }

    fn is_settled(&self) -> bool {
        // Some filesystems count in whole seconds.
        let grain =
            if self.changed.subsec_nanos() == 0 { Duration::from_secs(2) } else { TIMESTAMP_GRAIN };
        SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now.abs_diff(self.changed) > grain)
    }
}

struct Poller<O> {
    path: PathBuf,
    limit: usize,
    observer: O,
    /// While the file has this stamp, it need not be read.
    stamp: Option<Stamp>,
    /// A hash of the content or of the error.
    seen: Option<u64>,
    orphaned: bool,
}

impl<O: Observer> Poller<O> {
    fn run(mut self, mut inotify: Inotify, poll: Duration, stopped: &AtomicBool) {
        while !stopped.load(Ordering::SeqCst) {
            let armed = inotify.arm(&self.path);
            let due = self.observer.deadline().is_some_and(|deadline| deadline <= Instant::now());
            self.look();
            if due {
                self.observer.deadline_passed();
            }
            let mut wait = if armed { poll } else { poll.min(UNWATCHED_POLL) };
            if let Some(deadline) = self.observer.deadline() {
                wait = wait.min(deadline.saturating_duration_since(Instant::now()));
            }
            inotify.wait(wait);
        }
    }

    fn look(&mut self) {
        let stamp = Stamp::of(&self.path);
        if stamp.is_some() && stamp == self.stamp {
            return;
        }
        self.stamp = stamp.filter(Stamp::is_settled);
        let hasher = foldhash::quality::FixedState::default();
        let content = super::read_regular(&self.path, self.limit);
        let hash = match &content {
            Ok(bytes) => hasher.hash_one(bytes),
            Err(error) => {
                // The cause may pass without the file changing, as when descriptors run out.
                self.stamp = None;
                hasher.hash_one(error.to_string())
            }
        };
        // A rename can leave the old file without links for an instant, but then the path leads elsewhere.
        let orphaned =
            stamp.is_some_and(|stamp| stamp.links == 0) && Stamp::of(&self.path) == stamp;
        if self.seen.replace(hash) != Some(hash)
            || std::mem::replace(&mut self.orphaned, orphaned) != orphaned
        {
            self.orphaned = orphaned;
            self.observer.changed(content.map_or_else(Reading::Unreadable, Reading::Content));
            if orphaned {
                self.observer.changed(Reading::Orphaned);
            }
        }
    }
}

struct Inotify {
    watcher: Option<RecommendedWatcher>,
    /// Each watched path, with the inode that it had.
    watched: Vec<(PathBuf, u64)>,
    has_warned: bool,
    receiver: Receiver<()>,
}

impl Inotify {
    fn new(path: &Path, wake: SyncSender<()>, receiver: Receiver<()>) -> Self {
        // The default events include opening, so each reading would cause the next.
        let config = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let watcher =
            RecommendedWatcher::new(move |_| wake.try_send(()).unwrap_or_default(), config);
        let watcher = watcher.inspect_err(|error| warn_of_polling(path, error)).ok();
        Self { watcher, watched: Vec::new(), has_warned: false, receiver }
    }

    /// Watches the file, its folder and the folder that links lead to. Returns whether events can be expected.
    fn arm(&mut self, path: &Path) -> bool {
        let Some(watcher) = &mut self.watcher else { return false };
        let named = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let real = named.canonicalize().ok();
        let folder = |file: &Path| {
            file.ancestors().skip(1).find(|folder| folder.exists()).map(Path::to_owned)
        };
        // A device such as /dev/null has no content to follow, and its folder is never quiet.
        if real.as_ref().is_some_and(|real| !real.is_file() && !real.is_dir()) {
            return true;
        }
        let mut paths: Vec<_> = [folder(&named), real.as_deref().and_then(folder), real]
            .into_iter()
            .flatten()
            .collect();
        paths.dedup();
        let wanted: Vec<_> = paths
            .into_iter()
            .filter_map(|path| Stamp::of(&path).map(|stamp| (path, stamp.inode)))
            .collect();
        // Inode numbers are reused, so also ask whether the kernel has dropped a watch.
        if wanted == self.watched
            && watcher.watched_paths().is_ok_and(|alive| alive.len() == wanted.len())
        {
            return true;
        }
        for (path, _) in self.watched.drain(..) {
            // A watch goes by itself with its inode.
            let _ = watcher.unwatch(&path);
        }
        let mut armed = true;
        for (watched, inode) in wanted {
            match watcher.watch(&watched, RecursiveMode::NonRecursive) {
                Ok(()) => self.watched.push((watched, inode)),
                Err(error) => {
                    armed = false;
                    if watched.exists() && !std::mem::replace(&mut self.has_warned, true) {
                        warn_of_polling(path, &error);
                    }
                }
            }
        }
        armed
    }

    fn wait(&self, limit: Duration) {
        if self.receiver.recv_timeout(limit).is_ok() {
            std::thread::sleep(SETTLE);
            let _ = self.receiver.try_recv();
        }
    }
}

fn warn_of_polling(path: &Path, error: &notify::Error) {
    warn!(
        "cannot watch {} with inotify ({error}); polling it every {UNWATCHED_POLL:?}. See the fs.inotify sysctls",
        path.display()
    );
}
