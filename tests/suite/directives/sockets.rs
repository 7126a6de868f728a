//! `bind` and `multisocket`.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use testbed::dns::{self, RecordType};
use testbed::namespace::{add_address, isolated};
use testbed::net::unique_address;
use testbed::node::network::ip;
use testbed::process::{Process, Signal};
use testbed::sidecar::Site;
use testbed::wait::wait_until;

use super::INLINE_HOSTS;
use crate::site;

fn udp_sockets(address: SocketAddr) -> usize {
    let IpAddr::V4(ip) = address.ip() else { panic!("{address} is not IPv4") };
    let local = format!("{:08X}:{:04X}", u32::from_ne_bytes(ip.octets()), address.port());
    let table = std::fs::read_to_string("/proc/net/udp").unwrap();
    table.lines().filter(|line| line.split_whitespace().nth(1) == Some(&local)).count()
}

#[test]
fn multisocket_sets_the_number_of_sockets_and_a_reload_changes_it() {
    let directives = |count| format!("multisocket {count}\n{INLINE_HOSTS}");
    let server = site().start_block(&directives(5));
    for count in [5, 2, 3] {
        server.site.write_corefile(&Site::root_block(&directives(count)));
        server.process.signal(Signal::USR1);
        wait_until(&format!("{count} sockets"), || udp_sockets(server.site.dns) == count);
        // Each query has a port of its own, so every socket gets some.
        (0..50).for_each(|_| assert_eq!(server.addresses("a.k8s.local"), ["192.0.2.1"]));
    }
}

#[test]
fn a_reload_that_cannot_listen_leaves_the_number_of_sockets() {
    let block = |count| Site::root_block(&format!("multisocket {count}\n{INLINE_HOSTS}"));
    let server = site().start(&block(2));
    // Addresses are opened in order, so the first has got its new sockets when this one fails.
    let taken = TcpListener::bind(unique_address()).unwrap();
    let port = taken.local_addr().unwrap().port();
    assert!(port > server.site.dns.port());
    server.site.write_corefile(&format!("{}.:{port} {{\nbind $IP\n{INLINE_HOSTS}\n}}", block(5)));
    server.process.signal(Signal::USR1);
    server.process.wait_for_log(&format!("cannot listen on {}", taken.local_addr().unwrap()));
    wait_until("2 sockets", || udp_sockets(server.site.dns) == 2);
    (0..50).for_each(|_| assert_eq!(server.addresses("a.k8s.local"), ["192.0.2.1"]));
}

#[test]
fn only_multisocket_shares_a_port() {
    let first = site().start_block(INLINE_HOSTS);
    let mut refused = Process::spawn(&mut first.site.serve_command());
    assert_eq!(refused.wait_for_exit().code(), Some(1));
    assert!(refused.log().contains("add `multisocket`"), "{}", refused.log());

    let other_address = INLINE_HOSTS.replace("192.0.2.1", "192.0.2.2");
    first.site.write_corefile(&Site::root_block(&format!("multisocket\n{other_address}")));
    let _second = Process::spawn(&mut first.site.serve_command());
    first.wait_for_addresses("a.k8s.local", &["192.0.2.2"]);
    first.wait_for_addresses("a.k8s.local", &["192.0.2.1"]);
}

#[test]
#[ignore = "needs namespaces"]
fn bind_takes_addresses_and_interfaces() {
    isolated(|| {
        ["192.0.2.10", "192.0.2.11", "192.0.2.12"].into_iter().for_each(add_address);
        let at = |ip: &str| SocketAddr::new(ip.parse().unwrap(), 53);
        let mut site = site();
        site.dns = at("::1");
        let server = site.start(
            ". {\nbind lo {\nexcept 192.0.2.11 192.0.2.12\n}\nhosts absent {\n198.51.100.1 a\n}\n}\n\
             . {\nbind 192.0.2.11\nhosts absent {\n198.51.100.2 a\n}\n}",
        );
        server.process.wait_for_log(" serves ");
        for (ip, answer) in [
            ("127.0.0.1", "198.51.100.1"),
            ("::1", "198.51.100.1"),
            ("192.0.2.10", "198.51.100.1"),
            ("192.0.2.11", "198.51.100.2"),
        ] {
            for ask in [dns::udp, dns::tcp] {
                assert_eq!(dns::answers(&ask(at(ip), &dns::query("a", RecordType::A))), [answer]);
            }
        }
        assert!(
            !dns::is_answering(at("192.0.2.12")) && TcpStream::connect(at("192.0.2.12")).is_err()
        );
    });
}

#[test]
#[ignore = "needs namespaces"]
fn an_address_that_the_machine_lacks_is_an_error_with_its_line() {
    isolated(|| {
        let site = site();
        site.write_corefile(". {\nhosts\nbind 192.0.2.10\n}");
        let mut process = Process::spawn(&mut site.serve_command());
        assert_eq!(process.wait_for_exit().code(), Some(1));
        let log = process.log();
        assert!(
            log.contains("Corefile:3: cannot listen on 192.0.2.10:53")
                && log.contains("setup-node"),
            "{log}"
        );
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_reply_that_exceeds_the_mtu_goes_out_in_fragments() {
    isolated(|| {
        ip("link set lo mtu 1300");
        let site = site();
        let lines = (1..=100).map(|host| format!("192.0.2.{host} large.test\n"));
        site.files.write("hosts", lines.collect::<String>());
        // On every address, so that IPv4 goes through an IPv6 socket.
        let server = site.start(".:$PORT {\nhosts hosts\n}\n.:53 {\nbind $IP\nhosts hosts\n}");
        let query = dns::with_edns(dns::query("large.test", RecordType::A), 4096, false);
        for port in [server.site.dns.port(), 53] {
            assert_eq!(dns::udp((server.site.dns.ip(), port).into(), &query).answers.len(), 100);
        }
    });
}
