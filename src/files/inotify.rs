//! Keeps inotify's watches on the inodes that a set of paths now leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tracing::warn;

/// The longest time between polls while inotify is unavailable.
pub(super) const UNWATCHED_POLL: Duration = Duration::from_millis(250);

pub(super) struct Inotify {
    watcher: notify::Result<RecommendedWatcher>,
    /// Each watched path, with the inode that it had.
    watched: BTreeMap<PathBuf, u64>,
    has_warned: bool,
}

impl Inotify {
    pub fn new(wake: SyncSender<()>) -> Self {
        // The default events include opening, so each reading would cause the next.
        let config = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let watcher =
            RecommendedWatcher::new(move |_| wake.try_send(()).unwrap_or_default(), config);
        Self { watcher, watched: BTreeMap::new(), has_warned: false }
    }

    /// Returns whether events can be expected for all of `files`.
    pub fn arm<'a>(&mut self, files: impl Iterator<Item = &'a Path>) -> bool {
        let with_inode = |path: PathBuf| path.metadata().ok().map(|meta| (path, meta.ino()));
        let wanted: BTreeMap<_, _> = BTreeSet::from_iter(files)
            .into_iter()
            .flat_map(places)
            .filter_map(with_inode)
            .collect();
        // Inode numbers are reused, so also ask whether the kernel has dropped a watch.
        let alive = self.watcher.as_ref().ok().and_then(|it| it.watched_paths().ok());
        if wanted == self.watched && alive.map_or(0, |it| it.len()) == wanted.len() {
            return true;
        }
        for path in std::mem::take(&mut self.watched).keys() {
            // This may fail, since the kernel removes a watch when its inode is deleted.
            let _ = self.watcher.as_mut().map(|watcher| watcher.unwatch(path));
        }
        let mut is_armed = true;
        for (path, inode) in wanted {
            let result = match &mut self.watcher {
                Ok(it) => it.watch(&path, RecursiveMode::NonRecursive).map_err(|it| it.to_string()),
                Err(error) => Err(error.to_string()),
            };
            is_armed &= result.is_ok();
            match result {
                Ok(()) => _ = self.watched.insert(path, inode),
                Err(cause) if path.exists() && !std::mem::replace(&mut self.has_warned, true) => {
                    let path = path.display();
                    warn!(
                        "cannot watch {path} with inotify ({cause}); polling files every {UNWATCHED_POLL:?}. See the fs.inotify sysctls"
                    );
                }
                Err(_) => {}
            }
        }
        is_armed
    }
}

/// The file, its folder, and the folder that links lead to.
fn places(file: &Path) -> Vec<PathBuf> {
    let named = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    let real = named.canonicalize().ok();
    // A device such as /dev/null has no content to follow, and its folder is never quiet.
    if real.as_ref().is_some_and(|real| !real.is_file() && !real.is_dir()) {
        return Vec::new();
    }
    let folder = |file: &Path| file.ancestors().skip(1).find_map(|it| it.canonicalize().ok());
    [folder(&named), real.as_deref().and_then(folder), real].into_iter().flatten().collect()
}
