//! `bind`: the addresses to listen on.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Bind;

impl Directive for Bind {
    const NAME: &'static str = "bind";
    const REPEATS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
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
        if addresses.is_empty() {
            return Err(node.error("`except` leaves no address"));
        }
        for address in addresses {
            if block.bind.iter().all(|bound| bound.value != address) {
                block.bind.push(node.locate(address));
            }
        }
        Ok(Self)
    }
}

/// With port 0. They are socket addresses because a link-local one needs its interface.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directive::testing::*;

    fn bound(block: &BlockSettings) -> Vec<SocketAddr> {
        block.addresses(&block.keys[0]).iter().map(|address| address.value).collect()
    }

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("hosts", |it| bound(&it) == [address("[::]:53")]),
            ("bind 192.0.2.1 ::1\nbind ::1", |it| bound(&it) == ["192.0.2.1:53", "[::1]:53"].map(address)),
            ("bind 192.0.2.1 ::1 {\nexcept ::1\n}", |it| bound(&it) == [address("192.0.2.1:53")]),
            ("bind lo", |it| bound(&it).contains(&address("127.0.0.1:53"))),
            ("bind 192.0.2.1 __PILLAR__DNS__SERVER__", |it| bound(&it) == [address("192.0.2.1:53")]),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[
            ("bind", "is written `bind ADDRESS|INTERFACE...`"),
            ("bind nosuch0", "`nosuch0` is not an IP address, or an interface"),
            ("bind ::1 { except ::1 }", "`except` leaves no address"),
        ]);
        assert_option_errors("bind ::1", &[("exept ::2", "did you mean `except`?")]);
    }
}
