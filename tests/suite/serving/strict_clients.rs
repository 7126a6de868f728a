//! What we relay, cut, rewrite and make up, as real clients that are strict about it take it.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::http;
use testbed::net::unique_address;
use testbed::peers::{APEX, Peer};
use testbed::process::{Process, command, run};
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_until};

use crate::site;

/// Each has the address 127.0.0.1, and no other.
pub const NAMES: [&str; 7] = [
    "registry.shop.example",
    "renamed.shop.example",
    "suppressed.shop.example",
    "made.shop.example",
    "alias.shop.example",
    "out.zone.example",
    "a.old.zone.example",
];

pub fn serve_each_kind(listen: Option<SocketAddr>) -> (Sidecar, Peer) {
    let (mut site, upstream) = (site(), Peer::nsd("v4 A 127.0.0.1"));
    site.dns = listen.unwrap_or(site.dns);
    let zone = APEX.replace("example.test", "zone.example");
    site.files.write("db", zone + "out CNAME v4.example.test.\nold DNAME new\na.new A 127.0.0.1\n");
    let server = site.start_block(&format!(
        r#"rewrite name renamed.shop.example v4.example.test
        rewrite name absent.shop.example absent.example.test
        template IN ANY made.shop.example {{
            answer "{{{{ .Name }}}} 60 IN A 127.0.0.1" "{{{{ .Name }}}} 30 IN A 127.0.0.1"
        }}
        template IN ANY alias.shop.example {{
            answer "{{{{ .Name }}}} 60 IN CNAME v4.example.test."
        }}
        hosts /dev/null {{
            127.0.0.1 registry.shop.example
            fallthrough
        }}
        file db zone.example
        forward . {}
        }}
        suppressed.shop.example:$PORT {{
        bind $IP
        rewrite stop type AAAA A
        hosts /dev/null {{
            127.0.0.1 suppressed.shop.example
        }}"#,
        upstream.address
    ));
    (server, upstream)
}

#[test]
#[ignore = "needs named nsd"]
fn bind_in_front_accepts_each_answer_and_denial() {
    let (server, _upstream) = serve_each_kind(None);
    let bind = Peer::bind_in_front(server.site.dns, &["shop.example", "zone.example"]);
    for (name, record_type) in
        NAMES.iter().flat_map(|name| [RecordType::AAAA, RecordType::A].map(|it| (name, it)))
    {
        // BIND has the upstream's zone for itself, and follows aliases there.
        let reply = dns::udp(bind.address, &dns::query(name, record_type));
        let is_alias =
            reply.answers.first().is_some_and(|it| it.record_type() == RecordType::CNAME);
        let code = if is_alias { ResponseCode::NXDomain } else { ResponseCode::NoError };
        assert_eq!(reply.metadata.response_code, code, "{name} {record_type}");
        let has_address = dns::answers(&reply).contains(&"127.0.0.1".into());
        assert_eq!(has_address, record_type == RecordType::A && !is_alias, "{name} {record_type}");
    }
    for name in ["absent.shop.example", "absent.zone.example"] {
        let reply = dns::udp(bind.address, &dns::query(name, RecordType::A));
        assert_eq!(reply.metadata.response_code, ResponseCode::NXDomain, "{name}");
    }
}

