//! `file`: what it answers. A real Knot has the same zone, and a real BIND reads the same `$GENERATE` lines.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use testbed::dns::{self, Message, RecordType, ResponseCode};
use testbed::peers::{APEX, Peer, ZONE};
use testbed::process::{command, run};
use testbed::sidecar::{Sidecar, Site};

use crate::site;

const EVERY_TYPE: &str = r#"
t A 192.0.2.1
t AAAA 2001:db8::1
t AFSDB 1 ns
t APL 1:192.0.2.0/24 !2:2001:db8::/32 1:0.0.0.0/0
t CAA 128 issue "ca.example; x=\200"
t CDNSKEY 0 3 0 AA==
t CDS 0 0 0 00
t CERT PGP 7 RSASHA256 AAEC AwQF
t CSYNC 66 3 A NS AAAA
t DHCID AAIBY2/AuCccgoJbsaxcQc9TUapptP69lOjxfNuVAA2kjEA=
t DNSKEY 256 3 ECDSAP256SHA256 AAEC AwQF
t EUI48 00-00-5e-00-53-2a
t EUI64 00-00-5e-ef-10-00-00-2a
t HINFO "caf\233" Linux
t HTTPS 1 . mandatory=port,alpn port=8443 alpn=h2,h3 ipv4hint=192.0.2.1
t IPSECKEY 10 0 2 . AAEC
t IPSECKEY 10 1 2 192.0.2.1 AAEC
t IPSECKEY 10 2 2 2001:db8::1 AAEC
t IPSECKEY 10 3 2 ns AAEC
t KEY 256 3 5 AAEC
t KX 10 ns
t L32 10 192.0.2.0
t L64 10 2001:0db8:1140:1000
t LOC 52 22 23.125 N 4 53 32 E -2.5m 30m 200m 3m
t LOC 33 S 70 40 W 520
t LP 10 ns
t MINFO ns hostmaster
t MX 10 ns
t NAPTR 100 10 "u" "E2U+sip" "!^.*$!sip:a@example.test!" .
t NID 10 0014:4fff:ff20:ee64
t OPENPGPKEY AAEC AwQF
t PTR ns
t RP hostmaster t
t RT 10 ns
t SMIMEA 3 1 1 0102 0304
t SPF "v=spf1 -all"
t SRV 1 2 3 ns
t SSHFP 1 9 0102 0304
t SVCB 0 ns
t TLSA 3 1 1 0102 0304
t TXT "a b" c
t TYPE65280 \# 0
t URI 10 1 "https://example.test/a b"
t ZONEMD 1 1 240 000102030405060708090a0b
sub DS 60485 RSASHA1 1 2BB183AF5F22588179A53B0A 98631FAD1A292118
sub NS ns.sub
ns.sub A 192.0.2.54
old DNAME new
a.new A 192.0.2.2
*.w.new TXT wild
far DNAME elsewhere.example.
one CNAME a.old
dangling CNAME absent
below CNAME x.sub
a.empty.*.star A 192.0.2.3
twice MX 10 ns
twice MX 10 NS
"#;

fn serve(records: &str) -> Sidecar {
    let site = site();
    site.files.write("db", format!("{APEX}{records}"));
    site.start_block(&format!("file db {ZONE}"))
}

/// In the generic form, so that the bytes are compared.
fn dig(server: SocketAddr, questions: &[String]) -> Vec<BTreeSet<String>> {
    let mut dig = command("dig");
    dig.args([format!("@{}", server.ip()), format!("-p{}", server.port())]);
    dig.args([
        "+tcp",
        "+keepopen",
        "+norec",
        "+noedns",
        "+noall",
        "+comments",
        "+answer",
        "+authority",
        "+unknownformat",
    ]);
    let output = run(dig.args(questions.iter().flat_map(|it| it.split(' '))));
    let reply = |text: &str| {
        let is_negative = text.contains("ANSWER: 0") || text.contains("NXDOMAIN");
        let lines = text.lines().filter(|line| !line.is_empty()).filter_map(|line| match line {
            _ if line.contains("status:") => line.split(", ").nth(1),
            _ if line.starts_with(";; flags") => line.split(';').nth(2),
            // As CoreDNS does, we add the zone's name servers to an answer.
            _ if line.starts_with(&format!("{ZONE}."))
                && line.contains("TYPE2\t")
                && !is_negative =>
            {
                None
            }
            _ => Some(line).filter(|line| !line.starts_with(';')),
        });
        lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    };
    output.split(";; Got answer:").skip(1).map(reply).collect()
}

