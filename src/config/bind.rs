//! The `bind` directive.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::syntax::Node;
use super::{Problem, Problems};

/// The addresses, with port 0. They are socket addresses because a link-local one needs its interface.
pub(super) fn parse(node: &Node, problems: &mut Problems) -> Result<Vec<SocketAddr>, Problem> {
    let mut excepted = Vec::new();
    node.each_option(problems, |option| {
        if option.name() != "except" {
            return Err(node.unknown_option(option, &["except"]));
        }
        excepted.extend(addresses(option)?);
        Ok(())
    });
    let mut addresses = addresses(node)?;
    addresses.retain(|address| excepted.iter().all(|excepted| excepted.ip() != address.ip()));
    if addresses.is_empty() { Err(node.error("`except` leaves no address")) } else { Ok(addresses) }
}

fn addresses(node: &Node) -> Result<Vec<SocketAddr>, Problem> {
    let mut addresses = Vec::new();
    for word in node.at_least_one("ADDRESS|INTERFACE...")? {
        if let Ok(ip) = word.parse::<IpAddr>() {
            addresses.push(SocketAddr::new(ip, 0));
            continue;
        }
        let mut interfaces = if_addrs::get_if_addrs()
            .map_err(|error| node.error(format!("cannot list interfaces: {error}")))?;
        interfaces.retain(|interface| interface.name == word);
        if interfaces.is_empty() {
            return Err(
                node.error(format!("`{word}` is not an IP address, or an interface that has one"))
            );
        }
        addresses.extend(interfaces.iter().map(|interface| match interface.ip() {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, 0, 0, interface.index.unwrap_or(0)).into()
            }
            ip => SocketAddr::new(ip, 0),
        }));
    }
    Ok(addresses)
}
