//! `template`, `rewrite` and `dns64`, where the CoreDNS that tests have cannot show what is right.

use serde_json::Value;
use testbed::dns::{self, Message, Name, RData, RecordType, ResponseCode, rdata};
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;

use super::INLINE_HOSTS;
use crate::site;

/// A query whose first label has any bytes.
fn ask_raw(server: &Sidecar, label: &[u8], zone: &str, record_type: RecordType) -> Message {
    let mut query = dns::query(zone, record_type);
    query.queries[0].name =
        Name::from_labels([label]).unwrap().append_domain(&dns::fqdn(zone)).unwrap();
    dns::udp(server.site.dns, &query)
}

#[test]
fn a_names_bytes_stay_data_in_a_template() {
    let server = site().start_block(
        r#"template IN TXT test {
            match ^([^.]*)
            answer "{{ .Name }} 60 IN TXT \"{{ index .Match 1 }}\" {{ index .Match 1 }}"
        }
        template IN MX test {
            match ^([^.]*)
            answer "{{ .Name }} 60 IN MX 10 {{ index .Match 1 }}.mail."
        }
        template IN A test {
            match ^([^.]*)
            answer "{{ .Name }} {{ index .Match 1 }} A 192.0.2.1"
        }
        template IN TXT cut.example {
            match ^(..)
            answer "{{ .Name }} TXT \"{{ index .Match 1 }}\" second"
        }"#,
    );
    for label in [
        &b"a b"[..],
        b"\" \"x",
        b"\nevil. 1 a 192.0.2.66",
        b"; (",
        b"\\",
        b"{{.remote}}",
        b"a.b",
        b"@",
        b"\xff\0",
    ] {
        let reply = ask_raw(&server, label, "test", RecordType::TXT);
        let data: Vec<_> = reply.answers.into_iter().map(|record| record.data).collect();
        assert_eq!(
            data,
            [RData::TXT(rdata::TXT::try_new([label, label].into_iter()).unwrap())],
            "{label:?}"
        );
        let reply = ask_raw(&server, label, "test", RecordType::MX);
        let target = Name::from_labels([label, b"mail"]).unwrap();
        assert_eq!(reply.answers[0].data, RData::MX(rdata::MX::new(10, target)), "{label:?}");
    }
    assert_eq!(server.ask("7.test", RecordType::A).answers[0].ttl, 7);
    for (label, zone, record_type) in
        [(&b"7 in txt"[..], "test", RecordType::A), (b"a\"", "cut.example", RecordType::TXT)]
    {
        let reply = ask_raw(&server, label, zone, record_type);
        assert_eq!(
            (reply.metadata.response_code, reply.answers.len()),
            (ResponseCode::ServFail, 0)
        );
    }
    let labels = [r#"section="answer""#, r#"zone="test.""#, r#"type="A""#, r#"class="IN""#];
    assert_eq!(server.metric("coredns_template_rr_failures_total", &labels), 1.0);
    assert_eq!(server.metric("coredns_template_template_failures_total", &[]), 1.0);
    assert_eq!(server.metric("coredns_template_matches_total", &labels[1..]), 2.0);
}

#[test]
fn a_template_computes_denies_and_explains_its_error() {
    let server = site().start_block(
        r#"template IN A test {
            match ^ip(?P<c>[0-9a-f]{2})(?P<d>[0-9a-f]{2})[.]
            answer "{{ .Name }} A 192.0.{{ parseInt .Group.c 16 8 }}.{{ parseInt .Group.d 16 8 -}} "
        }
        template ANY ANY blocked.example {
            rcode NXDOMAIN
            ederror 15 "by policy"
        }
        whoami"#,
    );
    let reply = server.ask("ip02fe.test", RecordType::A);
    assert_eq!((dns::answers(&reply), reply.answers[0].ttl), (vec!["192.0.2.254".into()], 3600));
    assert_eq!(server.rcode("other.test", RecordType::A), ResponseCode::ServFail);
    assert_eq!(server.rcode("blocked.example", RecordType::AXFR), ResponseCode::Refused);
    let query = dns::with_edns(dns::query("a.blocked.example", RecordType::MX), 1232, false);
    let reply = dns::udp(server.site.dns, &query);
    let error = Vec::try_from(reply.edns.as_ref().unwrap().option(15.into()).unwrap()).unwrap();
    assert_eq!(
        (reply.metadata.response_code, &error[..]),
        (ResponseCode::NXDomain, &b"\0\x0fby policy"[..])
    );
}

