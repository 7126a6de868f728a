//! The cache, from outside. Its rules over time are tested beside it.

use testbed::dns::{self, Message, RecordType, ResponseCode, rdata};
use testbed::peers::Peer;
use testbed::scripted::Scripted;
use testbed::wait::{PATIENCE, wait_for, wait_until};

use super::{answer_with, code, deny, fail_with, forward, host, serve};

#[test]
#[ignore = "needs nsd"]
fn answers_and_denials_outlive_their_server() {
    let upstream = Peer::nsd("www A 192.0.2.80");
    let server = serve(&format!("cache 200\n{}", forward(&[upstream.address], "")));
    let questions = [
        ("www.example.test", RecordType::A),
        ("www.example.test", RecordType::MX),
        ("absent.example.test", RecordType::A),
    ];
    let first = questions.map(|(name, record_type)| server.ask(name, record_type));
    // The zone's TTL is 300, and its denials last 120.
    assert_eq!(
        first.each_ref().map(|reply| reply.all_sections().next().unwrap().ttl),
        [200, 120, 120]
    );
    drop(upstream);

    for ((name, record_type), first) in questions.into_iter().zip(first) {
        let again = server.ask(&name.to_uppercase(), record_type);
        assert_eq!(again.metadata.response_code, first.metadata.response_code);
        assert!(again.all_sections().eq(first.all_sections()));
        assert_eq!(again.queries[0].name.to_ascii(), format!("{}.", name.to_uppercase()));
    }
    wait_until("the TTL to count down", || {
        server.ask("www.example.test", RecordType::A).answers[0].ttl < 200
    });
}

#[test]
fn whatever_can_change_an_answer_is_part_of_the_key() {
    fn option(query: &mut Message, code: u16, data: &[u8]) {
        query
            .edns
            .as_mut()
            .unwrap()
            .options_mut()
            .insert(rdata::opt::EdnsOption::Unknown(code, data.into()));
    }
    type Change = fn(&mut Message);
    let upstream = Scripted::constant(host(1));
    let server = serve(&format!("cache\n{}", forward(&[upstream.address], "")));
    let ask = |change: Change| {
        let mut query = dns::with_edns(dns::query("a.example", RecordType::A), 1232, false);
        change(&mut query);
        dns::udp(server.site.dns, &query);
        upstream.received_for("a.example.").len()
    };
    let distinct: [Change; 6] = [
        |_| {},
        |query| _ = query.edns.as_mut().unwrap().set_dnssec_ok(true),
        |query| query.metadata.checking_disabled = true,
        |query| query.metadata.recursion_desired = false,
        |query| option(query, 8, &[0, 1, 24, 0, 192, 0, 2]),
        |query| option(query, 8, &[0, 1, 24, 0, 198, 51, 100]),
    ];
    for (count, change) in (1..).zip(distinct) {
        assert_eq!([ask(change), ask(change)], [count; 2]);
    }
    let alike: [Change; 3] = [
        |query| query.edns = None,
        |query| option(query, 10, &[9; 8]),
        |query| query.metadata.authentic_data = true,
    ];
    assert_eq!(alike.map(ask), [6; 3]);
}

#[test]
fn a_new_local_name_is_not_hidden_by_a_cached_answer() {
    let upstream = Scripted::constant(host(1));
    let site = crate::site();
    site.files.write("hosts", "");
    let server = site.start_block(&format!(
        "cache\nhosts hosts api.internal.*\n{}",
        forward(&[upstream.address], "")
    ));
    assert_eq!(server.addresses("api.internal.example"), ["198.51.100.1"]);
    server.site.files.write("hosts", "192.0.2.5 api.internal.example");
    server.wait_for_addresses("api.internal.example", &["192.0.2.5"]);
}

fn cache_with(option: &str, upstream: &Scripted) -> testbed::sidecar::Sidecar {
    serve(&format!(
        "cache {{\nsuccess 100 3600 0\n{option}\n}}\n{}",
        forward(&[upstream.address], "read_timeout 10m")
    ))
}

