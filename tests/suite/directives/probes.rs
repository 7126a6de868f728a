//! `health` and `ready`.

use std::io::{Read, Write};
use std::net::SocketAddr;

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::http::get;
use testbed::net::unique_address;
use testbed::process::Signal;
use testbed::wait::wait_until;

use super::INLINE_HOSTS;
use crate::site;

fn probe(address: SocketAddr, path: &str) -> (u16, String) {
    let response = get(address, path);
    (response.status, response.body)
}

fn ok() -> (u16, String) {
    (200, "OK".into())
}

#[test]
fn a_dead_upstream_fails_neither_probe() {
    let server = site().start_block(&format!("forward . {}", unique_address()));
    let reply = server.ask("www.example", RecordType::A);
    assert_eq!(reply.metadata.response_code, ResponseCode::ServFail);
    wait_until("the upstream to be down", || {
        server.metric("sidecar_dns_upstream_healthy", &[]) == 0.0
    });
    assert_eq!(
        [probe(server.site.http, "/health"), probe(server.site.http, "/ready")],
        [ok(), ok()]
    );
}

#[test]
fn ready_waits_for_the_first_records_and_only_monitor_takes_it_away() {
    let (site, strict) = (site(), unique_address());
    let second =
        format!("a:$PORT {{\nbind $IP\nready {strict} {{\nmonitor continuously\n}}\nacl\n}}");
    let server = site.start(&(testbed::sidecar::Site::root_block("hosts hosts") + &second));
    let (status, body) = probe(server.site.http, "/ready");
    assert!(status == 503 && body.starts_with("hosts hosts: cannot be read"), "{status} {body}");
    assert_eq!(probe(server.site.http, "/health"), ok());

    let path = server.site.files.write("hosts", "192.0.2.1 a.k8s.local");
    server.wait_for_addresses("a.k8s.local", &["192.0.2.1"]);
    wait_until("readiness", || probe(strict, "/ready") == ok());
    assert_eq!(probe(server.site.http, "/ready"), ok());

    std::fs::remove_file(path).unwrap();
    wait_until("the strict probe to fail", || probe(strict, "/ready").0 == 503);
    assert_eq!(probe(server.site.http, "/ready"), ok());
}

#[test]
fn lameduck_fails_ready_and_keeps_health_and_dns() {
    let corefile = format!(
        ".:$PORT {{\nbind $IP\nready $HTTP\nhealth $HTTP {{\nlameduck 1m\n}}\n{INLINE_HOSTS}\n}}"
    );
    let mut server = site().start(&corefile);
    server.process.signal(Signal::TERM);
    wait_until("ready to fail", || {
        probe(server.site.http, "/ready") == (503, "shutting down\n".into())
    });
    assert_eq!(probe(server.site.http, "/health"), ok());
    assert_eq!(server.addresses("a.k8s.local"), ["192.0.2.1"]);
    server.process.terminate();
}

#[test]
fn an_address_serves_only_the_paths_that_name_it() {
    let [health, ready, metrics] = [(); 3].map(|()| unique_address());
    let _server = site().start(&format!(
        ".:$PORT {{\nbind $IP\nhealth {health}\nready {ready}\nprometheus {metrics}\n{INLINE_HOSTS}\n}}"
    ));
    let statuses =
        |address| ["/health", "/ready?x", "/metrics", "/"].map(|path| get(address, path).status);
    assert_eq!(
        [health, ready, metrics].map(statuses),
        [[200, 404, 404, 404], [404, 200, 404, 404], [404, 404, 200, 404]]
    );
}

#[test]
fn odd_and_idle_clients_do_not_keep_a_probe_out() {
    let server = site().start_block(INLINE_HOSTS);
    let _idle: Vec<_> = (0..100).map(|_| dns::connect(server.site.http)).collect();
    for (request, status) in [
        ("HEAD /health HTTP/1.1\r\nHost: x\r\n\r\n", " 200 "),
        ("POST /health HTTP/1.1\r\nHost: x\r\n\r\n", " 405 "),
        ("\x01nonsense\r\n\r\n", " 400 "),
    ] {
        let mut stream = dns::connect(server.site.http);
        stream.write_all(request.as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        assert!(response.contains(status), "{request:?}: {response:?}");
    }
    assert_eq!(probe(server.site.http, "/health"), ok());
}
