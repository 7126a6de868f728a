//! One table of questions, asked over UDP, over TCP and through the general path.

use std::net::Ipv4Addr;

use testbed::dns::RecordType::{self, A, AAAA, ANY, AXFR, IXFR, MX, NS, PTR, SOA, TXT};
use testbed::dns::ResponseCode::{self, NXDomain, NoError, Refused, ServFail};
use testbed::dns::{self, DNSClass, Message, RData, Record, rdata};
use testbed::namespace::{add_address, isolated};
use testbed::scripted::Scripted;
use testbed::wait::PATIENCE;

use super::{API, serve};

const FILE: &str = "\
192.0.2.5 api.internal.demo.k8s.local kops-controller.internal.demo.k8s.local
192.0.2.6 api.internal.demo.k8s.local
2001:db8::5 api.internal.demo.k8s.local
192.0.2.5 API.internal.demo.k8s.local.
2001:db8::6 six.k8s.local
192.0.2.7 *.apps.k8s.local
192.0.2.8 exact.apps.k8s.local
192.0.2.9 api.internal.prod.example
192.0.2.10 elsewhere.example a.b.shared.test
";
const UPSTREAM: &str = "198.51.100.1";

enum Expected {
    Records(&'static [&'static str]),
    /// With the owner of the SOA.
    Denied(ResponseCode, &'static str),
    Forwarded,
    Error(ResponseCode),
}
use Expected::{Denied, Error, Forwarded, Records};

const NO_DATA: Expected = Denied(NoError, "k8s.local");
const NO_NAME: Expected = Denied(NXDomain, "k8s.local");

const CASES: &[(&str, RecordType, Expected)] = &[
    (API, A, Records(&["192.0.2.5", "192.0.2.6"])),
    ("ApI.InTeRnAl.DeMo.K8s.LoCaL", A, Records(&["192.0.2.5", "192.0.2.6"])),
    (API, AAAA, Records(&["2001:db8::5"])),
    (API, MX, NO_DATA),
    (API, RecordType::Unknown(65_280), NO_DATA),
    (API, ANY, Records(&["RFC8482 "])),
    ("kops-controller.internal.demo.k8s.local", AAAA, NO_DATA),
    ("six.k8s.local", A, NO_DATA),
    ("internal.demo.k8s.local", A, NO_DATA),
    ("demo.k8s.local", SOA, NO_DATA),
    ("k8s.local", A, NO_DATA),
    ("k8s.local", SOA, Records(&["k8s.local. nobody.invalid. 1 3600 1200 604800 5"])),
    ("k8s.local", NS, Records(&["k8s.local."])),
    ("absent.k8s.local", A, NO_NAME),
    ("below.api.internal.demo.k8s.local", A, NO_NAME),
    ("api.internal.other.k8s.local", A, NO_NAME),
    ("notk8s.local", A, Forwarded),
    // Wildcards.
    ("web.apps.k8s.local", A, Records(&["192.0.2.7"])),
    ("web.apps.k8s.local", TXT, NO_DATA),
    ("exact.apps.k8s.local", A, Records(&["192.0.2.8"])),
    ("deep.web.apps.k8s.local", A, NO_NAME),
    ("apps.k8s.local", A, NO_DATA),
    // A prefix pattern owns nothing.
    ("api.internal.prod.example", A, Records(&["192.0.2.9"])),
    ("api.internal.prod.example", AAAA, Denied(NoError, "api.internal.prod.example")),
    ("api.internal.vendor.example", A, Forwarded),
    ("internal.prod.example", A, Forwarded),
    ("api.internal.demo.k8s.local.default.svc.cluster.local", A, Forwarded),
    ("elsewhere.example", A, Forwarded),
    // With fallthrough, only the names that the file has stay with us.
    ("a.b.shared.test", A, Records(&["192.0.2.10"])),
    ("a.b.shared.test", AAAA, Denied(NoError, "a.b.shared.test")),
    ("b.shared.test", A, Forwarded),
    ("shared.test", A, Forwarded),
    // Reverse names.
    (
        "5.2.0.192.in-addr.arpa",
        PTR,
        Records(&["api.internal.demo.k8s.local.", "kops-controller.internal.demo.k8s.local."]),
    ),
    (
        "6.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.8.b.d.0.1.0.0.2.ip6.arpa",
        PTR,
        Records(&["six.k8s.local."]),
    ),
    ("7.2.0.192.in-addr.arpa", PTR, Forwarded),
    ("99.2.0.192.in-addr.arpa", PTR, Forwarded),
    ("1.113.0.203.in-addr.arpa", PTR, Denied(NXDomain, "113.0.203.in-addr.arpa")),
    ("k8s.local", AXFR, Error(Refused)),
    ("other.example", IXFR, Error(Refused)),
];

