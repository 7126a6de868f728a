//! `acl`, `loadbalance` and `bufsize`.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use testbed::dns::{self, Message, RData, Record, RecordType, ResponseCode, rdata};
use testbed::scripted::Scripted;
use testbed::wait::{PATIENCE, wait_until};

use super::INLINE_HOSTS;
use crate::site;

fn extended_error(reply: &Message) -> Option<u8> {
    let option = reply.edns.as_ref()?.option(15.into())?;
    Some(Vec::<u8>::try_from(option).unwrap()[1])
}

#[test]
fn the_first_matching_policy_decides() {
    use RecordType::{A, AAAA, MX};
    use ResponseCode::{NXDomain, NoError, Refused};
    let server = site().start_block(&format!(
        "acl a.k8s.local {{\nallow net 127.0.0.2\nfilter type A net 127.0.0.3/32\n}}\n\
         acl {{\nblock type A MX net 127.0.0.0/30\n}}\n{INLINE_HOSTS}"
    ));
    for (client, name, record_type, expected) in [
        ("127.0.0.2", "a.k8s.local", A, (NoError, 1, None)),
        ("127.0.0.2", "b.k8s.local", A, (Refused, 0, Some(15))),
        ("127.0.0.3", "a.k8s.local", A, (NoError, 0, Some(17))),
        ("127.0.0.3", "a.k8s.local", MX, (Refused, 0, Some(15))),
        ("127.0.0.3", "b.k8s.local", AAAA, (NXDomain, 0, None)),
        ("127.0.0.4", "a.k8s.local", A, (NoError, 1, None)),
    ] {
        let socket = UdpSocket::bind((client, 0)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let query = dns::with_edns(dns::query(name, record_type), 1232, false);
        socket.send_to(&dns::encode(&query), server.site.dns).unwrap();
        let reply = dns::decode(&dns::receive(&socket).unwrap());
        let seen = (reply.metadata.response_code, reply.answers.len(), extended_error(&reply));
        assert_eq!(seen, expected, "{client} {name} {record_type}");
    }
}

#[test]
fn a_dropped_query_gets_no_reply_and_goes_nowhere() {
    use std::io::Write;
    let upstream = Scripted::constant([198, 51, 100, 1].into());
    let server = site()
        .start_block(&format!("acl secret.example {{\ndrop\n}}\nforward . {}", upstream.address));
    let [dropped, allowed] =
        ["secret.example", "www.example"].map(|name| dns::encode(&dns::query(name, RecordType::A)));
    let socket = dns::udp_socket(server.site.dns, PATIENCE).unwrap();
    let mut stream = dns::connect(server.site.dns);
    for packet in [&dropped, &allowed] {
        socket.send(packet).unwrap();
        stream.write_all(&dns::frame(packet)).unwrap();
    }
    for first in [dns::receive(&socket), dns::read_frame(&mut stream)] {
        assert_eq!(dns::decode(&first.unwrap()).queries[0].name, dns::fqdn("www.example"));
    }
    assert_eq!(server.metric("coredns_acl_dropped_requests_total", &[]), 2.0);
    assert!(upstream.received_for("secret.example.").is_empty());
}

/// A CNAME and then `count` addresses.
fn chain_upstream(count: u8) -> Scripted {
    Scripted::start(move |it| {
        let (mut reply, target) = (it.reply(ResponseCode::NoError), dns::fqdn("target.example"));
        let alias = RData::CNAME(rdata::CNAME(target.clone()));
        reply.add_answer(Record::from_rdata(it.query.queries[0].name.clone(), 60, alias));
        for host in 1..=count {
            let address = RData::A(rdata::A::new(198, 51, 100, host));
            reply.add_answer(Record::from_rdata(target.clone(), 60, address));
        }
        it.send(&reply);
    })
}

#[test]
fn loadbalance_gives_every_order_of_local_forwarded_and_cached_addresses() {
    let upstream = chain_upstream(3);
    let rest = format!(
        "hosts absent k8s.local {{\n192.0.2.1 a.k8s.local\n192.0.2.2 a.k8s.local\n192.0.2.3 a.k8s.local\n}}\n\
         cache 60 cached.example\nforward . {}",
        upstream.address
    );
    let (fixed, shuffled) =
        (site().start_block(&rest), site().start_block(&format!("loadbalance\n{rest}")));
    for name in ["a.k8s.local", "www.example", "cached.example"] {
        let order =
            |reply: Message| Vec::from_iter(reply.answers.iter().map(|it| it.data.to_string()));
        let plain = order(fixed.ask(name, RecordType::A));
        assert!((0..20).all(|_| order(fixed.ask(name, RecordType::A)) == plain), "{name}");
        let mut orders = BTreeSet::new();
        wait_until("all six orders", || {
            let mut answers = order(shuffled.ask(name, RecordType::A));
            orders.insert(answers.clone());
            answers[plain.len() - 3..].sort();
            assert_eq!(answers, plain);
            orders.len() == 6
        });
    }
}

#[test]
fn bufsize_only_lowers_the_size() {
    let upstream = chain_upstream(50);
    let server = site().start_block(&format!("bufsize 700\nforward . {}", upstream.address));
    for (asked, limit) in [(Some(4096), 700), (Some(600), 600), (None, 512)] {
        let mut query = dns::query("www.example", RecordType::A);
        if let Some(size) = asked {
            query = dns::with_edns(query, size, false);
        }
        let packet = dns::try_udp(server.site.dns, &dns::encode(&query), PATIENCE).unwrap();
        assert!((limit - 15..=limit).contains(&packet.len()), "{asked:?}: {}", packet.len());
        let reply = dns::decode(&packet);
        assert!(reply.metadata.truncation);
        assert_eq!(reply.edns.map(|edns| edns.max_payload()), asked.map(|_| 700));
    }
    assert!(upstream.received().iter().all(|it| it.query.max_payload() == 700));
    assert_eq!(
        dns::tcp(server.site.dns, &dns::query("www.example", RecordType::A)).answers.len(),
        51
    );
}

#[test]
fn loadbalance_puts_aliases_first_shuffles_mx_and_prefers_networks() {
    let upstream = Scripted::start(|it| {
        let (mut reply, question) = (it.reply(ResponseCode::NoError), &it.query.queries[0]);
        let target = dns::fqdn("target.example");
        for number in 1..=3 {
            let data = match question.query_type {
                RecordType::MX => {
                    RData::MX(rdata::MX::new(number.into(), dns::fqdn("mail.example")))
                }
                _ => RData::A(rdata::A::new(198, 51, 100, number)),
            };
            reply.add_answer(Record::from_rdata(target.clone(), 60, data));
        }
        reply.add_answer(Record::from_rdata(
            question.name.clone(),
            60,
            RData::CNAME(rdata::CNAME(target)),
        ));
        it.send(&reply);
    });
    let preferring = "loadbalance {\nprefer 198.51.100.3/32 192.0.2.0/24\n}";
    for (directive, record_type, orders) in [
        ("loadbalance", RecordType::A, 6),
        ("loadbalance", RecordType::MX, 6),
        (preferring, RecordType::A, 2),
    ] {
        let server =
            site().start_block(&format!("{directive}\ncache\nforward . {}", upstream.address));
        let mut seen = BTreeSet::new();
        wait_until("every order", || {
            let reply = server.ask("www.example", record_type);
            let order = Vec::from_iter(reply.answers.iter().map(|it| it.data.to_string()));
            assert_eq!(order[0], "target.example.");
            assert!(orders == 6 || order[1] == "198.51.100.3", "{order:?}");
            seen.insert(order);
            seen.len() == orders
        });
    }
}

#[test]
fn whoami_gives_the_clients_own_port() {
    let server = site().start_block("cache\nwhoami");
    for _ in 0..2 {
        let socket = dns::udp_socket(server.site.dns, PATIENCE).unwrap();
        socket.send(&dns::encode(&dns::query("me.test", RecordType::A))).unwrap();
        let (reply, own) =
            (dns::decode(&dns::receive(&socket).unwrap()), socket.local_addr().unwrap());
        let records = Vec::from_iter(reply.additionals.iter().map(ToString::to_string));
        let expected = [
            format!("me.test. 0 IN A {}", own.ip()),
            format!("_udp.me.test. 0 IN SRV 0 0 {} .", own.port()),
        ];
        assert_eq!(records, expected);
    }
}
