//! A site's folder as the server's root directory, so that a test can fill fixed paths such as /etc/hosts.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::process::command;
use crate::sidecar::Site;

pub struct Jail(std::path::PathBuf);

impl Jail {
    /// Copies in the binary and its libraries.
    pub fn new(site: &Site) -> Self {
        let listing = command("ldd").arg(&site.binary).output().expect("run ldd").stdout;
        let listing = String::from_utf8_lossy(&listing);
        for library in listing.split_whitespace().filter(|word| word.starts_with('/')) {
            let copy = site.files.write(&library[1..], "");
            fs::copy(library, copy).expect("copy a library");
        }
        fs::copy(&site.binary, site.files.path("sidecar-dns")).expect("copy the binary");
        fs::create_dir(site.files.path("tmp")).expect("create a folder");
        fs::set_permissions(site.files.root(), Permissions::from_mode(0o755)).expect("set a mode");
        Self(site.files.root().into())
    }

    pub fn command(&self) -> Command {
        self.command_as(0)
    }

    /// Any user but 0 takes real root.
    pub fn command_as(&self, user: u32) -> Command {
        let mut unshare = command("unshare");
        unshare.arg("--root").arg(&self.0).args(["--setuid", &user.to_string(), "/sidecar-dns"]);
        unshare
    }
}