/// The fast parser declines a query with a stray record, which hickory reads and leaves out.
fn through_general_path(server: std::net::SocketAddr, query: &Message) -> Message {
    let mut query = query.clone();
    query.add_additional(Record::from_rdata(
        dns::fqdn("stray"),
        0,
        RData::A(rdata::A(Ipv4Addr::LOCALHOST)),
    ));
    assert!(sidecar_dns::internals::Query::parse(&dns::encode(&query)).is_none());
    dns::udp(server, &query)
}

fn check(query: &Message, reply: &Message, expected: &Expected) {
    let context = format!("{}\n{reply}", query.queries[0]);
    assert!(reply.queries[0].name.eq_case(&query.queries[0].name), "{context}");
    assert!(reply.metadata.recursion_available && reply.metadata.recursion_desired, "{context}");
    assert_eq!(reply.edns.is_some(), query.edns.is_some(), "{context}");
    let (code, is_ours, answers, soa_owner): (_, _, &[&str], _) = match expected {
        Records(records) => (NoError, true, records, None),
        Denied(code, zone) => (*code, true, &[], Some((dns::fqdn(zone), SOA, 5))),
        Forwarded => (NoError, false, &[UPSTREAM], None),
        Error(code) => (*code, false, &[], None),
    };
    assert_eq!(
        (reply.metadata.response_code, reply.metadata.authoritative),
        (code, is_ours),
        "{context}"
    );
    assert_eq!(dns::answers(reply), answers, "{context}");
    let authorities: Vec<_> = reply
        .authorities
        .iter()
        .map(|soa| (soa.name.clone(), soa.record_type(), soa.ttl))
        .collect();
    assert_eq!(authorities, Vec::from_iter(soa_owner), "{context}");
    for record in reply.answers.iter().filter(|_| is_ours) {
        assert!(record.name.eq_case(&query.queries[0].name) && record.ttl == 30, "{context}");
    }
}

#[test]
fn every_path_gives_the_same_answers() {
    let upstream = Scripted::constant(UPSTREAM.parse().unwrap());
    let site = crate::site();
    site.files.write("hosts", FILE);
    let zones = "*.k8s.local api.internal.* shared.test 203.0.113.0/24";
    let server = site.start_block(&format!(
        "hosts hosts {zones} {{\nttl 30\nfallthrough shared.test\n}}\nforward . {}",
        upstream.address
    ));
    for (name, record_type, expected) in CASES {
        let plain = dns::query(name, *record_type);
        for query in [plain.clone(), dns::with_edns(plain, 1232, true)] {
            let reply = dns::udp(server.site.dns, &query);
            check(&query, &reply, expected);
            assert_eq!(dns::tcp(server.site.dns, &query), reply, "{name} over TCP");
            assert_eq!(
                through_general_path(server.site.dns, &query),
                reply,
                "{name} on the general path"
            );
        }
        let went_upstream = !upstream.received_for(&format!("{}.", name.to_lowercase())).is_empty();
        assert_eq!(went_upstream, matches!(expected, Forwarded), "{name}");
    }
}

#[test]
fn the_longest_zone_picks_the_block_and_others_are_refused() {
    let block = |zones, address| {
        format!("{zones} {{\nbind $IP\nhosts /dev/null {{\n{address} a.b.test a.test\n}}\n}}\n")
    };
    let server = crate::site().start(
        &(block("test:$PORT", "192.0.2.1")
            + &block("dns://b.test:$PORT, c.test:$PORT", "192.0.2.2")),
    );
    assert_eq!(server.addresses("a.test"), ["192.0.2.1"]);
    assert_eq!(server.addresses("a.b.test"), ["192.0.2.2"]);
    assert!(!server.ask("a.test", A).metadata.recursion_available, "nothing is forwarded");
    assert_eq!(server.rcode("a.example", A), Refused);
    let mut chaos = dns::query("a.test", A);
    chaos.queries[0].set_query_class(DNSClass::CH);
    assert_eq!(dns::udp(server.site.dns, &chaos).metadata.response_code, Refused);
}

