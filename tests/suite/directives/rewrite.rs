//! `rewrite edns0` and `rewrite cname`. The comparison with CoreDNS covers the other rules.

use std::net::IpAddr;

use hickory_proto::serialize::binary::BinEncodable;
use testbed::dns::rdata::opt::EdnsOption;
use testbed::dns::{self, Message, RecordType, ResponseCode};
use testbed::peers::Peer;
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;
use testbed::wait::PATIENCE;

use crate::site;

const SUBNET: u16 = 8;
type Options = Vec<(u16, Vec<u8>)>;

fn options(message: &Message) -> Options {
    let all = message.edns.iter().flat_map(|edns| edns.options().as_ref());
    all.map(|(code, option)| (u16::from(*code), option.to_bytes().unwrap())).collect()
}

/// Echoes the options, and puts the last byte of the last one in its answer.
fn echoing() -> Scripted {
    Scripted::start(|exchange| {
        let last = options(&exchange.query).pop().and_then(|(_, mut data)| data.pop());
        let mut reply = exchange.address_reply([192, 0, 2, last.unwrap_or(0)].into(), 60);
        reply.edns = exchange.query.edns.clone();
        exchange.send(&reply);
    })
}

fn ask_from(client: [u8; 4], server: &Sidecar, sent: Option<&Options>) -> Message {
    let mut query = dns::query("Name.example", RecordType::A);
    if let Some(sent) = sent {
        query = dns::with_edns(query, 1232, false);
        for (code, data) in sent {
            query
                .edns
                .as_mut()
                .unwrap()
                .options_mut()
                .insert(EdnsOption::Unknown(*code, data.clone()));
        }
    }
    let socket = dns::udp_socket_from(IpAddr::from(client), server.site.dns, PATIENCE).unwrap();
    socket.send(&dns::encode(&query)).unwrap();
    dns::decode(&dns::receive(&socket).unwrap())
}

#[test]
fn each_action_changes_the_options_and_revert_hides_that() {
    let upstream = echoing();
    let one = |code, data: &[u8]| vec![(code, data.to_vec())];
    let (none, old) = (Options::new(), one(0xffee, b"old"));
    let both = [old.clone(), one(0xffee, b"new")].concat();
    let own_subnet = one(SUBNET, &[0, 1, 24, 0, 198, 51, 100]);
    #[rustfmt::skip]
    let rows = [
        ("local set 0xffee 0x6e6577", &old, one(0xffee, b"new"), one(0xffee, b"new")),
        ("local set 65518 new revert", &old, one(0xffee, b"new"), old.clone()),
        ("local set 0xffee new revert", &none, one(0xffee, b"new"), none.clone()),
        ("local append 0xffee new", &old, both.clone(), both),
        ("local replace 0xffee new", &none, none.clone(), none.clone()),
        ("local unset 0xffee", &old, none.clone(), none.clone()),
        ("local set 0xffee {qname}", &none, one(0xffee, b"name.example."), one(0xffee, b"name.example.")),
        ("local set 0xffee {client_ip} revert", &none, one(0xffee, &[127, 0, 3, 9]), none.clone()),
        ("local append 0xffee {protocol}", &old, old.clone(), old.clone()),
        ("nsid set revert", &none, one(3, b""), none.clone()),
        ("subnet set 23 56", &none, one(SUBNET, &[0, 1, 23, 0, 127, 0, 2]), none.clone()),
        ("subnet replace 8 56", &own_subnet, one(SUBNET, &[0, 1, 8, 0, 127]), own_subnet.clone()),
        ("subnet append 8 56", &own_subnet, own_subnet.clone(), own_subnet.clone()),
        ("subnet unset", &own_subnet, none.clone(), none.clone()),
    ];
    for (rule, sent, forwarded, returned) in rows {
        let server =
            site().start_block(&format!("rewrite edns0 {rule}\nforward . {}", upstream.address));
        let reply = ask_from([127, 0, 3, 9], &server, Some(sent));
        let asked = upstream.received_for("name.example.").pop().unwrap();
        assert_eq!((options(&asked.query), options(&reply)), (forwarded, returned), "{rule}");
    }
}

#[test]
fn the_cache_keeps_subnets_apart_and_shows_none() {
    let upstream = echoing();
    let server = site().start_block(&format!(
        "rewrite edns0 subnet set 24 56\ncache\nforward . {}",
        upstream.address
    ));
    for (client, sent) in [
        ([127, 0, 1, 1], None),
        ([127, 0, 2, 1], None),
        ([127, 0, 1, 2], Some(&Vec::new())),
        ([127, 0, 2, 1], Some(&Vec::new())),
    ] {
        let reply = ask_from(client, &server, sent);
        assert_eq!(dns::answers(&reply), [format!("192.0.2.{}", client[2])]);
        assert_eq!((reply.edns.is_some(), options(&reply)), (sent.is_some(), Vec::new()));
    }
    // To name another subnet does not reach its entry.
    let claimed = vec![(SUBNET, vec![0, 1, 24, 0, 127, 0, 1])];
    assert_eq!(dns::answers(&ask_from([127, 0, 2, 7], &server, Some(&claimed))), ["192.0.2.2"]);
    assert_eq!(upstream.received_for("name.example.").len(), 2);
}

#[test]
fn an_answer_for_a_subnet_says_so_behind_an_alias() {
    let (upstream, subnet) = (echoing(), vec![(SUBNET, vec![0, 1, 24, 0, 198, 51, 100])]);
    let alias = "template IN A name.example {\nanswer \"{{ .Name }} CNAME other.example.\"\n}";
    let server = site().start_block(&format!("{alias}\nforward . {}", upstream.address));
    assert_eq!(options(&ask_from([127, 0, 0, 1], &server, Some(&subnet))), subnet);
}

#[test]
#[ignore = "needs nsd"]
fn an_alias_gets_another_target_which_is_looked_up() {
    let upstream = Peer::nsd(
        "www CNAME mid\nmid CNAME old-db\nold-db A 192.0.2.1\nnew-db A 192.0.2.2\ngone CNAME old-x\nold-x A 192.0.2.3\nplain A 192.0.2.4",
    );
    for rule in [
        "old-db.example.test new-db.example.test",
        "prefix old- new-",
        "suffix old-db.example.test new-db.example.test",
        "substring old new",
        r"regex ^old-(.*)\.$ new-{1}",
    ] {
        let server = site()
            .start_block(&format!("rewrite cname {rule}\ncache\nforward . {}", upstream.address));
        for _ in 0..2 {
            let reply = server.ask("www.example.test", RecordType::A);
            let data: Vec<_> = reply.answers.iter().map(|it| it.data.to_string()).collect();
            assert_eq!(data, ["mid.example.test.", "new-db.example.test.", "192.0.2.2"], "{rule}");
        }
        assert_eq!(server.addresses("plain.example.test"), ["192.0.2.4"]);
        if rule.starts_with("prefix") {
            let reply = server.ask("gone.example.test", RecordType::A);
            assert_eq!(
                (reply.metadata.response_code, reply.authorities[0].record_type()),
                (ResponseCode::NXDomain, RecordType::SOA)
            );
            assert_eq!(
                dns::answers(&server.ask("mid.example.test", RecordType::CNAME)),
                ["new-db.example.test."]
            );
        }
    }
    let looping = site()
        .start_block(&format!("rewrite cname prefix old-db www\nforward . {}", upstream.address));
    assert_eq!(looping.rcode("www.example.test", RecordType::A), ResponseCode::ServFail);
}
