//! The system calls that no safe crate offers in the form needed. This is the only `unsafe` code.
#![allow(unsafe_code)]

pub mod bpf;
mod datagrams;
mod memory;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

pub use datagrams::{BATCH, Ends, Inbox, forbid_fragments, report_destinations, send_batch};
pub use memory::{prefer_huge_pages, trim_heap, tune_allocator, unmap_used_code};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Lets the current runtime tell when `descriptor` can be read.
pub fn watch_for_input(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, and no caller replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

/// Sends all new connections of an SO_REUSEPORT group to its second oldest listener, whenever it has one.
pub fn prefer_second_listener(listener: &impl AsRawFd) -> io::Result<()> {
    let mut answer =
        libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: 1 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut answer };
    // SAFETY: the option takes a program, and its one instruction outlives the call.
    unsafe { set_option(listener, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program) }
}

/// # Safety
///
/// `value` has the type that the option takes, and its pointers are valid.
unsafe fn set_option<T>(
    socket: &impl AsRawFd,
    level: libc::c_int,
    option: libc::c_int,
    value: &T,
) -> io::Result<()> {
    let (pointer, length) = (ptr::from_ref(value).cast(), size_of::<T>() as _);
    // SAFETY: the pointer and length describe `value`, which outlives the call.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, length) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// For a child that must outlast the signals that its whole process group gets.
pub fn ignore_signals() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
