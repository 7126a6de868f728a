//! Loopback addresses that no other test uses, and reads that a signal does not end.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};

/// The IP is this process's own and the port lies below the ephemeral range, so nothing can take
/// the address between now and the moment a server binds it.
pub fn unique_address() -> SocketAddr {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(10_000);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let ip = Ipv4Addr::new(127, high + 1, middle, low);
    (ip, NEXT_PORT.fetch_add(1, Ordering::Relaxed)).into()
}

/// Repeats a call that a signal has interrupted. The kernel never does so for a socket with a timeout.
pub fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
