//! Follows files through edits, renames, ConfigMap swaps and bind mounts, on one thread for all of them.
//!
//! An inotify watch follows an inode, not a path, and any of these can change the inode. So an event is
//! only a hint: each one re-arms the watches and compares the files with what was last read. A poll does
//! the same, for filesystems that send no events.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Files;
use super::inotify::{Inotify, UNWATCHED_POLL};

/// Lets a burst of writes end, and bounds the work that a busy folder can cause.
const SETTLE: Duration = Duration::from_millis(5);

/// Wakes the thread, once it runs.
static THREAD: Mutex<Option<SyncSender<()>>> = Mutex::new(None);
/// New watches that the thread has not picked up yet.
static ADDED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

pub trait FileReader: Send + 'static {
    /// Called whenever a file that the reader read last time has changed.
    fn read(&mut self, files: &mut Files);

    /// When [`Self::deadline_passed`] should be called.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// Called at the deadline, just after the files were checked and any change was read.
    fn deadline_passed(&mut self) {}
}

/// Watches until it is dropped.
pub struct FileWatch {
    alive: Option<Arc<()>>,
    wake: SyncSender<()>,
}

struct Watched {
    alive: Weak<()>,
    files: Files,
    poll: Duration,
    reader: Box<dyn FileReader>,
}

impl FileWatch {
    /// `files` are those of the reader's first reading.
    pub fn start(files: Files, poll: Duration, reader: impl FileReader) -> io::Result<Self> {
        let mut thread = THREAD.lock();
        let wake = match &*thread {
            Some(wake) => wake.clone(),
            None => {
                let (wake, events) = mpsc::sync_channel(1);
                let inotify = Inotify::new(wake.clone());
                let builder = std::thread::Builder::new().name("file-watch".into());
                builder.spawn(move || run(inotify, &events))?;
                thread.insert(wake).clone()
            }
        };
        let (alive, reader) = (Arc::new(()), Box::new(reader));
        ADDED.lock().push(Watched { alive: Arc::downgrade(&alive), files, poll, reader });
        // If the channel is full, the thread is about to wake anyway.
        let _ = wake.try_send(());
        Ok(Self { alive: Some(alive), wake })
    }
}

impl Drop for FileWatch {
    fn drop(&mut self) {
        self.alive = None;
        let _ = self.wake.try_send(());
    }
}

impl Watched {
    /// Returns whether the reader has read again.
    fn look(&mut self) -> bool {
        let is_due = self.reader.deadline().is_some_and(|deadline| deadline <= Instant::now());
        let has_changed = self.files.have_changed();
        if has_changed {
            self.files = Files::default();
            self.reader.read(&mut self.files);
        }
        if is_due && self.reader.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.reader.deadline_passed();
        }
        has_changed
    }

    fn time_to_next_look(&self) -> Duration {
        let left = self.reader.deadline().map(|it| it.saturating_duration_since(Instant::now()));
        self.poll.min(left.unwrap_or(self.poll))
    }
}

fn run(mut inotify: Inotify, events: &Receiver<()>) {
    let mut all = Vec::<Watched>::new();
    loop {
        all.append(&mut ADDED.lock());
        all.retain(|it| it.alive.strong_count() > 0);
        let is_armed = inotify.arm(all.iter().flat_map(|it| it.files.paths()));
        // A bug that one file sets off must not end the watch of the others. The panic hook reports it.
        let look = |it: &mut Watched| catch_unwind(AssertUnwindSafe(|| it.look())).unwrap_or(false);
        let readings = all.iter_mut().map(look).filter(|has_read| *has_read).count();
        let waits = all.iter().map(Watched::time_to_next_look);
        // A reading may have opened files that have no watch yet.
        let waits = waits.chain((readings > 0).then_some(SETTLE));
        let wait = waits.chain((!is_armed).then_some(UNWATCHED_POLL)).min();
        if events.recv_timeout(wait.unwrap_or(Duration::MAX)).is_ok() {
            std::thread::sleep(SETTLE);
            let _ = events.try_recv();
        }
    }
}
