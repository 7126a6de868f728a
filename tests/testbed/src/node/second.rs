//! A second node, with network and mount namespaces of its own. It shares the test's processes and cgroups.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::thread;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::addresses::{FIRST, SECOND, Stack};
use super::daemons::{self, Runtime};
use super::network::ip;
use super::{Setup, cgroup};
use crate::cluster::Cluster;
use crate::process::{Process, command, run};
use crate::scratch::Scratch;

/// What a node has at `/var/run`, where its container runtime keeps pods' network namespaces.
#[derive(Clone, Copy, Default)]
pub enum VarRun {
    /// A link to `/run`, as on most machines.
    #[default]
    Link,
    /// A file system of its own, as in k3d.
    Separate,
}

/// How the second node differs from the first. By default it does not.
#[derive(Clone, Copy, Default)]
pub struct SecondSetup {
    pub runtime: Runtime,
    pub var_run: VarRun,
}

pub struct SecondNode {
    _daemons: [Process; 3],
    namespaces: Namespaces,
    _files: Scratch,
}

impl SecondNode {
    /// `images` is an archive for its containerd.
    pub(super) fn start(cluster: &Cluster, setup: Setup, own: SecondSetup, images: &Path) -> Self {
        let (namespaces, files) = (Namespaces::create(), Scratch::default());
        connect(&namespaces, setup.stack);
        let daemons = namespaces.run(|| {
            mount_state_folders(own.var_run);
            if own.runtime == Runtime::Crun {
                cgroup::hide_hybrid();
            }
            let containerd = daemons::containerd(&files, &SECOND, setup, own.runtime);
            daemons::import(images);
            let [kubelet, kube_proxy] = daemons::agents(cluster, &SECOND, setup.stack);
            [kubelet, kube_proxy, containerd]
        });
        Self { _daemons: daemons, namespaces, _files: files }
    }

    /// The sockets, files and child processes of `work` are the second node's.
    #[track_caller]
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.namespaces.run(work)
    }
}

/// They last as long as this process, which only sleeps.
struct Namespaces(Process);

impl Namespaces {
    fn create() -> Self {
        let script = "echo ready; exec busybox sleep inf";
        let holder =
            Process::spawn(command("unshare").args(["--net", "--mount", "sh", "-c", script]));
        holder.wait_for_log("ready");
        Self(holder)
    }

    #[track_caller]
    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            // A thread that shares its root folder with others cannot change its mount namespace.
            #[allow(unsafe_code)]
            // SAFETY: only unsharing the table of descriptors is unsafe, and this leaves it shared.
            unsafe { unshare_unsafe(UnshareFlags::FS) }.expect("unshare the root folder");
            for (name, kind) in
                [("net", LinkNameSpaceType::Network), ("mnt", LinkNameSpaceType::Mount)]
            {
                let file = File::open(format!("/proc/{}/ns/{name}", self.0.pid()));
                move_into_link_name_space(file.expect("open a namespace").as_fd(), Some(kind))
                    .expect("enter the second node");
            }
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).expect("the work on the second node")
    }
}

/// Plugs the second node into the first one's uplink. The first is its router, and routes its pods' range to it.
fn connect(second: &Namespaces, stack: Stack) {
    ip(&format!("link add second up master uplink type veth peer uplink netns {}", second.0.pid()));
    second.run(|| {
        // Or neighbour discovery would wait for the link-local address.
        fs::write("/proc/sys/net/ipv6/conf/uplink/accept_dad", "0").expect("turn off DAD");
        ip("link set lo up");
        ip("link set uplink up");
    });
    for family in stack.all([0, 1]) {
        let (first, address) = (FIRST.address[family], SECOND.address[family]);
        ip(&format!("route add {address} dev uplink"));
        ip(&format!("route add {} via {address}", SECOND.pods[family]));
        second.run(|| {
            ip(&format!("address add {address} dev uplink"));
            ip(&format!("route add {first} dev uplink"));
            ip(&format!("route add default via {first}"));
        });
    }
}

/// The namespace began as a copy of the first node's.
fn mount_state_folders(var_run: VarRun) {
    run(command("umount").args(["--lazy", "/run", "/var/lib", "/var/log"]));
    daemons::mount_tmpfs("/run");
    daemons::mount_tmpfs("/var");
    for folder in ["/var/lib", "/var/log"] {
        fs::create_dir(folder).expect("create a folder");
    }
    match var_run {
        VarRun::Link => symlink("/run", "/var/run").expect("link /var/run"),
        VarRun::Separate => {
            fs::create_dir("/var/run").expect("create a folder");
            daemons::mount_tmpfs("/var/run");
        }
    }
    daemons::share_mounts();
}