#[test]
fn loops_end_in_servfail() {
    let site = site();
    site.files
        .write("db", "@ SOA ns admin 1 1 1 1 1\na CNAME b\nb CNAME a\nout CNAME back.test.\n");
    let server = site.start_block(
        r#"errors
        dns64 { allow_ipv4 }
        rewrite name back.test out.zone
        rewrite continue name substring grow growgrowgrowgrowgrowgrowgrowgrowgrowgrowgrowgrowgrowgrow
        template IN ANY self.test { answer "{{ .Name }} CNAME {{ .Name }}" }
        template IN ANY longer.test { answer "{{ .Name }} CNAME a.{{ .Name }}" "{{ .Name }} CNAME b.{{ .Name }}" }
        file db zone"#,
    );
    for name in ["a.zone", "out.zone", "self.test", "longer.test", "xxxxxxxxxgrow.zone"] {
        for record_type in [RecordType::A, RecordType::AAAA] {
            assert_eq!(
                server.rcode(name, record_type),
                ResponseCode::ServFail,
                "{name} {record_type}"
            );
        }
    }
    for cause in ["lookups go more than 8 deep", "aliases loop", "invalid name after rewrite"] {
        server.process.wait_for_log(cause);
    }
}

#[test]
fn an_inner_lookup_lands_in_the_block_of_its_name() {
    let upstream = Scripted::constant([198, 51, 100, 1].into());
    let server = site().start(&format!(
        "test:$PORT {{\nbind $IP\ntemplate IN A {{\nmatch ^([a-z]+)\nanswer \"{{{{ .Name }}}} CNAME www.{{{{ index .Match 1 }}}}\"\n}}\n}}\n\
         example:$PORT {{\nbind $IP\nforward . {0}\n}}\nsecret:$PORT {{\nbind $IP\nacl {{ drop }}\nforward . {0}\n}}",
        upstream.address
    ));
    assert_eq!(server.addresses("example.test"), ["198.51.100.1", "www.example."]);
    assert_eq!(server.addresses("secret.test"), ["www.secret."]);
    assert_eq!(server.addresses("unserved.test"), ["www.unserved."]);
    assert_eq!(upstream.received().len(), 1);
}

#[test]
fn rewrite_changes_codes_and_ttls_and_takes_away_ad() {
    let upstream = Scripted::start(|it| {
        let mut reply = it.address_reply([198, 51, 100, 1].into(), 600);
        reply.metadata.authentic_data = true;
        it.send(&if it.name().starts_with("fail") {
            it.reply(ResponseCode::ServFail)
        } else {
            reply
        });
    });
    let server = site().start_block(&format!(
        "rewrite rcode prefix fail SERVFAIL NXDOMAIN\nrewrite rcode k8s.local NOERROR REFUSED\n\
         rewrite ttl low.example -30\nrewrite ttl high.example 900-\nrewrite continue ttl both.example 10-20\n\
         rewrite ttl both.example 5\nrewrite name moved.example www.example\n\
         {INLINE_HOSTS}\ncache\nforward . {}",
        upstream.address
    ));
    assert_eq!(server.rcode("fail.example", RecordType::A), ResponseCode::NXDomain);
    assert_eq!(server.rcode("k8s.local", RecordType::A), ResponseCode::Refused);
    for (name, ttl) in [("low.example", 30), ("high.example", 900), ("both.example", 10)] {
        (0..2).for_each(|_| {
            assert_eq!(server.ask(name, RecordType::A).answers[0].ttl, ttl, "{name}")
        });
    }
    let is_authentic = |name| {
        let query = dns::with_edns(dns::query(name, RecordType::A), 1232, true);
        dns::udp(server.site.dns, &query).metadata.authentic_data
    };
    assert_eq!([is_authentic("www.example"), is_authentic("moved.example")], [true, false]);
    assert_eq!(upstream.received_for("www.example.").len(), 1, "the cache sees the rewritten name");
}

