//! Replies arrive as the upstream sent them.

use testbed::dns::RecordType::{self, A, AAAA, DNSKEY, MX, SRV, TXT, Unknown};
use testbed::dns::{self, ResponseCode, rdata};
use testbed::peers::{Peer, ZONE};
use testbed::process::{command, run};
use testbed::scripted::Scripted;
use testbed::wait::PATIENCE;

use super::{fail_with, forward, host, serve};

fn zone() -> String {
    let long = "a-name-that-is-long-enough-to-matter-when-it-is-repeated";
    let mut zone = format!(
        "www A 192.0.2.80\nalias CNAME middle\nmiddle CNAME www\n@ MX 10 www\n_x._tcp SRV 1 2 3 www\n\
         odd TYPE65280 \\# 4 c00c0102\nchild NS ns.child\nns.child A 192.0.2.54\ntop CNAME {long}\n"
    );
    zone.extend((1..=20).map(|host| format!("{long} A 192.0.2.{host}\n")));
    zone.extend((1..=20).map(|line| format!("big TXT {line}{}\n", "x".repeat(200))));
    zone
}

const QUESTIONS: [(&str, RecordType); 11] = [
    ("www.example.test", A),
    ("WWW.Example.Test", A),
    ("www.example.test", AAAA),
    ("absent.example.test", A),
    ("alias.example.test", A),
    ("example.test", MX),
    ("_x._tcp.example.test", SRV),
    ("odd.example.test", Unknown(65_280)),
    ("below.child.example.test", A),
    ("top.example.test", A),
    ("refused.example", A),
];

fn assert_relays(upstream: &Peer, dnssec_ok: bool) {
    let server = serve(&forward(&[upstream.address], ""));
    for (name, record_type) in QUESTIONS {
        let query = dns::with_edns(dns::query(name, record_type), 1232, dnssec_ok);
        for ask in [dns::udp, dns::tcp] {
            let (mut direct, mut relayed) =
                (ask(upstream.address, &query), ask(server.site.dns, &query));
            // Each hop states its own size.
            for edns in [&mut direct.edns, &mut relayed.edns] {
                edns.as_mut().unwrap().set_max_payload(512);
            }
            // The text has the TTLs, which equality leaves out.
            assert_eq!(
                relayed.to_string().to_lowercase(),
                direct.to_string().to_lowercase(),
                "{name}"
            );
            assert_eq!(relayed, direct, "{name}");
            assert!(relayed.queries[0].name.eq_case(&query.queries[0].name));
        }
    }
}

#[test]
#[ignore = "needs nsd"]
fn denials_refusals_chains_referrals_and_unknown_types_are_relayed() {
    assert_relays(&Peer::nsd(&zone()), false);
}

#[test]
#[ignore = "needs nsd"]
fn the_clients_size_limit_is_applied_to_the_whole_answer() {
    let upstream = Peer::nsd(&zone());
    let server = serve(&format!("cache\n{}", forward(&[upstream.address], "prefer_udp")));
    // From the upstream, and then from the cache.
    for _ in 0..2 {
        let compressed = server.ask("top.example.test", A);
        assert_eq!((compressed.answers.len(), compressed.metadata.truncation), (21, false));

        let big = dns::query("big.example.test", TXT);
        let packet = dns::try_udp(server.site.dns, &dns::encode(&big), PATIENCE).unwrap();
        let cut = dns::decode(&packet);
        assert!(packet.len() <= 512);
        assert_eq!((cut.answers.len(), cut.metadata.truncation), (2, true));
        let whole = dns::tcp(server.site.dns, &big);
        assert_eq!((whole.answers.len(), whole.metadata.truncation), (20, false));
    }
}

#[test]
#[ignore = "needs knotd delv"]
fn a_signed_zone_validates_through_us() {
    let upstream = Peer::signing_knot(&zone());
    assert_relays(&upstream, true);

    let keys = dns::udp(upstream.address, &dns::with_edns(dns::query(ZONE, DNSKEY), 1232, false));
    let key = keys.answers.iter().find_map(|record| match &record.data {
        dns::RData::Unknown { rdata, .. } if rdata.anything.starts_with(&[1, 1]) => {
            Some(&rdata.anything)
        }
        _ => None,
    });
    let key = key.expect("a key-signing key");
    let anchor = |material: &[u8]| {
        let text = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, material);
        upstream.files.write(
            "anchor",
            format!("trust-anchors {{ {ZONE}. static-key 257 3 {} \"{text}\"; }};", key[3]),
        )
    };
    let server = serve(&format!("cache\n{}", forward(&[upstream.address], "")));
    let delv = |anchor: &std::path::Path, name: &str| {
        let mut delv = command("delv");
        delv.arg(format!("@{}", server.site.dns.ip()))
            .args(["-p", &server.site.dns.port().to_string()]);
        run(delv.arg("-a").arg(anchor).arg(format!("+root={ZONE}")).arg(name))
    };
    // An answer without signatures is in the cache first, and must not be given to delv.
    assert_eq!(server.addresses("www.example.test"), ["192.0.2.80"]);
    for name in ["www.example.test", "alias.example.test", "absent.example.test"].repeat(2) {
        let output = delv(&anchor(&key[4..]), name);
        assert!(output.contains("fully validated"), "{output}");
    }
    let mut wrong = key[4..].to_vec();
    wrong[0] ^= 1;
    assert!(!delv(&anchor(&wrong), "www.example.test").contains("fully validated"));
}