#[test]
#[ignore = "needs knotd dig"]
fn every_ordinary_type_and_dname_is_answered_as_by_knot() {
    let (ours, knot) = (serve(EVERY_TYPE), Peer::knot(EVERY_TYPE));
    let written = EVERY_TYPE
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(name, rest)| format!("{name}.{ZONE} {}", rest.split(' ').next().unwrap()));
    let names = [
        "a.old",
        "b.old",
        "x.w.old",
        "old",
        "a.far",
        "one",
        "dangling",
        "below",
        "sub",
        "x.sub",
        "new",
        "x.star",
        "a.empty.x.star",
        "absent",
    ];
    let asked = names
        .iter()
        .flat_map(|name| ["A", "TXT", "CNAME", "DS"].map(|it| format!("{name}.{ZONE} {it}")));
    let questions: Vec<_> = written.chain(asked).collect();
    let [ours, theirs] = [ours.site.dns, knot.address].map(|server| dig(server, &questions));
    assert_eq!([ours.len(), theirs.len()], [questions.len(); 2]);
    let differing = questions.iter().zip(ours.iter().zip(&theirs)).filter(|(_, (a, b))| a != b);
    let differing: Vec<_> = differing.collect();
    assert!(differing.is_empty(), "{differing:#?}");
}

#[test]
#[ignore = "needs named dig"]
fn generated_records_and_the_types_that_knot_lacks_are_those_of_bind() {
    let records = r#"
$GENERATE 1-9/4 h$ 60 IN A 192.0.2.${10}
$GENERATE 15-16 ${0,3,n}.r PTR Host-${-5,3,d}-${0,2,X}\$
$GENERATE 1-2 m MX "$ mail$"
t WKS 192.0.2.1 tcp 25 80
t X25 311061700956
t ISDN 150862028003217 004
t NSAP 0x47.0005.80.005a00
t NSAP-PTR ns
t PX 10 ns t
t GPOS -32.6882 116.8652 10.0
t MB ns
t MG ns
t MR ns
"#;
    let (ours, bind) = (serve(records), Peer::bind_with_zone(records));
    let asked = "h1 A,h2 A,h5 A,h9 A,f.0.r PTR,0.1.r PTR,m MX,t WKS,t X25,t ISDN,t NSAP,t NSAP-PTR,t PX,t GPOS,t MB,t MG,t MR";
    let questions: Vec<_> =
        asked.split(',').map(|it| it.replace(' ', &format!(".{ZONE} "))).collect();
    let [ours, theirs] = [ours.site.dns, bind.address].map(|server| dig(server, &questions));
    assert_eq!((ours.len(), ours), (questions.len(), theirs));
}

fn ask(server: &Sidecar, name: &str, record_type: RecordType) -> Message {
    dns::tcp(server.site.dns, &dns::query(&format!("{name}.{ZONE}"), record_type))
}

