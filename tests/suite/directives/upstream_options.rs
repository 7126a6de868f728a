//! The options of `forward` and `cache` that say where an upstream is, and which of its replies counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use testbed::dns::{self, RData, Record, RecordType, ResponseCode, rdata};
use testbed::namespace::{add_address, cover, isolated};
use testbed::scripted::{Exchange, Scripted};
use testbed::wait::wait_until;

use crate::site;

fn answer_with(host: u8) -> impl Fn(&Exchange) + Send + Sync {
    move |it| it.send(&it.address_reply([198, 51, 100, host].into(), 1))
}

/// Says that `name` is at 127.0.0.N, with a TTL of 1 s, and fails while N is 0.
fn resolver_of(name: &'static str, host: Arc<AtomicU8>) -> impl Fn(&Exchange) + Send + Sync {
    move |it| match (it.query.queries[0].query_type, host.load(Ordering::SeqCst)) {
        (_, 0) => it.send(&it.reply(ResponseCode::ServFail)),
        _ if it.name() != name => it.send(&it.reply(ResponseCode::NXDomain)),
        (RecordType::A, host) => it.send(&it.address_reply([127, 0, 0, host].into(), 1)),
        _ => it.send(&it.reply(ResponseCode::NoError)),
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_host_name_is_followed_and_its_last_address_outlasts_the_resolver() {
    isolated(|| {
        let _upstreams = [2, 3]
            .map(|host| Scripted::start_at(([127, 0, 0, host], 54).into(), answer_with(host)));
        let host = Arc::new(AtomicU8::new(2));
        let resolver = Scripted::start(resolver_of("dns.example.", host.clone()));
        let server = site().start_block(&format!(
            "forward . dns.example:54 {{\nresolver {}\n}}",
            resolver.address
        ));
        assert_eq!(server.addresses("www.test"), ["198.51.100.2"]);
        host.store(3, Ordering::SeqCst);
        server.wait_for_addresses("www.test", &["198.51.100.3"]);
        host.store(0, Ordering::SeqCst);
        server.process.wait_for_log("cannot look up upstream dns.example");
        assert_eq!(server.addresses("www.test"), ["198.51.100.3"]);
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_host_name_is_found_as_the_system_would_but_never_through_ourselves() {
    isolated(|| {
        add_address("192.0.2.53");
        let _upstreams = [2, 3]
            .map(|host| Scripted::start_at(([127, 0, 0, host], 54).into(), answer_with(host)));
        let script = resolver_of("dns.corp.example.", Arc::new(2.into()));
        let _resolver = Scripted::start_at(([192, 0, 2, 53], 53).into(), script);
        let mut site = site();
        site.dns.set_port(53);
        cover(
            "/etc/resolv.conf",
            &site.expand("search corp.example\nnameserver $IP\nnameserver 192.0.2.53\n"),
        );
        cover("/etc/hosts", "127.0.0.3 listed\n");
        let server = site.start_block("log\nforward a dns:54\nforward b listed:54");
        assert_eq!(
            [server.addresses("www.a"), server.addresses("www.b")],
            [["198.51.100.2"], ["198.51.100.3"]]
        );
        let query_for = |name| format!(" IN {name}");
        server.process.wait_for_log(&query_for("www.b."));
        assert!(!server.process.log().contains(&query_for("dns.")), "{}", server.process.log());
    });
}

#[test]
fn queries_leave_from_the_source_address_and_the_log_names_their_upstream() {
    let (upstream, source) = (Scripted::start(answer_with(1)), "127.0.0.9");
    let server = site().start_block(&format!(
        "log . \"{{name}} via {{/forward/upstream}}\"\ncache\nforward . {} {{\nsource_address {source}\n}}",
        upstream.address
    ));
    server.ask("udp.example", RecordType::A);
    server.ask("udp.example", RecordType::A);
    dns::tcp(server.site.dns, &dns::query("tcp.example", RecordType::A));
    let seen: Vec<_> =
        upstream.received().iter().map(|it| (it.is_tcp(), it.peer.ip().to_string())).collect();
    assert_eq!(seen, [(false, source.into()), (true, source.into())]);
    let expected =
        [&upstream.address.to_string(), "-"].map(|it| format!("[INFO] udp.example. via {it}"));
    assert_eq!(super::logs::final_lines(server, "udp.example."), expected);
}

#[test]
fn no_data_goes_to_the_next_forward() {
    let first = Scripted::start(|it| match &*it.name() {
        "empty.example." => it.send(&it.reply(ResponseCode::NoError)),
        "absent.example." => it.send(&it.reply(ResponseCode::NXDomain)),
        _ => answer_with(1)(it),
    });
    let second = Scripted::start(answer_with(2));
    let server = site().start_block(&format!(
        "forward . {} {{\nnext_on_nodata\n}}\nforward . {}",
        first.address, second.address
    ));
    assert_eq!(server.addresses("empty.example"), ["198.51.100.2"]);
    assert_eq!(server.addresses("www.example"), ["198.51.100.1"]);
    assert_eq!(server.addresses("absent.example"), [""; 0]);
}

#[test]
fn a_stale_answer_has_its_ttl_beats_a_denial_and_is_not_asked_for_again_at_once() {
    for mode in ["immediate", "verify 0"] {
        let upstream = Scripted::start(answer_with(1));
        let server = site().start_block(&format!(
            "cache 1 {{\nserve_stale 1h {mode} 30s 5m\nserve_stale_policy prefer_positive\n}}\nforward . {}",
            upstream.address
        ));
        server.ask("www.example", RecordType::A);
        upstream.set_script(|it| {
            let mut reply = it.reply(ResponseCode::NXDomain);
            let soa = rdata::SOA::new(dns::fqdn("."), dns::fqdn("."), 1, 1, 1, 1, 60);
            reply.add_authority(Record::from_rdata(dns::fqdn("example"), 60, RData::SOA(soa)));
            it.send(&reply);
        });
        // A second name goes stale later, and so tells when a new fetch of the first would be due.
        let is_stale = |name| server.ask(name, RecordType::A).answers[0].ttl == 30;
        wait_until("a stale answer", || is_stale("www.example") && upstream.received().len() == 2);
        wait_until("the denial", || server.metric("sidecar_dns_forwards_in_flight", &[]) == 0.0);
        upstream.set_script(answer_with(2));
        for later in ["one.example", "two.example"] {
            wait_until("a second to pass", || {
                assert_eq!(server.addresses("www.example"), ["198.51.100.1"], "{mode}");
                server.ask(later, RecordType::A);
                upstream.received_for(&format!("{later}.")).len() > 1
            });
        }
        assert_eq!(upstream.received_for("www.example.").len(), 2, "{mode}");
    }
}

#[test]
fn nodelocals_placeholder_takes_its_address_from_the_environment() {
    let upstreams = [1, 2].map(|host| Scripted::start(answer_with(host)));
    let [preferred, fallback] = upstreams.each_ref().map(|it| it.address.to_string());
    for (service, expected) in [(&*preferred, "198.51.100.1"), ("", "198.51.100.2")] {
        let site = site();
        site.write_corefile(
            ".:$PORT {\nbind $IP __PILLAR__DNS__SERVER__\nforward . __PILLAR__CLUSTER__DNS__\n}",
        );
        let mut command = site.serve_command();
        command.env_remove("CLUSTER_DNS").env("KUBE_DNS_UPSTREAM_SERVICE_HOST", "");
        let refusal = command.output().unwrap();
        let log = String::from_utf8_lossy(&refusal.stderr);
        assert!(
            refusal.status.code() == Some(1) && log.contains("[ERROR] Corefile:3: `__PILLAR__"),
            "{log}"
        );
        command.env("KUBE_DNS_UPSTREAM_SERVICE_HOST", service).env("CLUSTER_DNS", &fallback);
        assert_eq!(site.start_with(&mut command).addresses("www.example"), [expected]);
    }
}
