//! A pod's network namespace, to run programs and threads in.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::{self, JoinHandle};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::network::{ip, ip_batch};
use crate::namespace::{bind_mount, make_namespace_folder_private};
use crate::process::{command, find_program, run};
use crate::wait::wait_until;

#[derive(Clone)]
pub struct Pod {
    namespace: PathBuf,
}

impl Pod {
    /// One that `ip netns add` made.
    pub fn named(name: &str) -> Self {
        Self { namespace: format!("/run/netns/{name}").into() }
    }

    /// A new one at 203.0.113.HOST and 2001:db8:1::HOST, routed over a veth whose other end is `interface`.
    pub fn behind_veth(interface: &str, host: u8) -> Self {
        make_namespace_folder_private();
        let (v4, v6) = (format!("203.0.113.{host}"), format!("2001:db8:1::{host}"));
        let on_the_node = format!(
            "netns add {interface}
            link add {interface} up type veth peer eth0 netns {interface}
            address add 203.0.113.1 peer {v4} dev {interface}
            address add fe80::1/64 dev {interface} nodad
            route add {v6} dev {interface}"
        );
        let in_the_pod = format!(
            "link set eth0 up
            address add {v4} peer 203.0.113.1 dev eth0
            address add {v6} dev eth0 nodad
            route add default via 203.0.113.1
            route add default via fe80::1 dev eth0"
        );
        // A process for each step would take far longer than a network plugin does.
        let pod = Self::named(interface);
        ip_batch(&on_the_node);
        pod.run(|| ip_batch(&in_the_pod));
        // Until the kernel has seen the carrier, an end drops packets, and ARP asks again only after a second.
        for end in [format!("link show {interface}"), format!("-netns {interface} link show eth0")]
        {
            wait_until("the veth's carrier", || ip(&end).contains("state UP"));
        }
        pod
    }

    /// Moves it out of the folder of namespaces, so that no server attaches its program there.
    pub fn unlisted(self) -> Self {
        let name = self.namespace.file_name().expect("a named pod");
        let namespace = PathBuf::from("/run").join(name);
        File::create(&namespace).expect("make a mount point");
        bind_mount(&self.namespace, &namespace);
        run(command("ip").args(["netns", "delete"]).arg(name));
        Self { namespace }
    }

    /// The one that a process is in.
    pub fn of_process(pid: u32) -> Self {
        Self { namespace: format!("/proc/{pid}/ns/net").into() }
    }

    pub fn namespace(&self) -> &Path {
        &self.namespace
    }

    /// One of this machine's programs, in the pod's network.
    pub fn command(&self, program: &str) -> Command {
        let program = find_program(program).unwrap_or_else(|| panic!("{program} is not on PATH"));
        let mut nsenter = command("nsenter");
        nsenter.arg(format!("--net={}", self.namespace.display())).arg(program);
        nsenter
    }

    /// A thread whose sockets are the pod's.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        thread::spawn(self.entering(work))
    }

    #[track_caller]
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(self.entering(work)).join()).expect("the work in a pod")
    }

    fn entering<T, F: FnOnce() -> T>(&self, work: F) -> impl FnOnce() -> T + use<T, F> {
        let namespace = File::open(&self.namespace).expect("open a pod's namespace");
        move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                .expect("enter a pod's namespace");
            work()
        }
    }
}
