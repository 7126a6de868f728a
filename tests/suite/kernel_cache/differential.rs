//! The same queries through the kernel and past it, while sources change and entries expire.

use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::{Duration, Instant};

use rand::prelude::*;
use testbed::dns::{self, Message, RData, Record, RecordType};
use testbed::namespace::isolated;
use testbed::node::network::dns_address;
use testbed::pods::*;
use testbed::wait::PATIENCE;

use super::{LAG, start};

const DIRECTIVES: &str = "loadbalance
nsid node
any
rewrite name renamed.test alias.example.org
rewrite ttl mail.example.org 7
template IN TXT template.test {
    answer \"{{ .Name }} 9 IN TXT {{ .Name }}\"
}
dns64
file zone zone.test";

const NAMES: [&str; 17] = [
    API,
    "pool.k8s.local",
    "large.internal.demo.k8s.local",
    "none.k8s.local",
    "1.2.0.192.in-addr.arpa",
    "long.example.org",
    "short.example.org",
    "four.example.org",
    "alias.example.org",
    "mail.example.org",
    "text.example.org",
    "none.example.org",
    "renamed.test",
    "a.template.test",
    "www.zone.test",
    "out.zone.test",
    "elsewhere.test",
];

fn varied_query(random: &mut StdRng) -> Vec<u8> {
    use RecordType::{A, AAAA, ANY, MX, PTR, SOA, TXT};
    let mut name = NAMES.choose(random).unwrap().to_string();
    if random.random_bool(0.3) {
        name[..random.random_range(1..8)].make_ascii_uppercase();
    }
    let mut query =
        dns::query(&name, *[A, A, A, AAAA, AAAA, ANY, MX, PTR, SOA, TXT].choose(random).unwrap());
    query.metadata.recursion_desired = random.random_bool(0.9);
    query.metadata.authentic_data = random.random_bool(0.2);
    query.metadata.checking_disabled = random.random_bool(0.2);
    if random.random() {
        query = dns::with_edns(query, *[512, 1232, 4096].choose(random).unwrap(), random.random());
    }
    let mut packet = dns::encode(&query);
    let at = random.random_range(2..packet.len());
    match random.random_range(0..12) {
        0 | 1 => packet[at] ^= 1 << random.random_range(0..8),
        2 => packet.truncate(at),
        3 => packet.push(0),
        _ => {}
    }
    packet
}

/// A reply without what may differ, and the TTLs that were taken out.
fn split(reply: &[u8]) -> (String, Vec<u32>) {
    let Ok(mut message) = Message::from_vec(reply) else {
        return (format!("{reply:?}"), Vec::new());
    };
    // A set is shuffled before it is cut, so any of its addresses may be the ones that fit.
    if message.metadata.truncation {
        for record in &mut message.answers {
            match &mut record.data {
                RData::A(address) => *address = Ipv4Addr::UNSPECIFIED.into(),
                RData::AAAA(address) => *address = Ipv6Addr::UNSPECIFIED.into(),
                _ => {}
            }
        }
    }
    // Only neighbouring addresses may change places.
    let is_same_set =
        |a: &Record, b: &Record| a.name == b.name && a.record_type() == b.record_type();
    message
        .answers
        .chunk_by_mut(is_same_set)
        .for_each(|set| set.sort_by_key(|it| it.data.to_string()));
    let records =
        message.answers.iter_mut().chain(&mut message.authorities).chain(&mut message.additionals);
    let ttls = records.map(|record| std::mem::take(&mut record.ttl)).collect();
    (format!("{} bytes: {message:?}", reply.len()), ttls)
}

/// The server is asked before and after, since its data may change between any two queries.
fn compare(own: &UdpSocket, pod: &UdpSocket, packet: &[u8]) -> Result<(), String> {
    if packet.len() < 12 || packet[2] & 0x80 != 0 {
        // It gets no reply. One that came would be taken for the next query's, and have the wrong ID.
        pod.send(packet).unwrap();
        return Ok(());
    }
    let replies = [own, pod, own].map(|socket| exchange(socket, packet));
    assert_eq!(replies[1][..2], packet[..2]);
    let [before, (reply, ttls), after] = replies.map(|reply| split(&reply));
    let allows = |(served, most): &(String, Vec<u32>)| {
        *served == reply && ttls.iter().zip(most).all(|(ttl, most)| ttl <= most)
    };
    let difference = || format!("{packet:?}\n{reply} {ttls:?}\n{before:?}\n{after:?}");
    (allows(&before) || allows(&after)).then_some(()).ok_or_else(difference)
}

/// Only the names whose source changes may differ at all, and only for a moment.
fn recheck(
    own: &UdpSocket,
    pod: &UdpSocket,
    packet: &[u8],
    difference: String,
) -> Result<(), String> {
    if !difference.to_lowercase().contains(API) {
        return Err(difference);
    }
    std::thread::sleep(LAG);
    compare(own, pod, packet)
}

#[test]
#[ignore = "needs root namespaces clang coredns nft nsenter"]
fn a_pod_gets_what_the_server_would_have_sent() {
    isolated(|| {
        let node = start(&format!("{DIRECTIVES}\n{PLAIN}"));
        let sockets = LOCAL_IPS.map(|server| {
            (dns::udp_socket(dns_address(server), PATIENCE).unwrap(), client(&node.pod, server))
        });
        let mut random = StdRng::seed_from_u64(53);
        let mut packets = Vec::from_iter((0..500).map(|_| varied_query(&mut random)));
        let api = dns::encode(&query(API));
        let start = Instant::now();
        for round in 0.. {
            // Until the short TTLs have ended several times.
            if round >= 12 && start.elapsed() > Duration::from_secs(8) {
                break;
            }
            for (index, packet) in packets.iter_mut().enumerate() {
                // In the middle of a round, with no wait for the change to show.
                match (round % 6, index) {
                    (2, 250) => node
                        .server
                        .site
                        .files
                        .replace("hosts", hosts(&format!("192.0.2.{}", 10 + round % 90))),
                    (5, 250) => assert!(
                        node.server.control(&["flush", NAMES[5 + round / 6 % 4]]).status.success()
                    ),
                    _ => {}
                }
                random.fill(&mut packet[..2]);
                for (own, pod) in &sockets {
                    compare(own, pod, packet)
                        .or_else(|difference| recheck(own, pod, packet, difference))
                        .unwrap();
                }
                let (own, pod) = &sockets[index % 2];
                compare(own, pod, &api)
                    .or_else(|difference| recheck(own, pod, &api, difference))
                    .unwrap();
            }
            packets[round % 20 * 25..][..25].fill_with(|| varied_query(&mut random));
        }
        assert!(
            node.kernel_replies() > 2000,
            "only {} came from the kernel",
            node.kernel_replies()
        );
    });
}
