//! TCP and TLS to upstreams.

use std::collections::HashSet;
use std::net::SocketAddr;

use testbed::coredns::CoreDns;
use testbed::dns::{self, RecordType, ResponseCode};
use testbed::net::unique_address;
use testbed::peers::Peer;
use testbed::pki::{self, Authority};
use testbed::scratch::Scratch;
use testbed::scripted::Scripted;
use testbed::wait::wait_until;

use super::{answer_with, ask_later, code, forward, host, reply_on, serve};

fn connections(upstream: &Scripted) -> HashSet<SocketAddr> {
    upstream
        .received()
        .iter()
        .filter(|exchange| exchange.is_tcp())
        .map(|exchange| exchange.peer)
        .collect()
}

#[test]
fn the_transport_follows_the_client_unless_told_otherwise() {
    for (option, expected) in
        [("", [false, true]), ("prefer_udp", [false, false]), ("force_tcp", [true, true])]
    {
        let upstream = Scripted::constant(host(1));
        let server = serve(&forward(&[upstream.address], option));
        for ask in [dns::udp, dns::tcp] {
            ask(server.site.dns, &dns::query("a.example", RecordType::A));
        }
        let over_tcp: Vec<_> =
            upstream.received_for("a.example.").iter().map(|exchange| exchange.is_tcp()).collect();
        assert_eq!(over_tcp, expected, "{option}");
    }
}

#[test]
fn an_upstream_without_tcp_still_serves_tcp_clients() {
    let upstream = Scripted::without_tcp(unique_address(), answer_with(1, 60));
    let server = serve(&forward(&[upstream.address], ""));
    let reply = dns::tcp(server.site.dns, &dns::query("a.example", RecordType::A));
    assert_eq!(dns::answers(&reply), ["198.51.100.1"]);
}

#[test]
fn connections_are_reused_but_each_waiting_query_has_its_own() {
    let upstream = Scripted::constant(host(1));
    let server = serve(&forward(&[upstream.address], "force_tcp\nread_timeout 10m\nmax_fails 0"));
    (0..20).for_each(|_| assert_eq!(server.addresses("a.example"), ["198.51.100.1"]));
    assert_eq!(connections(&upstream).len(), 1);

    upstream.set_script(|_| {});
    let name = |number| format!("n{number}.example.");
    let clients: Vec<_> = (0..100).map(|number| ask_later(&server, &name(number))).collect();
    wait_until("all to be asked before any is answered", || {
        (0..100).all(|number| !upstream.received_for(&name(number)).is_empty())
    });
    let first_tries = (0..100).map(|number| upstream.received_for(&name(number))[0].peer);
    assert_eq!(first_tries.collect::<HashSet<_>>().len(), 100);
    (0..100)
        .rev()
        .for_each(|number| answer_with(number, 60)(&upstream.received_for(&name(number))[0]));
    for (number, client) in (0..).zip(&clients) {
        assert_eq!(dns::answers(&reply_on(client)), [host(number).to_string()]);
    }
}

#[test]
fn a_peer_that_closes_after_each_reply_costs_no_query() {
    let upstream = Scripted::start(|exchange| {
        answer_with(1, 60)(exchange);
        exchange.hang_up();
    });
    let server = serve(&forward(&[upstream.address], "force_tcp"));
    for _ in 0..5 {
        let clients: Vec<_> =
            (0..20).map(|number| ask_later(&server, &format!("n{number}.example"))).collect();
        clients
            .iter()
            .for_each(|client| assert_eq!(dns::answers(&reply_on(client)), ["198.51.100.1"]));
    }
}

#[test]
fn a_connection_that_goes_silent_is_replaced() {
    let upstream = Scripted::constant(host(1));
    let server = serve(&forward(&[upstream.address], "force_tcp\nread_timeout 10m"));
    assert_eq!(server.addresses("a.example"), ["198.51.100.1"]);
    let dead = upstream.received()[0].peer;
    upstream.set_script(move |exchange| {
        if exchange.peer != dead {
            answer_with(2, 60)(exchange);
        }
    });
    for name in ["b.example", "c.example"] {
        assert_eq!(server.addresses(name), ["198.51.100.2"]);
    }
}

#[test]
fn old_and_idle_connections_are_given_up() {
    for option in ["expire 20ms", "max_age 20ms"] {
        let upstream = Scripted::constant(host(1));
        let server = serve(&forward(&[upstream.address], &format!("force_tcp\n{option}")));
        // The pauses between tries grow, and soon pass the limit.
        wait_until(option, || {
            server.addresses("a.example") == ["198.51.100.1"] && connections(&upstream).len() > 1
        });
    }
}

#[test]
#[ignore = "needs coredns openssl"]
fn tls_takes_a_version_1_client_and_a_server_that_is_its_own_authority() {
    let (files, clients) = (Scratch::default(), Authority::default());
    let server = pki::self_signed(&["dns.example.test"]);
    let client = clients.openssl_client("sidecar", "rsa:2048");
    let [server_crt, server_key, client_crt, client_key, clients_crt] = [
        ("server.crt", server.certificate),
        ("server.key", server.key),
        ("client.crt", client.certificate),
        ("client.key", client.key),
        ("clients.crt", clients.certificate()),
    ]
    .map(|(name, pem)| files.write(name, pem).display().to_string());
    let upstream = CoreDns::start(&format!(
        "tls://.:$PORT {{\nbind $IP\ntls {server_crt} {server_key} {clients_crt} {{\n\
         client_auth require_and_verify\n}}\nhosts /dev/null {{\n192.0.2.80 www.example.test\n}}\n}}"
    ));
    let with = |identity: &str, name: &str| {
        let options = format!("tls {identity} {server_crt}\ntls_servername {name}");
        serve(&format!("forward . tls://{} {{\n{options}\n}}", upstream.site.dns))
    };
    let identity = format!("{client_crt} {client_key}");
    assert_eq!(with(&identity, "dns.example.test").addresses("www.example.test"), ["192.0.2.80"]);
    for refused in [with("", "dns.example.test"), with(&identity, "other.example.test")] {
        assert_eq!(code(&refused, "www.example.test"), ResponseCode::ServFail);
    }
}

#[test]
#[ignore = "needs unbound"]
fn tls_works_with_unbound_and_refuses_a_wrong_certificate() {
    let (authority, tls) = (Authority::default(), unique_address());
    let identity = authority.server(&["dns.example.test".to_owned(), tls.ip().to_string()]);
    let upstream = Peer::unbound(&["www.example.test A 192.0.2.80"], Some((tls, &identity)));
    let trusted = upstream.files.write("ca.pem", authority.certificate());
    let stranger = upstream.files.write("stranger.pem", Authority::default().certificate());
    let with = |roots: &std::path::Path, option: &str| {
        serve(&format!("forward . tls://{tls} {{\ntls {}\n{option}\n}}", roots.display()))
    };

    for option in ["tls_servername dns.example.test", ""] {
        let server = with(&trusted, option);
        (0..10).for_each(|_| assert_eq!(server.addresses("www.example.test"), ["192.0.2.80"]));
        assert!(server.metric("coredns_proxy_conn_cache_hits_total", &["tcp-tls"]) >= 8.0);
    }
    for (roots, option) in [
        (&trusted, "tls_servername other.example.test"),
        (&stranger, "tls_servername dns.example.test"),
    ] {
        let server = with(roots, option);
        assert_eq!(code(&server, "www.example.test"), ResponseCode::ServFail);
        server.process.wait_for_log("invalid peer certificate");
    }
}