#[test]
#[ignore = "needs nginx nsd"]
fn nginx_proxies_to_each_name() {
    let ((server, _upstream), front) = (serve_each_kind(None), unique_address());
    let (folder, resolver, port) =
        (server.site.files.root(), server.site.dns, unique_address().port());
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path .;"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; {temporary} resolver {resolver}; resolver_timeout 5s;
            server {{ listen {front}; location / {{ proxy_pass http://$args:{port}; }} }}
            server {{ listen 127.0.0.1:{port}; return 200 reached; }} }}"
    );
    let config = server.site.files.write("nginx.conf", config);
    let _nginx = Process::spawn(
        command("nginx").args(["-e", "stderr", "-p"]).arg(folder).arg("-c").arg(config),
    );
    wait_until("nginx", || std::net::TcpStream::connect(front).is_ok());
    for name in NAMES {
        assert_eq!(http::get(front, &format!("/?{name}")).body, "reached", "{name}");
    }
}

#[test]
#[ignore = "needs ahost nsd"]
fn c_ares_finds_each_name() {
    let (server, _upstream) = serve_each_kind(None);
    for name in NAMES {
        let found =
            run(command("ahost").args(["-s", &server.site.dns.to_string(), &format!("{name}.")]));
        let addresses: Vec<_> =
            found.lines().filter_map(|line| line.split_whitespace().nth(1)).collect();
        assert_eq!(addresses, ["127.0.0.1"], "{name}");
    }
}

/// Answers with these records, which follow the question as they are.
fn relaying(count: u8, records: Vec<u8>, directives: &str) -> (Sidecar, Scripted) {
    let upstream = Scripted::start(move |exchange| {
        let mut reply = exchange.reply(ResponseCode::NoError);
        reply.edns = None;
        let mut packet = dns::encode(&reply);
        packet[7] = count;
        exchange.send_bytes(&[&packet[..], &records].concat());
    });
    (site().start_block(&format!("{directives}\nforward . {}", upstream.address)), upstream)
}

fn record(record_type: u8, ttl: u32, data: &[u8]) -> Vec<u8> {
    [&[0xc0, 12, 0, record_type, 0, 1][..], &ttl.to_be_bytes(), &[0, data.len() as u8], data]
        .concat()
}

#[test]
fn a_name_that_must_not_be_compressed_is_expanded() {
    // SRV, DNAME, AFSDB and NAPTR.
    for (record_type, before) in [(33, &[0; 6][..]), (39, &[]), (18, &[0; 2]), (35, &[0; 7])] {
        let (server, _upstream) =
            relaying(1, record(record_type, 60, &[before, b"\x01T\xc0\x0c"].concat()), "cache");
        let query = dns::encode(&dns::query("a.example", u16::from(record_type).into()));
        for _ in 0..2 {
            let reply = dns::try_udp(server.site.dns, &query, PATIENCE).unwrap();
            assert!(reply.ends_with(b"\x01T\x01a\x07example\0"), "type {record_type}: {reply:?}");
        }
    }
}

#[test]
fn a_relayed_set_has_one_ttl() {
    for (ttls, expected) in [([60, 30], 30), ([1 << 31; 2], 0)] {
        let records = [record(1, ttls[0], &[192, 0, 2, 1]), record(1, ttls[1], &[192, 0, 2, 2])];
        let (server, _upstream) = relaying(2, records.concat(), "");
        let answers = server.ask("a.example", RecordType::A).answers;
        assert_eq!(Vec::from_iter(answers.iter().map(|it| it.ttl)), [expected; 2]);
    }
}

#[test]
fn addresses_are_shuffled_before_they_are_cut() {
    let records = (0..70).flat_map(|host| record(1, 60, &[192, 0, 2, host])).collect();
    let (server, _upstream) = relaying(70, records, "loadbalance\ncache");
    let mut seen = BTreeSet::new();
    wait_until("every address to have its turn", || {
        let reply = server.ask("a.example", RecordType::A);
        assert!(reply.metadata.truncation && reply.answers.len() == 30);
        seen.extend(dns::answers(&reply));
        seen.len() == 70
    });
}

#[test]
#[ignore = "needs nsd"]
fn dns64_keeps_to_rfc_6147() {
    let upstream = Peer::nsd("v4 A 192.0.2.1\nmapped A 192.0.2.2\nmapped AAAA ::ffff:192.0.2.2");
    let hosts = "hosts /dev/null test {\n192.0.2.9 a.test\nfallthrough\n}";
    let server = site()
        .start_block(&format!("dns64 {{\nallow_ipv4\n}}\n{hosts}\nforward . {}", upstream.address));
    for (dnssec_ok, checking_disabled, count) in
        [(true, false, 1), (false, true, 1), (true, true, 0)]
    {
        let mut query =
            dns::with_edns(dns::query("v4.example.test", RecordType::AAAA), 1232, dnssec_ok);
        query.metadata.checking_disabled = checking_disabled;
        assert_eq!(dns::udp(server.site.dns, &query).answers.len(), count);
    }
    assert_eq!(
        dns::answers(&server.ask("mapped.example.test", RecordType::AAAA)),
        ["64:ff9b::c000:202"]
    );
    let reverse = |address: &str| {
        let name = dns::Name::from(address.parse::<std::net::IpAddr>().unwrap());
        dns::answers(&server.ask(&name.to_ascii(), RecordType::PTR))
    };
    assert_eq!(reverse("64:ff9b::c000:209"), ["9.2.0.192.in-addr.arpa.", "a.test."]);
    assert_eq!([reverse("64:ff9b::c000:208"), reverse("2001:db8::c000:209")], [[""; 0]; 2]);
}

#[test]
fn fallthrough_keeps_to_its_zones_and_needs_no_file() {
    let upstream =
        Scripted::start(|exchange| exchange.send(&exchange.reply(ResponseCode::Refused)));
    let serve = |hosts: &str| {
        site().start_block(&format!("hosts absent {hosts}\nforward . {}", upstream.address))
    };
    let server = serve(
        "test {\n192.0.2.1 a.one.test a.two.test\nfallthrough one.test\nfallthrough two.test\nfallthrough_unsupported\n}",
    );
    for record_type in [RecordType::TXT, RecordType::PTR] {
        let codes = ["a.one.test", "a.two.test", "b.one.test", "b.two.test"]
            .map(|it| server.rcode(it, record_type));
        assert_eq!(
            codes,
            [
                ResponseCode::NoError,
                ResponseCode::Refused,
                ResponseCode::NXDomain,
                ResponseCode::Refused
            ]
        );
    }
    for (hosts, status) in
        [("{\nfallthrough\n}", 200), ("a b {\nfallthrough b\n}", 503), ("a", 503)]
    {
        let server = serve(hosts);
        server.process.wait_for_log("hosts file absent cannot be read");
        assert_eq!(http::get(server.site.http, "/ready").status, status, "{hosts}");
    }
}
