//! Datagrams in batches.
//!
//! nix's `sendmmsg` takes one control message for a whole batch, so it cannot give each reply its source.

use std::io;
use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, UdpSocket};
use std::os::fd::AsRawFd;
use std::ptr;

use rustix::net::sockopt::{Ipv4PathMtuDiscovery, set_ip_mtu_discover};

use crate::wire::MAX_DATAGRAM;

pub const BATCH: usize = 32;
/// One cache line more than is needed, or all packets of a batch would compete for the same set of lines.
const BUFFER_STRIDE: usize = MAX_DATAGRAM + 64;

/// The two ends of a datagram.
#[derive(Debug, Clone, Copy)]
pub struct Ends {
    pub peer: SocketAddr,
    /// The address that was asked. Known only on a socket with [`report_destinations`].
    pub local: Option<IpAddr>,
}

/// Makes a socket that is bound to every address tell which one each datagram was sent to.
pub fn report_destinations(socket: &impl AsRawFd, is_ipv6: bool) -> io::Result<()> {
    let (level, option) = if is_ipv6 {
        (libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)
    } else {
        (libc::IPPROTO_IP, libc::IP_PKTINFO)
    };
    // SAFETY: both options take an integer.
    unsafe { super::set_option::<libc::c_int>(socket, level, option, &1) }
}

#[repr(C)]
#[derive(Clone, Copy)]
union Address {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

#[repr(C)]
#[derive(Clone, Copy)]
union PacketInfo {
    v4: libc::in_pktinfo,
    v6: libc::in6_pktinfo,
}

/// Room for the only control message that is used, the packet info.
#[repr(C)]
#[derive(Clone, Copy)]
struct Control {
    header: libc::cmsghdr,
    info: PacketInfo,
}

// SAFETY: `CMSG_LEN` only does arithmetic.
const _: () = assert!(mem::offset_of!(Control, info) == unsafe { libc::CMSG_LEN(0) } as usize);

/// What a message header points to, apart from the data.
#[repr(C)]
#[derive(Clone, Copy)]
struct Envelope {
    address: Address,
    control: Control,
    data: libc::iovec,
}

impl Envelope {
    fn empty() -> Self {
        // SAFETY: every field is integers or raw pointers, for which zero is valid.
        unsafe { mem::zeroed() }
    }

    /// Valid for as long as `self` and the data stay where they are.
    fn header(&mut self, address_size: usize, control_size: usize) -> libc::mmsghdr {
        // SAFETY: as in `empty`. Some C libraries have private padding here, so a literal would not do.
        let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
        header.msg_hdr.msg_name = (&raw mut self.address).cast();
        header.msg_hdr.msg_namelen = address_size as _;
        header.msg_hdr.msg_iov = &raw mut self.data;
        header.msg_hdr.msg_iovlen = 1;
        if control_size > 0 {
            header.msg_hdr.msg_control = (&raw mut self.control).cast();
            header.msg_hdr.msg_controllen = control_size as _;
        }
        header
    }

    /// `self` must be empty.
    fn for_sending(&mut self, data: &[u8], ends: Ends) -> libc::mmsghdr {
        self.data = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
        let address_size = match ends.peer {
            SocketAddr::V4(peer) => {
                self.address.v4.sin_family = libc::AF_INET as _;
                self.address.v4.sin_port = peer.port().to_be();
                self.address.v4.sin_addr.s_addr = peer.ip().to_bits().to_be();
                size_of::<libc::sockaddr_in>()
            }
            SocketAddr::V6(peer) => {
                self.address.v6.sin6_family = libc::AF_INET6 as _;
                self.address.v6.sin6_port = peer.port().to_be();
                self.address.v6.sin6_addr.s6_addr = peer.ip().octets();
                self.address.v6.sin6_scope_id = peer.scope_id();
                size_of::<libc::sockaddr_in6>()
            }
        };
        let Control { header, info } = &mut self.control;
        let info_size = match ends.local {
            None => return self.header(address_size, 0),
            Some(IpAddr::V4(local)) => {
                (header.cmsg_level, header.cmsg_type) = (libc::IPPROTO_IP, libc::IP_PKTINFO);
                info.v4.ipi_spec_dst.s_addr = local.to_bits().to_be();
                size_of::<libc::in_pktinfo>()
            }
            Some(IpAddr::V6(local)) => {
                (header.cmsg_level, header.cmsg_type) = (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO);
                info.v6.ipi6_addr.s6_addr = local.octets();
                size_of::<libc::in6_pktinfo>()
            }
        };
        let control_size = mem::offset_of!(Control, info) + info_size;
        header.cmsg_len = control_size as _;
        self.header(address_size, control_size)
    }

