//! A subtree of cgroups that the node takes for the whole hierarchy.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::namespace::{bind_mount, current_test};
use crate::process::{command, find_program, run};
use crate::wait::wait_until;

const NAMESPACE: &str = "/run/cgroup-namespace";

struct Hierarchy {
    mount: PathBuf,
    subtree: PathBuf,
}

/// Each test has its own subtrees, so that their nodes can run side by side.
pub fn name() -> String {
    format!("sidecar-dns-{}", current_test().replace("::", "-"))
}

/// Version 1 has a mount for each controller, and our subtrees go below the cgroups that we are in.
/// Version 2 has one, and delegates nothing below a cgroup with processes, so ours goes at the top.
fn hierarchies() -> Vec<Hierarchy> {
    let top = Path::new("/sys/fs/cgroup");
    if is_unified() {
        return vec![Hierarchy { mount: top.into(), subtree: top.join(name()) }];
    }
    let memberships = fs::read_to_string("/proc/self/cgroup").expect("read our cgroups");
    let hierarchies = memberships.lines().filter_map(|line| {
        let (controllers, current) = line.split_once(':')?.1.split_once(":/")?;
        let folder = controllers.trim_start_matches("name=");
        let mount = top.join(if folder.is_empty() { "unified" } else { folder });
        mount.is_dir().then(|| Hierarchy { subtree: mount.join(current).join(name()), mount })
    });
    hierarchies.collect()
}

fn is_unified() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// Held outside the namespaces, because a cgroup can be removed only after its last process.
pub struct Subtrees(Vec<PathBuf>);

impl Subtrees {
    pub fn create() -> Self {
        let subtrees = Self(hierarchies().into_iter().map(|each| each.subtree).collect());
        for subtree in &subtrees.0 {
            // A run that was interrupted leaves its empty cgroups.
            remove(subtree);
            fs::create_dir(subtree).expect("create a cgroup");
            // In version 1, a new cpuset has no CPUs and takes no processes.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if let Ok(inherited) = fs::read(subtree.with_file_name(file)) {
                    write(&subtree.join(file), inherited);
                }
            }
        }
        subtrees
    }
}

impl Drop for Subtrees {
    fn drop(&mut self) {
        wait_until("the node's cgroups to empty", || self.0.iter().all(|subtree| remove(subtree)));
    }
}

/// Whether the cgroup is gone.
fn remove(cgroup: &Path) -> bool {
    let Ok(entries) = fs::read_dir(cgroup) else { return true };
    for child in entries.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()) {
        remove(&child);
    }
    fs::remove_dir(cgroup).is_ok()
}

/// Moves this process into the subtrees, and hides the rest of each hierarchy.
pub fn enter() {
    for Hierarchy { mount, subtree } in hierarchies() {
        write(&subtree.join("cgroup.procs"), "0");
        bind_mount(&subtree, mount);
    }
    write(Path::new(NAMESPACE), "");
    run(command("unshare").args([&format!("--cgroup={NAMESPACE}"), "true"]));
    if is_unified() {
        fs::create_dir("/sys/fs/cgroup/daemons").expect("create a cgroup");
        write(Path::new("/sys/fs/cgroup/daemons/cgroup.procs"), "0");
    } else if Path::new("/sys/fs/cgroup/cpu/cpu.shares").exists() {
        // By default, all pods together would get as much CPU as one thread of a daemon or of the test.
        fs::create_dir("/sys/fs/cgroup/cpu/k8s.io").expect("create a cgroup");
        write(Path::new("/sys/fs/cgroup/cpu/k8s.io/cpu.shares"), "16384");
    }
}

/// A command to which the subtrees are the root cgroups.
pub fn confined(program: &str) -> Command {
    let mut nsenter = command("nsenter");
    let program = find_program(program).unwrap_or_else(|| panic!("{program} is not on PATH"));
    // By way of the main thread, because a second node has a /run of its own.
    nsenter.arg(format!("--cgroup=/proc/{}/root{NAMESPACE}", std::process::id())).arg(program);
    nsenter
}

/// Leaves only version 1 where both versions are mounted, because crun refuses that mixture.
pub fn hide_hybrid() {
    let unified = Path::new("/sys/fs/cgroup/unified");
    while unified.join("cgroup.controllers").exists() {
        run(command("umount").arg("--lazy").arg(unified));
    }
}

fn write(path: &Path, content: impl AsRef<[u8]>) {
    fs::write(path, content).unwrap_or_else(|error| panic!("write {}: {error}", path.display()));
}
