//! Upstreams that are silent, gone or overwhelmed. How soon things happen is tested on a paused clock,
//! beside the forwarder.

use std::sync::atomic::{AtomicBool, Ordering};

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::http;
use testbed::net::unique_address;
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;
use testbed::wait::wait_until;

use super::{
    LOCAL, NO_TIMEOUT, answer_with, ask_later, code, deny, fail_with, forward, host, reply_on,
    serve,
};

fn healthy_upstreams(server: &Sidecar) -> f64 {
    server.metric("sidecar_dns_upstream_healthy", &[])
}

#[test]
fn a_silent_upstream_is_passed_over_and_then_left_out() {
    let [silent, good] = [Scripted::silent(), Scripted::constant(host(2))];
    let server = serve(&forward(
        &[silent.address, good.address],
        &format!("policy round_robin\n{NO_TIMEOUT}"),
    ));
    assert_eq!(server.addresses("first.example"), ["198.51.100.2"]);
    assert_eq!(silent.received_for("first.example.").len(), 1);
    (0..2).for_each(|_| assert_eq!(server.addresses("later.example"), ["198.51.100.2"]));
    assert!(silent.received_for("later.example.").is_empty());
}

#[test]
fn a_refused_port_fails_over_and_health_checks_bring_it_back() {
    for transport in ["prefer_udp", "force_tcp"] {
        let (closed, good) = (unique_address(), Scripted::constant(host(2)));
        let options = format!(
            "policy sequential\nhealth_check 20ms no_rec domain probe.test\n{transport}\n{NO_TIMEOUT}"
        );
        let server = serve(&forward(&[closed, good.address], &options));
        assert_eq!(server.addresses("a.example"), ["198.51.100.2"]);
        server.process.wait_for_log(&format!("upstream {closed} is down: Connection refused"));
        assert_eq!(healthy_upstreams(&server), 1.0);

        let back = Scripted::start_at(closed, answer_with(1, 60));
        wait_until("the health check to succeed", || healthy_upstreams(&server) == 2.0);
        let probe = back.received_for("probe.test.").remove(0).query;
        assert!(probe.queries[0].query_type == RecordType::NS && !probe.metadata.recursion_desired);
        assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    }
}

#[test]
fn with_all_down_one_is_still_tried_unless_told_not_to() {
    for (option, expected) in
        [("", ResponseCode::NoError), ("failfast_all_unhealthy_upstreams", ResponseCode::ServFail)]
    {
        let upstream = Scripted::silent();
        let server = serve(&forward(&[upstream.address], option));
        assert_eq!(code(&server, "a.example"), ResponseCode::ServFail);
        wait_until("the upstream to be down", || healthy_upstreams(&server) == 0.0);
        // It answers all but the health check.
        upstream.set_script(|exchange| {
            if exchange.name() != "." {
                answer_with(1, 60)(exchange);
            }
        });
        assert_eq!(code(&server, "b.example"), expected, "{option}");
        assert!(server.metric("coredns_forward_healthcheck_broken_total", &[]) >= 1.0);
    }
}

#[test]
fn corednss_health_probe_is_answered_while_the_upstream_is_silent() {
    let upstream = Scripted::silent();
    let server = serve(&forward(&[upstream.address], NO_TIMEOUT));
    assert_eq!(server.ask(".", RecordType::NS).metadata.response_code, ResponseCode::ServFail);
}

#[test]
fn a_lost_packet_is_sent_again() {
    let has_lost_one = AtomicBool::new(false);
    let upstream = Scripted::start(move |exchange| {
        if has_lost_one.swap(true, Ordering::Relaxed) {
            answer_with(1, 60)(exchange);
        }
    });
    assert_eq!(
        serve(&forward(&[upstream.address], NO_TIMEOUT)).addresses("a.example"),
        ["198.51.100.1"]
    );
}

#[test]
fn error_replies_fail_over_only_if_listed() {
    let [failing, good] =
        [Scripted::start(fail_with(ResponseCode::ServFail)), Scripted::constant(host(2))];
    for (options, expected) in [
        ("", ResponseCode::ServFail),
        ("failover SERVFAIL", ResponseCode::NoError),
        ("failover SERVFAIL\nmax_connect_attempts 1", ResponseCode::ServFail),
    ] {
        let server = serve(&forward(
            &[failing.address, good.address],
            &format!("policy sequential\n{options}"),
        ));
        assert_eq!(code(&server, "a.example"), expected, "{options}");
    }
}

#[test]
fn policies_spread_the_queries() {
    let upstreams = [Scripted::constant(host(1)), Scripted::constant(host(2))];
    for (policy, to_first) in
        [("sequential", 99..=100), ("round_robin", 49..=51), ("random", 20..=80)]
    {
        let server = serve(&forward(
            &upstreams.each_ref().map(|upstream| upstream.address),
            &format!("policy {policy}"),
        ));
        let count = (0..100).filter(|_| server.addresses("a.example") == ["198.51.100.1"]).count();
        assert!(to_first.contains(&count), "{policy} sent {count} of 100 to the first");
    }
}

