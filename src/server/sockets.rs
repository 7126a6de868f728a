//! Binding sockets.
//!
//! All have SO_REUSEPORT, so that workers can share an address and a new process can bind beside an old one.

use std::io;
use std::iter::repeat_n;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};

use crate::{node, sys};

/// Holds a burst of a few thousand queries. The kernel caps it at `net.core.rmem_max` and `wmem_max`.
const UDP_BUFFER: usize = 4 << 20;
const BACKLOG: i32 = 1024;
/// The transparent sockets of each family that reloads may use, for more addresses or workers.
const SPARE_TCP: usize = 8;
const SPARE_UDP: usize = 64;
/// Above the descriptors that a busy server has open.
const HIGH_DESCRIPTOR: u64 = 8192;

pub fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
    serve_udp(unbound(address, Type::DGRAM)?)
}

pub fn tcp(address: SocketAddr) -> io::Result<TcpListener> {
    serve_tcp(unbound(address, Type::STREAM)?)
}

/// Fails if anything holds the address, even a socket that would share it and so take a part of our queries.
pub fn ensure_free(address: SocketAddr, also_udp: bool) -> io::Result<()> {
    if also_udp {
        unbound(address, Type::DGRAM)?.trial_bind(false)?;
    }
    unbound(address, Type::STREAM)?.trial_bind(false)
}

/// Fails if the address is held by a server that will not share it with us.
pub fn ensure_shareable(address: SocketAddr) -> io::Result<()> {
    // A UDP socket would take queries at once. This one never listens.
    unbound(address, Type::STREAM)?.trial_bind(true)
}

/// Sockets with IP_TRANSPARENT, which the packet rules know as ours, and which may bind an address
/// that is on no interface. Setting it takes a capability, so they are made ahead, and bound later.
pub struct TransparentSockets(Vec<Unbound>);

impl TransparentSockets {
    /// Enough for these addresses, each with its number of UDP workers, and spares for reloads.
    pub fn reserve(workers: &[(SocketAddr, usize)]) -> io::Result<Self> {
        let mut sockets = Vec::new();
        let mut add = |address, tcp, udp| {
            repeat_n(Type::STREAM, tcp).chain(repeat_n(Type::DGRAM, udp)).try_for_each(|kind| {
                let unbound = unbound(address, kind)?;
                match unbound.address {
                    SocketAddr::V4(_) => unbound.socket.set_ip_transparent_v4(true)?,
                    SocketAddr::V6(_) => unbound.socket.set_ip_transparent_v6(true)?,
                }
                sockets.push(unbound);
                io::Result::Ok(())
            })
        };
        for &(address, workers) in workers {
            add(address, 1, workers)?;
        }
        for is_ipv4 in [true, false] {
            if let Some(&(address, _)) = workers.iter().find(|each| each.0.is_ipv4() == is_ipv4) {
                add(address, SPARE_TCP, SPARE_UDP)?;
            }
        }
        Ok(Self(sockets))
    }

    pub fn udp(&mut self, address: SocketAddr) -> io::Result<UdpSocket> {
        serve_udp(self.take(address, Type::DGRAM)?)
    }

    pub fn tcp(&mut self, address: SocketAddr) -> io::Result<TcpListener> {
        serve_tcp(self.take(address, Type::STREAM)?)
    }

    fn take(&mut self, address: SocketAddr, kind: Type) -> io::Result<Unbound> {
        // If the address cannot be bound, this says so without using up a socket.
        let trial = unbound(address, Type::STREAM)?;
        let address = trial.address;
        trial.trial_bind(true)?;
        let fits =
            |each: &Unbound| each.kind == kind && each.address.is_ipv4() == address.is_ipv4();
        match self.0.iter().position(fits) {
            Some(index) => {
                let socket = with_high_descriptor(self.0.swap_remove(index).socket)?;
                Ok(Unbound { socket, kind, address })
            }
            None => Err(io::Error::other("with --intercept, this change takes a restart")),
        }
    }
}

/// A killed process's files are closed from the highest down, and until its sockets are, they take
/// queries. Closing inotify, or one link of the kernel cache, takes milliseconds.
fn with_high_descriptor(socket: Socket) -> io::Result<Socket> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Ok(fcntl_dupfd_cloexec(socket, HIGH_DESCRIPTOR.min(limit / 2) as i32)?.into())
}

fn serve_udp(unbound: Unbound) -> io::Result<UdpSocket> {
    let socket = unbound.bind(true)?;
    socket.set_recv_buffer_size(UDP_BUFFER)?;
    socket.set_send_buffer_size(UDP_BUFFER)?;
    let socket = socket.into();
    sys::forbid_fragments(&socket);
    Ok(socket)
}

fn serve_tcp(unbound: Unbound) -> io::Result<TcpListener> {
    let socket = unbound.bind(true)?;
    socket.set_nonblocking(true)?;
    // Accepted connections inherit this.
    socket.set_tcp_nodelay(true)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

struct Unbound {
    socket: Socket,
    kind: Type,
    address: SocketAddr,
}

fn unbound(address: SocketAddr, kind: Type) -> io::Result<Unbound> {
    match Socket::new(Domain::for_address(address), kind, None) {
        // `::` stands for every address, also on a kernel without IPv6.
        Err(error)
            if address.is_ipv6()
                && address.ip().is_unspecified()
                && error.raw_os_error() == Some(libc::EAFNOSUPPORT) =>
        {
            unbound((Ipv4Addr::UNSPECIFIED, address.port()).into(), kind)
        }
        result => Ok(Unbound { socket: result?, kind, address }),
    }
}

impl Unbound {
    fn bind(self, shared: bool) -> io::Result<Socket> {
        let Self { socket, kind, address } = self;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_port(shared)?;
        if kind != Type::DGRAM {
            socket.set_reuse_address(true)?;
        } else if address.ip().is_unspecified() {
            sys::report_destinations(&socket, address.is_ipv6())?;
        }
        match socket.bind(&address.into()) {
            Err(error)
                if error.kind() == io::ErrorKind::AddrNotAvailable && is_tentative(address) =>
            {
                socket.set_freebind_v6(true)?;
                socket.bind(&address.into())?;
            }
            result => result?,
        }
        Ok(socket)
    }

    /// Whether an interface has the address is not tried: a transparent socket does not need that.
    fn trial_bind(self, shared: bool) -> io::Result<()> {
        // A sandbox may lack the option.
        let _ = self.socket.set_freebind_v4(true);
        self.bind(shared).map(drop)
    }
}

/// For an address that cannot be bound: an interface has it, but is still checking for a duplicate.
fn is_tentative(address: SocketAddr) -> bool {
    address.is_ipv6() && node::interface_with(address.ip()).is_some()
}
