//! What the modules that use rtnetlink share.

use std::io;

use rtnetlink::Handle;
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket};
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

/// Tells that something has changed, but not what. So the loss of some messages does not matter.
pub struct ChangeSignal(TokioSocket);

impl ChangeSignal {
    pub fn subscribe(groups: libc::c_int) -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
        socket.socket_mut().bind(&SocketAddr::new(0, groups as u32))?;
        socket.socket_ref().set_no_enobufs(true)?;
        Ok(Self(socket))
    }

    pub async fn next(&self) -> io::Result<()> {
        self.0.recv_from_full().await?;
        while self.0.socket_ref().recv_from_full().is_ok() {}
        Ok(())
    }
}
