//! Private network, mount and process namespaces: no packet can leave, fixed ports are free, and
//! every process ends with the run.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use crate::process::{command, run};

pub(crate) const MARKER: &str = "TESTBED_ISOLATED";

/// Runs the calling test again inside new namespaces, where `body` then runs.
pub fn isolated(body: impl FnOnce()) {
    if is_isolated() {
        prepare();
        return body();
    }
    run_test(&current_test());
}

/// Runs a test of this program, by its full name, in new namespaces.
pub fn run_test(test: &str) {
    let output = run(isolated_self().args([test, "--exact", "--include-ignored"]));
    assert!(output.contains("1 passed"), "{test} did not run:\n{output}");
}

pub(crate) fn current_test() -> String {
    std::thread::current().name().expect("called on a test's own thread").to_owned()
}

pub fn is_isolated() -> bool {
    std::env::var_os(MARKER).is_some()
}

/// A command that starts this program again in new namespaces. It should then call [`prepare`].
pub fn isolated_self() -> Command {
    let mut unshare = command("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    unshare
        .args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .arg(std::env::current_exe().expect("this program's path"))
        .env(MARKER, "1");
    unshare
}

/// Brings loopback up and points the resolver at it.
pub fn prepare() {
    run(command("ip").args(["link", "set", "lo", "up"]));
    cover("/etc/resolv.conf", "nameserver 127.0.0.1\n");
}

/// Hides the machine's `/run/netns`, so that a server finds only the test's pods there.
pub(crate) fn make_namespace_folder_private() {
    assert!(is_isolated(), "this would change the machine's own mounts");
    static MOUNT: Once = Once::new();
    MOUNT.call_once(|| drop(run(command("mount").args(["-t", "tmpfs", "tmpfs", "/run"]))));
}

pub fn add_address(address: &str) {
    assert!(is_isolated(), "this would change the machine's own network");
    run(command("ip").args(["address", "add", address, "dev", "lo"]));
}

pub fn bind_mount(source: &Path, target: impl AsRef<Path>) {
    assert!(is_isolated(), "this would change the machine's own mounts");
    run(command("mount").arg("--bind").arg(source).arg(target.as_ref()));
}

/// Hides a file behind one with this content.
pub fn cover(target: &str, content: &str) {
    let mut file = tempfile::NamedTempFile::new().expect("create a file");
    file.write_all(content.as_bytes()).expect("write a file");
    // A mount whose source is unlinked cannot be mounted over, so lift any earlier cover.
    assert!(is_isolated(), "this would change the machine's own mounts");
    let _ = command("umount").arg(target).output();
    bind_mount(file.path(), target);
}
