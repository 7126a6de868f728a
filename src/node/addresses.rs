//! The server's addresses: on a dummy interface, or on `lo` where the kernel has no dummies.

use std::io;
use std::net::IpAddr;

use futures_util::TryStreamExt;
use rtnetlink::packet_route::address::{AddressHeaderFlags, AddressScope};
use rtnetlink::packet_route::link::InfoKind;
use rtnetlink::{AddressAddRequest, Handle, LinkMessageBuilder, LinkUnspec};
use rustix::io::Errno;

use super::error::{cannot, changed};
use super::netlink::{LOOPBACK, find_link, to_io};
use super::{Error, Family};

const INTERFACE: &str = "sidecar-dns";

pub struct NodeAddresses {
    netlink: Handle,
    /// Set if the kernel has no dummy driver. It is remembered, because each request would make the kernel look for the
    /// module.
    lacks_dummies: bool,
}

impl NodeAddresses {
    pub fn new(netlink: Handle) -> Self {
        Self { netlink, lacks_dummies: false }
    }

    /// The name of the interface for the server's addresses. It is created if need be.
    pub async fn interface(&mut self) -> Result<&'static str, Error> {
        if !self.lacks_dummies && find_link(INTERFACE).is_err() {
            match self.create_link(INTERFACE, InfoKind::Dummy).await {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) => {
                    self.lacks_dummies = true;
                }
                result => {
                    changed(result, &[Errno::EXIST])
                        .map_err(cannot(format!("create the interface {INTERFACE}")))?;
                }
            }
        }
        Ok(if self.lacks_dummies { LOOPBACK } else { INTERFACE })
    }

    async fn create_link(&self, name: &str, kind: InfoKind) -> io::Result<()> {
        let link = LinkMessageBuilder::<LinkUnspec>::new_with_info_kind(kind).name(name);
        self.netlink.link().add(link.build()).execute().await.map_err(to_io)
    }

    /// Adds the address, and returns whether it was missing.
    pub async fn add(&self, interface: &str, address: IpAddr) -> Result<bool, Error> {
        let adding = async {
            let link = find_link(interface)?;
            let up = LinkUnspec::new_with_index(link).up().build();
            self.netlink.link().set(up).execute().await.map_err(to_io)?;
            let mut present = self
                .netlink
                .address()
                .get()
                .set_link_index_filter(link)
                .set_address_filter(address)
                .execute();
            while let Some(old) = present.try_next().await.map_err(to_io)? {
                // The kernel cannot change a scope in place.
                if address.is_ipv4() && old.header.scope != AddressScope::Universe {
                    self.netlink.address().del(old).execute().await.map_err(to_io)?;
                }
            }
            changed(self.request(link, address).execute().await.map_err(to_io), &[Errno::EXIST])
        };
        adding.await.map_err(cannot(format!("add {address} to {interface}")))
    }

    fn request(&self, link: u32, address: IpAddr) -> AddressAddRequest {
        let prefix_length = 8 * Family::of(address).address_bytes();
        let mut request = self.netlink.address().add(link, address, prefix_length);
        let header = &mut request.message_mut().header;
        // Duplicate address detection would keep an IPv6 address from being used for a second or two.
        header.flags = AddressHeaderFlags::Nodad;
        // With a narrower scope, Cilium's masquerading drops the replies.
        header.scope = AddressScope::Universe;
        request
    }

    /// Removes the address, and returns the interfaces that had it.
    pub async fn remove(&self, address: IpAddr) -> Result<Vec<&'static str>, Error> {
        let mut holders = Vec::new();
        for interface in [INTERFACE, LOOPBACK] {
            let Ok(link) = find_link(interface) else { continue };
            let message = self.request(link, address).message_mut().clone();
            let result = self.netlink.address().del(message).execute().await.map_err(to_io);
            if changed(result, &[Errno::NODEV, Errno::ADDRNOTAVAIL])
                .map_err(cannot(format!("remove {address}")))?
            {
                holders.push(interface);
            }
        }
        Ok(holders)
    }

    /// Gives the interface's name if it was deleted.
    pub async fn delete_interface_if_unused(&self) -> Result<Option<&'static str>, Error> {
        let in_use = !on_our_interface()?.is_empty();
        let Some(link) = find_link(INTERFACE).ok().filter(|_| !in_use) else { return Ok(None) };
        let result = self.netlink.link().del(link).execute().await.map_err(to_io);
        result.map_err(cannot(format!("delete {INTERFACE}")))?;
        Ok(Some(INTERFACE))
    }
}

pub fn on_our_interface() -> Result<Vec<IpAddr>, Error> {
    let addresses = if_addrs::get_if_addrs().map_err(cannot("list the node's addresses"))?;
    let ours = addresses.iter().filter(|each| each.name == INTERFACE).map(|each| each.ip());
    // The kernel gives every interface an IPv6 link-local address of its own accord.
    Ok(ours.filter(|ip| !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())).collect())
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
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
            runtime.unwrap().block_on(async {
                let addresses = NodeAddresses::new(crate::node::netlink::connect().unwrap());
                let create = async |name, kind| {
                    let result = addresses.create_link(name, kind).await;
                    result.map_err(|error| Errno::from_io_error(&error).unwrap())
                };
                assert_eq!(create("made", InfoKind::Bridge).await, Ok(()));
                let bridges = run(command("ip").args(["link", "show", "type", "bridge"]));
                assert!(bridges.contains("made:"));
                assert_eq!(create("made", InfoKind::Bridge).await, Err(Errno::EXIST));
                let unknown = InfoKind::Other("no-such-kind".into());
                assert_eq!(create("other", unknown).await, Err(Errno::OPNOTSUPP));
            });
        });
    }
}