#[test]
fn dns64_asks_again_after_an_error_and_passes_on_one_for_ipv4() {
    let upstream = Scripted::start(|it| match (it.query.queries[0].query_type, &*it.name()) {
        (RecordType::A, "odd.example.") => {
            it.send(&it.address_reply([198, 51, 100, 1].into(), 900))
        }
        (RecordType::AAAA, "broken.example.") => it.send(&it.reply(ResponseCode::NoError)),
        _ => it.send(&it.reply(ResponseCode::ServFail)),
    });
    let server = site().start_block(&format!(
        "dns64 {{\nallow_ipv4\n}}\n{INLINE_HOSTS}\nforward . {}",
        upstream.address
    ));
    let reply = server.ask("odd.example", RecordType::AAAA);
    assert_eq!(
        (dns::answers(&reply), reply.answers[0].ttl),
        (vec!["64:ff9b::c633:6401".into()], 600)
    );
    assert_eq!(server.rcode("broken.example", RecordType::AAAA), ResponseCode::ServFail);
    assert_eq!(dns::answers(&server.ask("a.k8s.local", RecordType::AAAA)), ["64:ff9b::c000:201"]);
    assert_eq!(server.metric("coredns_dns64_requests_translated_total", &[]), 3.0);
    assert_eq!(
        server.metric("coredns_dns_requests_total", &[]),
        4.0,
        "with the probe, and no inner lookup"
    );
}

#[test]
fn explain_gives_each_directives_account_and_counts_nothing() {
    let upstream = Scripted::silent();
    let server = site().start_block(&format!(
        "dns64\nany\nnsid node-1\nrewrite name old.test a.k8s.local\n{INLINE_HOSTS}\n\
         template IN A alias.test {{\nanswer \"{{{{ .Name }}}} CNAME www.example\"\n}}\n\
         forward example {}\nwhoami",
        upstream.address
    ));
    for (arguments, outcome, answer, account) in [
        (
            "old.test",
            "local",
            Some("old.test. 3600 IN A 192.0.2.1"),
            "Corefile:9 makes it a.k8s.local. A",
        ),
        ("old.test AAAA --from 2001:db8::7", "local", Some("64:ff9b::c000:201"), "`dns64` puts"),
        ("old.test AAAA", "local", None, "`dns64` acts only for clients on IPv6"),
        ("alias.test", "forwarded", None, "the `template` at Corefile:13 matches"),
        ("www.example ANY", "local", Some("HINFO"), "`any` answers"),
        ("who.test", "local", None, "`whoami` puts"),
        ("who.test", "local", None, "`nsid` tells clients that ask `node-1`"),
    ] {
        let words: Vec<_> = ["explain", "--json"].into_iter().chain(arguments.split(' ')).collect();
        let it = serde_json::from_slice::<Value>(&server.control(&words).stdout).unwrap()[0].take();
        let first = it["answer"][0].as_str();
        assert_eq!(
            first.map(|first| first.contains(answer.unwrap())),
            answer.map(|_| true),
            "{it}"
        );
        assert!(it["outcome"] == outcome && it.to_string().contains(account), "{arguments}: {it}");
    }
    assert!(upstream.received().is_empty());
    assert_eq!(server.metric("coredns_template_matches_total", &[]), 0.0);
}

#[test]
fn any_class_in_a_template_or_a_query_matches() {
    let server = site().start_block("template ANY TXT a.test {\nanswer \"{{.Name}} TXT {{.Class}}\"\n}\ntemplate IN TXT b.test {\nanswer \"{{.Name}} TXT {{.Class}}\"\n}");
    for (name, class, expected) in [
        ("a.test", dns::DNSClass::CH, &["CH"][..]),
        ("b.test", dns::DNSClass::ANY, &["IN"]),
        ("b.test", dns::DNSClass::CH, &[]),
    ] {
        let mut query = dns::query(name, RecordType::TXT);
        query.queries[0].set_query_class(class);
        assert_eq!(dns::answers(&dns::udp(server.site.dns, &query)), expected, "{name} {class}");
    }
}

#[test]
fn a_name_cannot_add_to_a_list_of_service_parameters() {
    let server = site().start_block("template IN HTTPS dns://test:53 {\nmatch ^([\\w-\\\\]+)\nanswer \"{{.Name}} HTTPS 1 . alpn={{index .Match 1}}\"\n}");
    let code = |label| ask_raw(&server, label, "test", RecordType::HTTPS).metadata.response_code;
    assert_eq!(code(b"h3-29"), ResponseCode::NoError);
    for label in [&b"a,b"[..], b"a b", b"a;b", b"\"a\""] {
        assert_eq!(code(label), ResponseCode::ServFail, "{label:?}");
    }
}

#[test]
fn dns64_translates_after_a_refusal_of_aaaa() {
    let server = site().start_block("dns64 {\nallow_ipv4\n}\ntemplate IN AAAA {\nrcode REFUSED\n}\ntemplate IN A {\nanswer \"{{.Name}} A 192.0.2.1\"\n}");
    assert_eq!(dns::answers(&server.ask("a.test", RecordType::AAAA)), ["64:ff9b::c000:201"]);
}