#[test]
fn names_in_data_keep_their_case_also_through_a_rewrite() {
    let site = site();
    let records =
        "$ORIGIN Floor2.example.test.\np PTR Front\\032Desk._ipp._tcp\np SRV 0 0 1 Host\n";
    site.files.write("db", format!("{APEX}{records}"));
    let server =
        site.start_block(&format!("rewrite name q.{ZONE} p.floor2.{ZONE}\nfile db {ZONE}"));
    for name in ["p.floor2", "q"] {
        for (record_type, bytes) in [
            (RecordType::PTR, &b"\x0aFront Desk"[..]),
            (RecordType::SRV, b"\x04Host\x06Floor2\x07example\x04test\0"),
        ] {
            let query = dns::encode(&dns::query(&format!("{name}.{ZONE}"), record_type));
            let reply = dns::try_udp(server.site.dns, &query, testbed::wait::PATIENCE).unwrap();
            assert!(reply.windows(bytes.len()).any(|it| it == bytes), "{name} {record_type}");
        }
    }
}

#[test]
fn a_set_has_one_ttl_and_a_denial_the_minimum() {
    let server =
        serve("a 90 A 192.0.2.1\na 30 A 192.0.2.2\na 60 A 192.0.2.1\nhuge 2147483648 TXT x\n");
    let ttls = |records: &[dns::Record]| Vec::from_iter(records.iter().map(|it| it.ttl));
    assert_eq!(ttls(&ask(&server, "a", RecordType::A).answers), [30, 30]);
    assert_eq!(ttls(&ask(&server, "huge", RecordType::TXT).answers), [0]);
    assert_eq!(ttls(&server.ask(ZONE, RecordType::SOA).answers), [300]);
    for name in ["a", "absent"] {
        assert_eq!(ttls(&ask(&server, name, RecordType::MX).authorities), [120]);
    }
}

#[test]
fn a_long_chain_of_aliases_is_followed_and_a_loop_fails() {
    let server = serve(
        "$GENERATE 1-200 c$ CNAME c${1}\nc201 A 192.0.2.1\nx CNAME y\ny CNAME x\nd DNAME e\ne DNAME d\ngrow DNAME more.grow\n",
    );
    let reply = ask(&server, "c1", RecordType::A);
    assert_eq!(
        (reply.answers.len(), reply.answers[200].data.to_string()),
        (201, "192.0.2.1".into())
    );
    // RFC 6672 section 2.2.
    assert_eq!(
        ask(&server, "a.grow", RecordType::A).metadata.response_code,
        ResponseCode::YXDomain
    );
    for name in ["x", "a.d"] {
        assert_eq!(
            ask(&server, name, RecordType::A).metadata.response_code,
            ResponseCode::ServFail
        );
    }
}

#[test]
#[ignore = "needs knotd dig"]
fn a_signed_zone_gets_one_refusal_and_each_piece_of_advice_works() {
    let records = "a A 192.0.2.1\n";
    let (knot, site) = (Peer::signing_knot(records), site());
    // Knot writes the signed zone over its file.
    let signed = testbed::wait::wait_for("the signed zone", testbed::wait::PATIENCE, || {
        std::fs::read_to_string(knot.files.path("zone")).ok().filter(|it| it.contains("Written"))
    });
    site.write_corefile(&Site::root_block(&format!("file db {ZONE}")));
    let refusal = |zone: &str| {
        site.files.write("db", zone);
        let errors = super::zone_files::errors(&site);
        assert_eq!(errors.len(), 1, "{errors:?}");
        errors[0].clone()
    };
    assert!(refusal(&signed).contains(
        "is signed, and DNSSEC is not served; use the file from before the signing, or `forward`"
    ));
    assert!(refusal(&format!("{APEX}a HIP 2 20 AAEC")).contains(r"`\# LENGTH HEX`"));
    assert!(refusal(&format!("{APEX}a SVCB 1 . key9=\\001")).contains(r"`\# LENGTH HEX`"));

    let unsigned =
        serve(&format!("{records}a HIP \\# 2 0102\na SVCB \\# 8 0001 00 0009 0001 01\n"));
    let forwarding = site.start_block(&format!("forward {ZONE} {}", knot.address));
    for server in [unsigned, forwarding] {
        assert_eq!(server.addresses(&format!("a.{ZONE}")), ["192.0.2.1"]);
    }
}