#[test]
fn flags_and_end_to_end_options_pass_and_cookies_do_not() {
    let upstream = Scripted::start(|exchange| {
        let mut reply = exchange.address_reply(host(1), 60);
        reply.metadata.authentic_data = true;
        exchange.send(&reply);
    });
    let server = serve(&forward(&[upstream.address], ""));
    let mut query = dns::with_edns(dns::query("a.example", A), 4096, true);
    query.metadata.checking_disabled = true;
    query.metadata.recursion_desired = false;
    let custom = rdata::opt::EdnsOption::Unknown(65_001, vec![7]);
    let options = query.edns.as_mut().unwrap().options_mut();
    options.insert(rdata::opt::EdnsOption::Unknown(10, vec![1; 8]));
    options.insert(custom.clone());

    let reply = dns::udp(server.site.dns, &query);
    let sent = upstream.received_for("a.example.").remove(0).query;
    for message in [&sent, &reply] {
        let (flags, edns) = (message.metadata, message.edns.as_ref().unwrap());
        assert!(
            flags.checking_disabled
                && flags.authentic_data
                && !flags.recursion_desired
                && edns.flags().dnssec_ok
        );
        assert_eq!(
            edns.options().as_ref().iter().map(|(_, option)| option).collect::<Vec<_>>(),
            [&custom]
        );
    }
    assert!(!server.ask("a.example", A).metadata.authentic_data, "AD is only for those who ask");
}

#[test]
fn an_upstream_without_edns_is_asked_without() {
    let upstream = Scripted::start(|exchange| {
        let mut reply = exchange.address_reply(host(1), 60);
        if reply.edns.take().is_some() {
            reply = dns::Message::error_msg(
                reply.metadata.id,
                dns::OpCode::Query,
                ResponseCode::FormErr,
            );
        }
        exchange.send(&reply);
    });
    assert_eq!(serve(&forward(&[upstream.address], "")).addresses("a.example"), ["198.51.100.1"]);
}

#[test]
fn zones_exceptions_and_next_choose_among_forwards() {
    let [first, last] = [Scripted::constant(host(1)), Scripted::constant(host(2))];
    let server = serve(&format!(
        "forward corp {} {{\nexcept public.corp\nnext NXDOMAIN\n}}\nforward . {}",
        first.address, last.address
    ));
    assert_eq!(server.addresses("a.corp"), ["198.51.100.1"]);
    assert_eq!(server.addresses("a.public.corp"), ["198.51.100.2"]);
    assert_eq!(server.addresses("a.example"), ["198.51.100.2"]);
    first.set_script(fail_with(ResponseCode::NXDomain));
    assert_eq!(server.addresses("a.corp"), ["198.51.100.2"]);
    first.set_script(fail_with(ResponseCode::Refused));
    assert_eq!(super::code(&server, "a.corp"), ResponseCode::Refused);
}

#[test]
fn a_resolv_conf_is_followed() {
    let [first, second] = [Scripted::constant(host(1)), Scripted::constant(host(2))];
    let site = crate::site();
    site.files.write(
        "resolv.conf",
        format!("options nonsense\nnameserver what\nnameserver {}\n", first.address),
    );
    let server = site.start_block("forward . ./resolv.conf");
    assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    server.process.wait_for_log("./resolv.conf:2: nameserver skipped: `what` is not an IP address");
    server.site.files.replace("resolv.conf", format!("nameserver {}\n", second.address));
    server.wait_for_addresses("a.example", &["198.51.100.2"]);
    server.site.files.write("resolv.conf", "");
    server.process.wait_for_log("names no nameserver");
    assert_eq!(server.addresses("a.example"), ["198.51.100.2"]);
}

/// Gives `answers` addresses, and 40 more in the additional section.
fn with_additionals(answers: usize) -> Scripted {
    Scripted::start(move |exchange| {
        let mut reply = exchange.address_reply(host(1), 60);
        reply.additionals = vec![reply.answers[0].clone(); 40];
        reply.answers = vec![reply.answers[0].clone(); answers];
        exchange.send(&reply);
    })
}

#[test]
fn only_a_cut_in_the_answer_sets_tc() {
    for (answers, expected) in [(30, (30, 0, false)), (31, (30, 0, true))] {
        let upstream = with_additionals(answers);
        let reply = serve(&forward(&[upstream.address], "")).ask("a.example", A);
        let found = (reply.answers.len(), reply.additionals.len(), reply.metadata.truncation);
        assert_eq!(found, expected);
    }
}

#[test]
fn a_full_reply_keeps_its_client_subnet() {
    let subnet = rdata::opt::EdnsOption::Subnet("192.0.2.0/24".parse().unwrap());
    // 29 addresses fit in 512 bytes only without the option.
    for (answers, is_truncated) in [(28, false), (29, true)] {
        let upstream = with_additionals(answers);
        let mut query = dns::with_edns(dns::query("a.example", A), 512, false);
        query.edns.as_mut().unwrap().options_mut().insert(subnet.clone());
        let reply = dns::udp(serve(&forward(&[upstream.address], "")).site.dns, &query);
        assert_eq!((reply.answers.len(), reply.metadata.truncation), (28, is_truncated));
        assert_eq!(reply.edns.unwrap().option(8.into()), Some(&subnet));
    }
}
