//! Keeps a copy of the node's hosts file, for a server that must not see the rest of the node's `/etc`.
//!
//! A bind mount of one file never shows a file that is renamed over it, so the copier mounts the whole folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use tracing::{info, warn};

use super::{MAX_FILE_SIZE, wait_for_writer};
use crate::files::{FileReader, FileWatch, Files, ORPHANED};

/// Between polls, and between attempts to write.
const INTERVAL: Duration = Duration::from_secs(5);
const MAX_LINKS: usize = 8;

pub struct HostsCopy {
    /// Where the node's `/etc` is mounted.
    etc: PathBuf,
    /// A mount of the file alone, for which the container runtime has followed links that leave `etc`.
    /// It is given up once `etc` has had the file, since it may be the older of the two.
    fallback: Option<PathBuf>,
    copy: PathBuf,
    unwritten: Option<Unwritten>,
}

struct Unwritten {
    content: Vec<u8>,
    retry_at: Instant,
}

impl HostsCopy {
    pub fn new(etc: PathBuf, fallback: Option<PathBuf>, copy: PathBuf) -> Self {
        Self { etc, fallback, copy, unwritten: None }
    }

    pub fn once(mut self) {
        self.read(&mut Files::default());
    }

    pub fn watch(mut self) -> io::Result<FileWatch> {
        let mut files = Files::default();
        self.read(&mut files);
        FileWatch::start(files, INTERVAL, self)
    }

    /// Follows links as the node does, as long as they stay in its `/etc`.
    fn follow_links(&self, files: &mut Files) -> PathBuf {
        let mut path = self.etc.join("hosts");
        for _ in 0..MAX_LINKS {
            let Ok(target) = path.read_link() else { break };
            // Read only to put the link on the watch list, so that replacing it is noticed.
            let _ = files.read(&path, MAX_FILE_SIZE);
            path = match target.strip_prefix("/etc") {
                Ok(within) => self.etc.join(within),
                Err(_) => path.with_file_name(target),
            };
        }
        path
    }

    fn read_original(&mut self, files: &mut Files) -> io::Result<Vec<u8>> {
        let path = self.follow_links(files);
        let content = match path.starts_with(&self.etc) {
            true => read_when_written(&path, files),
            false => Err(io::Error::other(format!("it is a link to {}", path.display()))),
        };
        if content.is_ok() {
            self.fallback = None;
        }
        self.fallback.as_ref().map_or(content, |mount| read_when_written(mount, files))
    }

    fn write(&mut self, content: Vec<u8>) {
        let staged = self.copy.with_added_extension("new");
        match fs::write(&staged, &content).and_then(|()| fs::rename(&staged, &self.copy)) {
            Ok(()) => info!("copied {} bytes to {}", content.len(), self.copy.display()),
            Err(error) => {
                warn!("cannot write {}: {error}", self.copy.display());
                self.unwritten = Some(Unwritten { content, retry_at: Instant::now() + INTERVAL });
            }
        }
    }
}

fn read_when_written(path: &Path, files: &mut Files) -> io::Result<Vec<u8>> {
    wait_for_writer(path);
    files.read(path, MAX_FILE_SIZE)
}

impl FileReader for HostsCopy {
    fn read(&mut self, files: &mut Files) {
        self.unwritten = None;
        let cause = match self.read_original(files) {
            Ok(_) if files.has_orphan() => ORPHANED.to_owned(),
            Ok(content) => return self.write(content),
            Err(error) => format!("cannot be read: {error}"),
        };
        warn!("{} {cause}", self.etc.join("hosts").display());
        // The server then keeps its records, and reports that they may be out of date.
        let _ = fs::remove_file(&self.copy);
    }

    fn deadline(&self) -> Option<Instant> {
        self.unwritten.as_ref().map(|it| it.retry_at)
    }

    fn deadline_passed(&mut self) {
        if let Some(Unwritten { content, .. }) = self.unwritten.take() {
            self.write(content);
        }
    }
}
