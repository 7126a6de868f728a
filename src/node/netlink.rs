//! What the modules that use rtnetlink share.

use std::io;

use rtnetlink::Handle;
use rustix::net::{self, AddressFamily, SocketType, netdevice};

pub const LOOPBACK: &str = "lo";

/// The connection runs on the current runtime.
pub fn connect() -> io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

pub fn to_io(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(refusal) => refusal.to_io(),
        other => io::Error::other(other),
    }
}

/// An interface's index. Fails with `NODEV` if there is none of this name.
pub fn find_link(name: &str) -> io::Result<u32> {
    let any_socket = net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    Ok(netdevice::name_to_index(any_socket, name)?)
}
