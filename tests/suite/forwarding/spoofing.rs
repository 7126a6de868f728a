//! Forged and broken replies (RFC 5452).

use std::collections::HashSet;
use std::net::UdpSocket;

use testbed::dns::{self, DNSClass, Message, RecordType, ResponseCode};
use testbed::scripted::Scripted;

use super::{answer_with, code, forward, host, serve};

#[test]
fn a_reply_with_the_wrong_id_question_or_source_is_ignored() {
    let upstream = Scripted::start(|exchange| {
        let forgeries: [fn(&mut Message); 5] = [
            |reply| reply.metadata.id ^= 1,
            |reply| reply.queries[0].name = dns::fqdn("b.example"),
            |reply| reply.queries[0].query_type = RecordType::AAAA,
            |reply| reply.queries[0].query_class = DNSClass::CH,
            |reply| reply.queries.clear(),
        ];
        let forged = exchange.address_reply(host(66), 60);
        for forge in forgeries {
            let mut reply = forged.clone();
            forge(&mut reply);
            exchange.send(&reply);
        }
        UdpSocket::bind("127.0.0.1:0")
            .unwrap()
            .send_to(&dns::encode(&forged), exchange.peer)
            .unwrap();
        exchange.send(&exchange.address_reply(host(1), 60));
    });
    let server = serve(&format!("cache\n{}", forward(&[upstream.address], "")));
    for _ in 0..2 {
        assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    }
    assert_eq!(server.metric("sidecar_dns_dropped_packets_total", &["unexpected_reply"]), 5.0);
    upstream.set_script(answer_with(2, 60));
    assert_eq!(server.addresses("b.example"), ["198.51.100.2"]);
}

#[test]
fn ids_and_ports_cannot_be_foreseen() {
    let upstream = Scripted::constant(host(1));
    let server = serve(&forward(&[upstream.address], ""));
    for number in 0..1280 {
        let mut query = dns::query(&format!("n{number}.example"), RecordType::A);
        query.metadata.id = 7;
        dns::udp(server.site.dns, &query);
    }
    let received = upstream.received();
    let steps: HashSet<_> = received
        .windows(2)
        .map(|pair| pair[1].query.metadata.id.wrapping_sub(pair[0].query.metadata.id))
        .collect();
    assert!(steps.len() > 1200, "only {} different steps between IDs", steps.len());
    let ports: HashSet<_> = received.iter().map(|exchange| exchange.peer.port()).collect();
    assert!(ports.len() >= 19, "only {} ports", ports.len());
    let repeats = received.windows(2).filter(|pair| pair[0].peer == pair[1].peer).count();
    assert!(repeats < 320, "{repeats} queries left from the port of the one before");
}

#[test]
fn a_malformed_reply_is_a_failed_attempt_and_is_not_cached() {
    let broken = Scripted::start(|exchange| {
        let mut reply = exchange.address_reply(host(66), 60);
        reply.edns = None;
        let packet = dns::encode(&reply);
        exchange.send_bytes(&packet[..packet.len() - 1]);
    });
    let good = Scripted::constant(host(2));
    let with_spare = serve(&forward(&[broken.address, good.address], "policy sequential"));
    assert_eq!(with_spare.addresses("a.example"), ["198.51.100.2"]);

    let alone = serve(&format!("cache\n{}", forward(&[broken.address], "")));
    assert_eq!(code(&alone, "a.example"), ResponseCode::ServFail);
    alone.process.wait_for_log("a malformed reply");
    broken.set_script(answer_with(1, 60));
    assert_eq!(alone.addresses("a.example"), ["198.51.100.1"]);
}
