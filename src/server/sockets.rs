//! Binding sockets.
//!
//! All have SO_REUSEPORT, so that workers can share an address and a new process can bind beside an old one.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use socket2::{Domain, Socket, Type};

use crate::sys;

/// Holds a burst of a few thousand queries. The kernel caps it at `net.core.rmem_max` and `wmem_max`.
const UDP_BUFFER: usize = 4 << 20;
const BACKLOG: i32 = 1024;

pub fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = bound(address, Type::DGRAM, true)?;
    socket.set_recv_buffer_size(UDP_BUFFER)?;
    socket.set_send_buffer_size(UDP_BUFFER)?;
    Ok(socket.into())
}

pub fn tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = bound(address, Type::STREAM.nonblocking(), true)?;
    // Accepted connections inherit this.
    socket.set_tcp_nodelay(true)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Fails if anything holds the address, even a socket that would share it and so take a part of our queries.
pub fn ensure_free(address: SocketAddr, also_udp: bool) -> io::Result<()> {
    if also_udp {
        bound(address, Type::DGRAM, false)?;
    }
    bound(address, Type::STREAM, false).map(drop)
}

fn bound(address: SocketAddr, kind: Type, shared: bool) -> io::Result<Socket> {
    let socket = match Socket::new(Domain::for_address(address), kind, None) {
        // `::` stands for every address, also on a kernel without IPv6.
        Err(error)
            if address.is_ipv6()
                && address.ip().is_unspecified()
                && error.raw_os_error() == Some(libc::EAFNOSUPPORT) =>
        {
            return bound((Ipv4Addr::UNSPECIFIED, address.port()).into(), kind, shared);
        }
        result => result?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_port(shared)?;
    if kind != Type::DGRAM {
        socket.set_reuse_address(true)?;
    } else if address.ip().is_unspecified() {
        sys::report_destinations(&socket, address.is_ipv6())?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}