#[test]
fn many_clients_with_one_question_share_one_upstream_query() {
    let upstream = Scripted::silent();
    let server = serve(&forward(&[upstream.address], NO_TIMEOUT));
    let clients: Vec<_> = (0..200)
        .map(|number| ask_later(&server, ["same.example", "SAME.example"][number % 2]))
        .collect();
    wait_until("all to be waiting", || {
        server.metric("sidecar_dns_forwards_in_flight", &[]) == 200.0
    });
    wait_until("the upstream query", || !upstream.received_for("same.example.").is_empty());
    let received = upstream.received_for("same.example.");
    answer_with(1, 60)(&received[0]);
    for client in &clients {
        assert_eq!(dns::answers(&reply_on(client)), ["198.51.100.1"]);
    }
    // A very slow machine may see the one resend.
    assert!(received.len() <= 2, "{} upstream queries", received.len());
    assert_eq!(server.metric("coredns_proxy_request_duration_seconds_count", &["NOERROR"]), 1.0);
}

#[test]
fn past_the_limit_a_flood_is_refused_and_our_own_names_go_on() {
    let upstream = Scripted::silent();
    let server = serve(&format!(
        "cache\n{}",
        forward(&[upstream.address], &format!("max_concurrent 100\n{NO_TIMEOUT}"))
    ));
    let _held: Vec<_> =
        (0..100).map(|number| ask_later(&server, &format!("held{number}.example"))).collect();
    wait_until("the limit to be reached", || {
        server.metric("sidecar_dns_forwards_in_flight", &[]) == 100.0
    });
    for number in 0..2000 {
        assert_eq!(code(&server, &format!("flood{number}.example")), ResponseCode::Refused);
    }
    assert_eq!(server.addresses(LOCAL), ["192.0.2.5"]);
    assert_eq!(http::get(server.site.http, "/health").status, 200);
    assert_eq!(server.metric("coredns_forward_max_concurrent_rejects_total", &[]), 2000.0);

    upstream.set_script(answer_with(1, 60));
    upstream.received().iter().for_each(answer_with(1, 60));
    wait_until("the places to be given back", || {
        server.metric("sidecar_dns_forwards_in_flight", &[]) == 0.0
    });
    assert_eq!(server.addresses("after.example"), ["198.51.100.1"]);
}

#[test]
fn a_truncated_reply_that_tcp_cannot_complete_fails_over() {
    let cutting = Scripted::start(|exchange| {
        let mut reply = exchange.reply(ResponseCode::NoError);
        reply.metadata.truncation = true;
        if exchange.is_tcp() { exchange.hang_up() } else { exchange.send(&reply) }
    });
    let good = Scripted::constant(host(2));
    let query = dns::query("a.example", RecordType::A);
    let with_spare = serve(&forward(&[cutting.address, good.address], "policy sequential"));
    assert_eq!(dns::answers(&dns::tcp(with_spare.site.dns, &query)), ["198.51.100.2"]);

    let alone = serve(&forward(&[cutting.address], ""));
    assert!(dns::udp(alone.site.dns, &query).metadata.truncation);
    assert_eq!(dns::tcp(alone.site.dns, &query).metadata.response_code, ResponseCode::ServFail);
}

#[test]
fn a_forward_after_next_has_its_own_limit() {
    let [denying, silent] =
        [Scripted::start(fail_with(ResponseCode::NXDomain)), Scripted::silent()];
    let second = forward(&[silent.address], &format!("max_concurrent 1\n{NO_TIMEOUT}"));
    let server = serve(&(forward(&[denying.address], "next NXDOMAIN") + &second));
    let _held = ask_later(&server, "held.example");
    wait_until("the query to be held", || !silent.received_for("held.example.").is_empty());
    assert_eq!(code(&server, "excess.example"), ResponseCode::ServFail);
    assert!(silent.received_for("excess.example.").is_empty());
}

#[test]
fn with_sequential_an_early_reply_from_the_second_is_neither_served_nor_cached() {
    for second in [Scripted::constant(host(2)), Scripted::start(deny(60))] {
        let first = Scripted::silent();
        let options = format!("policy sequential\n{NO_TIMEOUT}");
        let server =
            serve(&format!("cache\n{}", forward(&[first.address, second.address], &options)));
        let client = ask_later(&server, "a.example");
        wait_until("the second to have replied", || {
            server.metric("coredns_proxy_request_duration_seconds_count", &[]) == 1.0
        });
        answer_with(1, 60)(&first.received_for("a.example.")[0]);
        assert_eq!(dns::answers(&reply_on(&client)), ["198.51.100.1"]);
        assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    }
}
