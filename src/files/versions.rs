//! Remembers which files were read, and detects when one has changed.

use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// A file this fresh can change again without its timestamps showing it.
const TIMESTAMP_GRAIN: Duration = Duration::from_millis(50);
/// What to say of a file for which [`Files::has_orphan`] holds.
pub const ORPHANED: &str = "is a mount of a file that was deleted or replaced outside, so it will never change; mount its folder, or restart the pod";

#[derive(Default)]
pub struct Files(Vec<Version>);

struct Version {
    path: PathBuf,
    limit: usize,
    /// While the file has this stamp, it need not be read.
    stamp: Option<Stamp>,
    /// The hash of the content, or of the error.
    hash: u64,
    is_orphan: bool,
}

impl Files {
    pub fn read(&mut self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let (version, content) = Version::read(path, limit);
        self.0.push(version);
        content
    }

    pub fn has_orphan(&self) -> bool {
        self.0.iter().any(|version| version.is_orphan)
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|version| &*version.path)
    }

    pub(super) fn have_changed(&mut self) -> bool {
        let is_suspect = |it: &&mut Version| it.stamp.is_none() || it.stamp != Stamp::of(&it.path);
        self.0.iter_mut().filter(is_suspect).any(|version| {
            let old = std::mem::replace(version, Version::read(&version.path, version.limit).0);
            (old.hash, old.is_orphan) != (version.hash, version.is_orphan)
        })
    }
}

impl Version {
    fn read(path: &Path, limit: usize) -> (Self, io::Result<Vec<u8>>) {
        let stamp = Stamp::of(path);
        let is_settled = stamp.is_some_and(Stamp::is_settled);
        let content = super::read_regular(path, limit);
        let hasher = foldhash::quality::FixedState::default();
        let version = Self {
            path: path.to_owned(),
            limit,
            // An error may pass without the file changing, as when descriptors run out.
            stamp: stamp.filter(|_| is_settled && content.is_ok()),
            hash: hasher.hash_one(content.as_ref().map_err(io::Error::to_string)),
            // A rename can leave the old file without links for an instant, but then the path leads elsewhere.
            is_orphan: stamp.is_some_and(|it| it.links == 0) && Stamp::of(path) == stamp,
        };
        (version, content)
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
        let (device, inode, size, links) = (meta.dev(), meta.ino(), meta.size(), meta.nlink());
        Some(Self { device, inode, size, changed, links })
    }

    fn is_settled(self) -> bool {
        // Some filesystems count in whole seconds.
        let grain =
            if self.changed.subsec_nanos() == 0 { Duration::from_secs(2) } else { TIMESTAMP_GRAIN };
        SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now.abs_diff(self.changed) > grain)
    }
}
