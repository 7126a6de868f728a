//! Checksums, and the packets that the program must leave alone.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use socket2::{Domain, Protocol, Socket, Type};
use testbed::dns;
use testbed::namespace::isolated;
use testbed::node::network::{dns_address, ip_each};
use testbed::node::pod::Pod;
use testbed::pods::*;
use testbed::process::run;

use super::start;

/// The kernel checks no sum that it has left to a network card, so each case makes it compute one.
#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter ethtool"]
fn checksums_are_right_with_and_without_offload() {
    isolated(|| {
        let node = start(&format!("loadbalance\n{PLAIN}"));
        let no_offload = |link| run(node.pod.command("ethtool").args(["-K", link, "tx", "off"]));
        let ask_all = |pod: &Pod| {
            for server in LOCAL_IPS {
                // Replies of odd and even size, with patched TTLs and addresses.
                for name in [API, "pool.k8s.local", "long.example.org", "alias.example.org"] {
                    assert!(
                        !node.ask_kernel(&client(pod, server), &query(name)).answers.is_empty()
                    );
                }
            }
        };

        // The pod forwards for this client, and finishes the sums of the replies that it sends on.
        ip_each(
            "netns add inner
            -netns veth0 link add inner up type veth peer eth0 netns inner
            -netns veth0 address add 198.51.100.1/24 dev inner
            -netns veth0 address add 2001:db8:2::1/64 dev inner nodad
            -netns inner link set eth0 up
            -netns inner address add 198.51.100.2/24 dev eth0
            -netns inner address add 2001:db8:2::2/64 dev eth0 nodad
            -netns inner route add default via 198.51.100.1
            -netns inner route add default via 2001:db8:2::1
            route add 198.51.100.0/24 via 203.0.113.2
            route add 2001:db8:2::/64 via 2001:db8:1::2",
        );
        node.pod.run(|| {
            for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
                std::fs::write(format!("/proc/sys/net/{setting}"), "1").unwrap();
            }
        });
        no_offload("inner");
        ask_all(&Pod::named("inner"));

        no_offload("eth0");
        ask_all(&node.pod);
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_packet_that_the_kernel_would_drop_is_not_answered() {
    isolated(|| {
        let node = start(PLAIN);
        for server in LOCAL_IPS {
            let socket = client(&node.pod, server);
            node.ask_kernel(&socket, &query(API));
            let (address, port) = (dns_address(server), socket.local_addr().unwrap().port());
            let open =
                move || Socket::new(Domain::for_address(address), Type::RAW, Some(Protocol::UDP));
            let raw = node.pod.run(open).unwrap();
            let payload = dns::encode(&query(API));
            let datagram = |length: usize, checksum: u16| {
                let header = [port, 53, length as u16, checksum].map(u16::to_be_bytes);
                [header.as_flattened(), &payload].concat()
            };
            // If no reply came to it, the next one is for the query that follows.
            let is_answered = |packet: &[u8]| {
                raw.send_to(packet, &SocketAddr::new(address.ip(), 0).into()).unwrap();
                let mut next = query(API);
                next.metadata.id = !dns::decode(&payload).metadata.id;
                let is_answered = ask(&socket, &next).metadata.id != next.metadata.id;
                assert!(!is_answered || dns::receive(&socket).is_ok());
                is_answered
            };
            let length = 8 + payload.len();
            assert_eq!(is_answered(&datagram(length, 0)), server == LOCAL_IP, "no checksum");
            assert!(!is_answered(&datagram(length, 0x1234)), "a wrong checksum");
            assert!(!is_answered(&datagram(length + 1, 0)), "a wrong length");
            if server == LOCAL_IP {
                raw.set_header_included_v4(true).unwrap();
                let to: Ipv4Addr = LOCAL_IP.parse().unwrap();
                let with_flags = |flags: u8| {
                    // The kernel fills in the length, the checksum and the source.
                    let header = [0x45, 0, 0, 0, 0, 1, flags, 0, 64, 17, 0, 0, 0, 0, 0, 0];
                    [&header[..], &to.octets(), &datagram(length, 0)].concat()
                };
                assert!(is_answered(&with_flags(0)), "a whole packet");
                assert!(!is_answered(&with_flags(0x20)), "a first fragment");
            }
        }
    });
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn the_same_bytes_to_another_port_address_or_protocol_pass() {
    isolated(|| {
        let node = start(PLAIN);
        node.ask_kernel(&client(&node.pod, LOCAL_IP), &query(API));
        let (before, packet) = (node.kernel_replies(), dns::encode(&query(API)));
        for address in [format!("{LOCAL_IP}:54"), "203.0.113.1:53".into()] {
            let other = UdpSocket::bind(&address).unwrap();
            other.set_read_timeout(Some(testbed::wait::PATIENCE)).unwrap();
            let sender = node.pod.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
            sender.send_to(&packet, &address).unwrap();
            assert_eq!(dns::receive(&other).unwrap(), packet);
        }
        let reply = node.pod.run(|| dns::tcp(dns_address(LOCAL_IP), &query(API)));
        assert_eq!(dns::answers(&reply), ["192.0.2.5"]);
        assert_eq!(node.kernel_replies(), before);
    });
}
