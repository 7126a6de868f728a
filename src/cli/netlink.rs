//! The few rtnetlink(7) requests that `setup-node` makes.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, netdevice};

/// The size of `struct nlmsghdr`.
const HEADER: usize = 16;
const CREATE: libc::c_int = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

/// An interface's index.
#[derive(Clone, Copy)]
pub struct Link(u32);

pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> Result<Self> {
        // The default protocol is NETLINK_ROUTE, and the default peer is the kernel.
        net::socket(AddressFamily::NETLINK, SocketType::RAW, None).map(Self)
    }

    pub fn find_link(&self, name: &str) -> Result<Link> {
        netdevice::name_to_index(&self.0, name).map(Link)
    }

    /// Fails with `OPNOTSUPP` if the kernel has no interfaces of this kind.
    pub fn create_link(&self, name: &str, kind: &str) -> Result<()> {
        let name = attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes());
        let kind = attribute(libc::IFLA_INFO_KIND, kind.as_bytes());
        let body = [link_message(Link(0), 0), name, attribute(libc::IFLA_LINKINFO, &kind)];
        self.request(libc::RTM_NEWLINK, CREATE, &body.concat())
    }

    pub fn set_up(&self, link: Link) -> Result<()> {
        self.request(libc::RTM_SETLINK, 0, &link_message(link, libc::IFF_UP as u32))
    }

    pub fn delete_link(&self, link: Link) -> Result<()> {
        self.request(libc::RTM_DELLINK, 0, &link_message(link, 0))
    }

    pub fn add_address(&self, link: Link, address: IpAddr) -> Result<()> {
        self.request(libc::RTM_NEWADDR, CREATE, &address_message(link, address))
    }

    pub fn remove_address(&self, link: Link, address: IpAddr) -> Result<()> {
        self.request(libc::RTM_DELADDR, 0, &address_message(link, address))
    }

    /// Sends one request and waits for its acknowledgement.
    fn request(&self, kind: u16, flags: libc::c_int, body: &[u8]) -> Result<()> {
        let length = (HEADER + body.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let sequence_and_port = [0; 8];
        let message: [&[u8]; _] = [
            &length.to_ne_bytes(),
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &sequence_and_port,
            body,
        ];
        net::send(&self.0, &message.concat(), SendFlags::empty())?;

        // `struct nlmsgerr` begins with zero or a negated errno. The rest echoes the request.
        let mut reply = [0; HEADER + 4];
        let (received, _) = net::recv(&self.0, &mut reply, RecvFlags::empty())?;
        if received < reply.len() || reply[4..6] != (libc::NLMSG_ERROR as u16).to_ne_bytes() {
            return Err(Errno::PROTO);
        }
        let [.., a, b, c, d] = reply;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            code => Err(Errno::from_raw_os_error(-code)),
        }
    }
}

/// `struct ifinfomsg`, which sets `flags` and leaves the other flags alone.
fn link_message(link: Link, flags: u32) -> Vec<u8> {
    let (family_and_type, changed) = (0, flags);
    [family_and_type, link.0, flags, changed].map(u32::to_ne_bytes).concat()
}

/// `struct ifaddrmsg` and its attributes, for a single address.
fn address_message(link: Link, address: IpAddr) -> Vec<u8> {
    let (family, octets) = match address {
        IpAddr::V4(v4) => (libc::AF_INET, v4.octets().to_vec()),
        IpAddr::V6(v6) => (libc::AF_INET6, v6.octets().to_vec()),
    };
    let prefix_length = 8 * octets.len() as u8;
    // Duplicate detection would keep an IPv6 address from being bound for a second or two. Link
    // scope keeps IPv4 from choosing the address as the source of the node's other traffic.
    let fields = [family as u8, prefix_length, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_LINK];
    let local = attribute(libc::IFA_LOCAL, &octets);
    let peer = attribute(libc::IFA_ADDRESS, &octets);
    [&fields[..], &link.0.to_ne_bytes(), &local, &peer].concat()
}

/// `struct rtattr` and its value, padded to four bytes.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

#[cfg(test)]
mod tests {
    use testbed::namespace::isolated;
    use testbed::process::{command, run};

    use super::*;

    /// A bridge is made by the same request as a dummy, which some kernels lack.
    #[test]
    #[ignore = "needs namespaces"]
    fn creates_an_interface_of_the_kind_asked_for() {
        isolated(|| {
            let netlink = Netlink::open().unwrap();
            assert_eq!(netlink.create_link("made", "bridge"), Ok(()));
            assert!(run(command("ip").args(["link", "show", "type", "bridge"])).contains("made:"));
            assert_eq!(netlink.create_link("made", "bridge"), Err(Errno::EXIST));
            assert_eq!(netlink.create_link("other", "no-such-kind"), Err(Errno::OPNOTSUPP));
        });
    }
}
