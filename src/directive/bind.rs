//! `bind`: the addresses to listen on.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::{BlockSettings, Directive};
use crate::cluster::ServiceName;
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
        node.each_option_named("except", problems, |option| {
            let (addresses, services) = places(option, "ADDRESS|INTERFACE...")?;
            if !services.is_empty() {
                return Err(option.error("`except` takes addresses and interfaces, not a Service"));
            }
            excepted.extend(addresses);
            Ok(())
        });
        let (mut addresses, services) =
            places(node, "ADDRESS|INTERFACE|service://NAMESPACE/NAME...")?;
        if !services.is_empty() && !excepted.is_empty() {
            return Err(
                node.error("`except` does not apply to a Service; give it a `bind` of its own")
            );
        }
        addresses.retain(|address| excepted.iter().all(|excepted| excepted.ip() != address.ip()));
        if addresses.is_empty() && services.is_empty() {
            return Err(node.error("`except` leaves no address"));
        }
        addresses.into_iter().for_each(|address| block.bind_to(node.locate(address)));
        for service in services {
            if block.bind_services.iter().all(|bound| bound.value != service) {
                block.bind_services.push(node.locate(service));
            }
        }
        Ok(Self)
    }
}

/// Parses addresses, interfaces and Services. An address is a `SocketAddr` with port 0, since a link-local one needs
/// its scope ID.
fn places(node: &Node, usage: &str) -> Result<(Vec<SocketAddr>, Vec<ServiceName>), Problem> {
    let (mut addresses, mut services) = (Vec::new(), Vec::new());
    for word in node.at_least_one(usage)? {
        if let Some(name) = word.strip_prefix(ServiceName::SCHEME) {
            services.push(name.parse::<ServiceName>().map_err(|it| node.error(it.to_string()))?);
            continue;
        }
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
    Ok((addresses, services))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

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
            ("bind service://a/b service://a/b", |it| bound(&it).is_empty() && it.bind_services.len() == 1),
            ("bind lo", |it| bound(&it).contains(&address("127.0.0.1:53"))),
            ("bind 192.0.2.1 __PILLAR__DNS__SERVER__", |it| bound(&it) == [address("192.0.2.1:53")]),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[
            ("bind", "is written `bind ADDRESS|INTERFACE|service://NAMESPACE/NAME...`"),
            ("bind service://kube-dns", "`kube-dns` is not a Service's NAMESPACE/NAME"),
            ("bind service://a/b:53", "`b:53` is not a Kubernetes name"),
            ("bind service://a/b { except ::1 }", "`except` does not apply to a Service"),
            ("bind ::1 { except service://a/b }", "not a Service"),
            ("bind nosuch0", "`nosuch0` is not an IP address, or an interface"),
            ("bind ::1 { except ::1 }", "`except` leaves no address"),
        ]);
        assert_option_errors("bind ::1", &[("exept ::2", "did you mean `except`?")]);
    }
}
