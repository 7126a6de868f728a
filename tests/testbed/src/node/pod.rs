//! A pod's network namespace, to run programs and threads in.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::thread::{self, JoinHandle};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::process::{command, find_program};

#[derive(Clone)]
pub struct Pod {
    namespace: PathBuf,
}

impl Pod {
    /// One that `ip netns add` made.
    pub fn named(name: &str) -> Self {
        Self { namespace: format!("/run/netns/{name}").into() }
    }

    /// The one that a process is in.
    pub fn of_process(pid: u32) -> Self {
        Self { namespace: format!("/proc/{pid}/ns/net").into() }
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
        let namespace = File::open(&self.namespace).expect("open a pod's namespace");
        thread::spawn(move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                .expect("enter a pod's namespace");
            work()
        })
    }

    #[track_caller]
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.spawn(work).join().expect("the work in a pod")
    }
}
