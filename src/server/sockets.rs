//! Binding sockets, and sending replies on them.
//!
//! All have SO_REUSEPORT, so that workers can share an address and a new process can bind beside an old one.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};

use socket2::{Domain, Socket, Type};

use crate::metrics::Dropped;
use crate::sys::Ends;
use crate::{node, sys};

/// Holds a burst of a few thousand queries. The kernel caps it at `net.core.rmem_max` and `wmem_max`.
const UDP_BUFFER: usize = 4 << 20;
const BACKLOG: i32 = 1024;

/// Whether an interface must have the address that is bound.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Required,
    /// The address may be missing (IP_FREEBIND), as when its queries fall back to the cluster's DNS.
    Optional,
}

pub fn udp(address: SocketAddr, presence: Presence) -> io::Result<UdpSocket> {
    let socket = bind(address, Type::DGRAM, true, presence)?;
    socket.set_recv_buffer_size(UDP_BUFFER)?;
    socket.set_send_buffer_size(UDP_BUFFER)?;
    let socket = socket.into();
    sys::forbid_fragments(&socket);
    Ok(socket)
}

pub fn tcp(address: SocketAddr, presence: Presence) -> io::Result<TcpListener> {
    let socket = bind(address, Type::STREAM, true, presence)?;
    socket.set_nonblocking(true)?;
    // Accepted connections inherit this.
    socket.set_tcp_nodelay(true)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Fails if anything holds the address, even an SO_REUSEPORT socket, which would take a share of the queries.
pub fn ensure_free(address: SocketAddr, also_udp: bool) -> io::Result<()> {
    if also_udp {
        bind(address, Type::DGRAM, false, Presence::Optional)?;
    }
    bind(address, Type::STREAM, false, Presence::Optional).map(drop)
}

/// Fails if the address is held by a socket that cannot be shared through SO_REUSEPORT.
pub fn ensure_shareable(address: SocketAddr) -> io::Result<()> {
    // Tested with a TCP socket that never listens, since a bound UDP socket would take queries at once.
    bind(address, Type::STREAM, true, Presence::Optional).map(drop)
}

pub(super) fn send<'a>(socket: &UdpSocket, replies: impl IntoIterator<Item = (&'a [u8], Ends)>) {
    (0..sys::send_batch(socket, replies)).for_each(|_| Dropped::SendFailed.count());
}

fn bind(address: SocketAddr, kind: Type, shared: bool, presence: Presence) -> io::Result<Socket> {
    let socket = match Socket::new(Domain::for_address(address), kind, None) {
        // `::` stands for every address, also on a kernel without IPv6.
        Err(error)
            if address.ip() == Ipv6Addr::UNSPECIFIED
                && error.raw_os_error() == Some(libc::EAFNOSUPPORT) =>
        {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), kind, shared, presence);
        }
        result => result?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    if presence == Presence::Optional {
        // A sandbox may lack the option.
        let _ = socket.set_freebind_v4(true);
    }
    socket.set_reuse_port(shared)?;
    if kind != Type::DGRAM {
        socket.set_reuse_address(true)?;
    } else if address.ip().is_unspecified() {
        sys::report_destinations(&socket, address.is_ipv6())?;
    }
    match socket.bind(&address.into()) {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable && is_tentative(address) => {
            socket.set_freebind_v6(true)?;
            socket.bind(&address.into())?;
        }
        result => result?,
    }
    Ok(socket)
}

/// Whether a bind failed only because IPv6 duplicate address detection is still running for the address.
fn is_tentative(address: SocketAddr) -> bool {
    address.is_ipv6() && node::interface_with(address.ip()).is_some()
}
