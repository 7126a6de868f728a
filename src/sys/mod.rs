//! The system calls that no safe crate offers as we need them. This is the only `unsafe` code.
#![allow(unsafe_code)]

pub mod bpf;
mod datagrams;
mod memory;

use std::io;
use std::os::fd::OwnedFd;

pub use datagrams::{BATCH, Ends, Inbox, forbid_fragments, report_destinations, send_batch};
pub use memory::{prefer_huge_pages, trim_heap, tune_allocator, unmap_used_code};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Lets the current runtime tell when `descriptor` can be read.
pub fn watch_for_input(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, and no caller replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

/// For a child that must outlast the signals that its whole process group gets.
pub fn ignore_signals() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