    /// `None` for the empty message with which a socket that was shut down wakes its reader.
    fn ends(&self, header: &libc::msghdr) -> Option<Ends> {
        // SAFETY: the unions are zeroed at first and hold only integers, so any variant can be read.
        let (v4, v6, info_v4, info_v6) = unsafe {
            (self.address.v4, self.address.v6, self.control.info.v4, self.control.info.v6)
        };
        let peer = match i32::from(v4.sin_family) {
            _ if header.msg_namelen == 0 => return None,
            libc::AF_INET => SocketAddrV4::new(
                Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr)),
                u16::from_be(v4.sin_port),
            )
            .into(),
            libc::AF_INET6 => SocketAddrV6::new(
                v6.sin6_addr.s6_addr.into(),
                u16::from_be(v6.sin6_port),
                0,
                v6.sin6_scope_id,
            )
            .into(),
            _ => return None,
        };
        let local = match (self.control.header.cmsg_level, self.control.header.cmsg_type) {
            _ if header.msg_controllen == 0 => None,
            (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                Some(Ipv4Addr::from_bits(u32::from_be(info_v4.ipi_spec_dst.s_addr)).into())
            }
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                Some(Ipv6Addr::from(info_v6.ipi6_addr.s6_addr).into())
            }
            _ => None,
        };
        Some(Ends { peer, local })
    }
}

/// Buffers for one batch of received datagrams.
pub struct Inbox {
    buffers: Box<[u8]>,
    envelopes: Box<[Envelope]>,
    headers: Vec<libc::mmsghdr>,
}

impl Default for Inbox {
    fn default() -> Self {
        // Zeroed bytes come untouched from the kernel, so a quiet server never pays for most of them.
        let buffers = vec![0; BATCH * BUFFER_STRIDE].into();
        Self {
            buffers,
            envelopes: vec![Envelope::empty(); BATCH].into(),
            headers: Vec::with_capacity(BATCH),
        }
    }
}

impl Inbox {
    /// Blocks for one datagram, and takes what else is queued. `None` stands for the socket's shutdown.
    pub fn receive(
        &mut self,
        socket: &UdpSocket,
    ) -> io::Result<impl Iterator<Item = Option<(&[u8], Ends)>>> {
        self.headers.clear();
        self.headers.extend(
            self.buffers.chunks_exact_mut(BUFFER_STRIDE).zip(&mut self.envelopes).map(
                |(buffer, envelope)| {
                    envelope.data =
                        libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: MAX_DATAGRAM };
                    envelope.header(size_of::<Address>(), size_of::<Control>())
                },
            ),
        );
        let (headers, flags) = (self.headers.as_mut_ptr(), libc::MSG_WAITFORONE);
        // SAFETY: each of the BATCH headers points to an envelope and a buffer of the sizes that it states,
        // and `self` is borrowed for the whole call.
        let count = unsafe {
            libc::recvmmsg(socket.as_raw_fd(), headers, BATCH as _, flags as _, ptr::null_mut())
        };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        let messages = self.headers[..count]
            .iter()
            .zip(&self.envelopes)
            .zip(self.buffers.chunks_exact(BUFFER_STRIDE));
        Ok(messages.map(|((header, envelope), buffer)| {
            Some((&buffer[..header.msg_len as usize], envelope.ends(&header.msg_hdr)?))
        }))
    }
}

/// Sets Don't Fragment, which spares the kernel a keyed hash for each IPv4 packet's ID. [`send_batch`] undoes it at the
/// first datagram that needs fragments.
pub fn forbid_fragments(socket: &UdpSocket) {
    // A sandbox may lack the option.
    let _ = set_ip_mtu_discover(socket, Ipv4PathMtuDiscovery::DO);
}

/// Sends up to [`BATCH`] datagrams without blocking, and gives the number that could not be sent.
pub fn send_batch<'a>(
    socket: &UdpSocket,
    datagrams: impl IntoIterator<Item = (&'a [u8], Ends)>,
) -> usize {
    let mut envelopes = [MaybeUninit::<Envelope>::uninit(); BATCH];
    let mut headers = [MaybeUninit::<libc::mmsghdr>::uninit(); BATCH];
    let mut count = 0;
    for ((envelope, header), (data, ends)) in envelopes.iter_mut().zip(&mut headers).zip(datagrams)
    {
        header.write(envelope.write(Envelope::empty()).for_sending(data, ends));
        count += 1;
    }
    let (mut next, mut failed, mut allows_fragments) = (0, 0, false);
    while next < count {
        let rest = headers[next..count].as_mut_ptr().cast();
        // SAFETY: these headers were written above, and point to envelopes and data that outlive the call.
        let sent = unsafe {
            libc::sendmmsg(socket.as_raw_fd(), rest, (count - next) as _, libc::MSG_DONTWAIT as _)
        };
        if sent < 0
            && !allows_fragments
            && io::Error::last_os_error().raw_os_error() == Some(libc::EMSGSIZE)
        {
            allows_fragments = true;
            let _ = set_ip_mtu_discover(socket, Ipv4PathMtuDiscovery::WANT);
            continue;
        }
        // One unreachable client must not cost the others their replies.
        failed += usize::from(sent <= 0);
        next += sent.max(1) as usize;
    }
    failed
}