#[test]
fn stale_answers_cover_errors_and_silence_and_give_way_to_fresh_ones() {
    for mode in ["verify", "immediate"] {
        let upstream = Scripted::start(answer_with(1, 1));
        let server = cache_with(&format!("serve_stale 1h {mode}"), &upstream);
        for name in ["error.example", "silent.example"] {
            assert_eq!(server.addresses(name), ["198.51.100.1"]);
        }
        upstream.set_script(|exchange| {
            if exchange.name() != "silent.example." {
                fail_with(ResponseCode::ServFail)(exchange);
            }
        });
        for name in ["error.example", "silent.example"] {
            wait_until("a stale answer after a failed refresh", || {
                let reply = server.ask(name, RecordType::A);
                assert_eq!(dns::answers(&reply), ["198.51.100.1"], "{mode}");
                reply.answers[0].ttl == 0 && upstream.received_for(&format!("{name}.")).len() > 1
            });
        }
        assert!(server.metric("coredns_cache_served_stale_total", &[]) >= 2.0);
        upstream.set_script(answer_with(2, 60));
        server.wait_for_addresses("error.example", &["198.51.100.2"]);
    }
}

#[test]
fn verify_asks_the_upstream_before_it_serves_stale() {
    let upstream = Scripted::start(answer_with(1, 1));
    let server = cache_with("serve_stale 1h verify", &upstream);
    assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    upstream.set_script(answer_with(2, 60));
    server.wait_for_addresses("a.example", &["198.51.100.2"]);
    assert_eq!(server.metric("coredns_cache_served_stale_total", &[]), 0.0);
}

#[test]
fn without_serve_stale_an_expired_answer_is_gone() {
    let upstream = Scripted::start(answer_with(1, 1));
    let server = cache_with("", &upstream);
    assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    upstream.set_script(fail_with(ResponseCode::ServFail));
    wait_until("the answer to expire", || code(&server, "a.example") == ResponseCode::ServFail);
}

#[test]
fn popular_answers_are_fetched_before_they_expire() {
    let upstream = Scripted::start(answer_with(1, 10));
    let server = cache_with("prefetch 3 1m 90%", &upstream);
    assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    upstream.set_script(answer_with(2, 600));
    server.wait_for_addresses("a.example", &["198.51.100.2"]);
    assert_eq!(server.metric("coredns_cache_misses_total", &[]), 1.0);
    assert!(server.metric("coredns_cache_prefetch_total", &[]) >= 1.0);
}

#[test]
fn a_stale_denial_has_its_own_extended_error() {
    let upstream = Scripted::start(|exchange| match &*exchange.name() {
        "absent.example." => deny(1)(exchange),
        _ => answer_with(1, 1)(exchange),
    });
    let server = cache_with("denial 100 3600 0\nserve_stale", &upstream);
    let extended_error = |name| {
        let query = dns::with_edns(dns::query(name, RecordType::A), 1232, false);
        dns::udp(server.site.dns, &query).edns.unwrap().option(15.into()).cloned()
    };
    for (name, code) in [("absent.example", 19), ("present.example", 3)] {
        let error = wait_for("a stale reply", PATIENCE, || extended_error(name));
        assert_eq!(error, rdata::opt::EdnsOption::Unknown(15, vec![0, code]));
    }
}

#[test]
fn a_timeout_is_not_kept() {
    let upstream = Scripted::silent();
    let options = "read_timeout 500ms\nmax_connect_attempts 1\nmax_fails 0";
    let server = serve(&format!("cache\n{}", forward(&[upstream.address], options)));
    assert_eq!(code(&server, "a.example"), ResponseCode::ServFail);
    assert_eq!(server.metric("coredns_cache_entries", &[]), 0.0);
    upstream.set_script(answer_with(1, 60));
    server.wait_for_addresses("a.example", &["198.51.100.1"]);
}

#[test]
fn an_empty_reply_without_an_soa_is_kept_and_served_stale() {
    let upstream = Scripted::start(fail_with(ResponseCode::NoError));
    let server = cache_with("denial 100 1 0\nserve_stale", &upstream);
    let ask = || server.ask("a.example", RecordType::AAAA).metadata.response_code;
    assert_eq!(ask(), ResponseCode::NoError);
    upstream.set_script(|_| {});
    wait_until("a stale reply", || {
        assert_eq!(ask(), ResponseCode::NoError);
        server.metric("coredns_cache_served_stale_total", &[]) > 0.0
    });
}

#[test]
fn what_the_servers_of_an_earlier_resolv_conf_said_is_dropped() {
    let [old, new] = [Scripted::start(deny(3600)), Scripted::constant(host(2))];
    let site = crate::site();
    site.files.write("resolv.conf", format!("nameserver {}\n", old.address));
    let server = site.start_block("cache\nforward . ./resolv.conf");
    (0..2).for_each(|_| assert_eq!(code(&server, "a.example"), ResponseCode::NXDomain));
    assert_eq!(old.received_for("a.example.").len(), 1);
    server.site.files.replace("resolv.conf", format!("nameserver {}\n", new.address));
    server.wait_for_addresses("a.example", &["198.51.100.2"]);
}