#[test]
fn a_name_that_nothing_takes_gets_servfail() {
    let server = serve(FILE, "errors");
    assert_eq!(server.rcode("other.example", A), ServFail);
    server.process.wait_for_log("other.example. A: no directive in the block answers");
}

#[test]
fn hosts_options_change_the_answers() {
    let upstream = Scripted::constant(UPSTREAM.parse().unwrap());
    let site = crate::site();
    site.files.write("one", "192.0.2.1 both.test\n");
    site.files.write("two", "192.0.2.2 both.test\n192.0.2.1 both.test\n192.0.2.3 short.brief\n");
    let server = site.start_block(&format!(
        "hosts one test {{\n192.0.2.4 both.test\nno_reverse\n}}\n\
         hosts two test brief {{\nttl 2\nfallthrough_unsupported\n}}\nforward . {}",
        upstream.address
    ));
    let merged = server.ask("both.test", A);
    assert_eq!(dns::answers(&merged), ["192.0.2.1", "192.0.2.2", "192.0.2.4"]);
    assert!(merged.answers.iter().all(|record| record.ttl == 2), "one set has one TTL");
    assert_eq!(
        server.ask("absent.brief", A).authorities[0].ttl,
        2,
        "a denial lasts no longer than the TTL"
    );
    assert_eq!(dns::answers(&server.ask("2.2.0.192.in-addr.arpa", PTR)), ["both.test."]);
    assert_eq!(dns::answers(&server.ask("4.2.0.192.in-addr.arpa", PTR)), [UPSTREAM]);
    assert_eq!(dns::answers(&server.ask("both.test", MX)), [UPSTREAM]);
    assert!(server.ask("both.test", AAAA).answers.is_empty());
}

#[test]
fn cache_caps_local_ttls() {
    let server = serve(FILE, "cache 3");
    assert_eq!(server.ask(API, A).answers[0].ttl, 3);
    assert_eq!(server.ask("absent.k8s.local", A).authorities[0].ttl, 3);
    assert_eq!(server.metric("coredns_cache_entries", &[]), 0.0);
}

#[test]
#[ignore = "needs namespaces"]
fn loopback_addresses_are_replaced_for_other_clients() {
    isolated(|| {
        add_address("192.0.2.100/32");
        let site = crate::site();
        site.files.write(
            "hosts",
            "127.0.0.1 a.keep a.drop a.swap a.always mixed.drop\n192.0.2.1 mixed.drop\n",
        );
        let hosts = |zone, option| format!("hosts hosts {zone} {{\nloopback {option}\n}}\n");
        let directives = [
            ("keep", "keep"),
            ("drop", "drop"),
            ("swap", "192.0.2.100"),
            ("always", "192.0.2.100 always"),
        ];
        let server = site.start(&format!(
            ".:$PORT {{\n{}}}",
            directives.map(|(zone, option)| hosts(zone, option)).concat()
        ));
        let cases: [(&str, &[&str], &[&str]); 5] = [
            ("a.keep", &["127.0.0.1"], &["127.0.0.1"]),
            ("a.drop", &["127.0.0.1"], &[]),
            ("mixed.drop", &["127.0.0.1", "192.0.2.1"], &["192.0.2.1"]),
            ("a.swap", &["127.0.0.1"], &["192.0.2.100"]),
            ("a.always", &["192.0.2.100"], &["192.0.2.100"]),
        ];
        for (name, on_loopback, elsewhere) in cases {
            assert_eq!(server.addresses(name), on_loopback, "{name}");
            let node = ([192, 0, 2, 100], server.site.dns.port()).into();
            let reply = dns::decode(
                &dns::try_udp(node, &dns::encode(&dns::query(name, A)), PATIENCE).unwrap(),
            );
            assert_eq!(dns::answers(&reply), elsewhere, "{name}");
            assert_eq!(reply.metadata.response_code, NoError, "{name}");
        }
    });
}
