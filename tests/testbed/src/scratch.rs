//! A temporary folder.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Self {
        Self(tempfile::tempdir().expect("create a temporary folder"))
    }
}

impl Scratch {
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Writes in place, as kOps does, and creates the folders on the way.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().expect("a folder")).expect("create a folder");
        fs::write(&path, content).expect("write a file");
        path
    }

    /// Renames a new file over the old one, as editors do.
    pub fn replace(&self, name: &str, content: impl AsRef<[u8]>) {
        let staged = self.write(&format!("{name}.new"), content);
        fs::rename(staged, self.path(name)).expect("rename a file");
    }
}
