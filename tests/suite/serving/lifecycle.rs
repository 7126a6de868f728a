//! Starting, stopping, and handing over to a successor.

use std::io::Write;
use std::net::{TcpListener, UdpSocket};

use testbed::dns::{self, RecordType};
use testbed::http;
use testbed::namespace::isolated;
use testbed::process::{Process, Signal};
use testbed::scripted::Scripted;
use testbed::sidecar::Site;
use testbed::stream::QueryStream;
use testbed::wait::{PATIENCE, wait_for, wait_until};

use super::{ADDRESSES, API, HOSTS, serve};

/// With queries still in flight, the last line is a warning.
const STOPPED_IDLE: &str = "[INFO] stopped";

#[test]
fn lameduck_fails_readiness_and_goes_on_serving() {
    let site = crate::site();
    site.files.write("hosts", HOSTS);
    let mut server = site
        .start(".:$PORT {\nbind $IP\nhosts hosts\nready $HTTP\nhealth $HTTP {\nlameduck 1h\n}\n}");
    assert_eq!(http::get(server.site.http, "/ready").status, 200);
    server.process.signal(Signal::TERM);
    server.process.wait_for_log("lameduck");
    assert_eq!(http::get(server.site.http, "/ready").status, 503);
    assert_eq!(http::get(server.site.http, "/health").status, 200);
    assert_eq!(server.addresses(API), ADDRESSES);

    // A second signal ends the lameduck.
    server.process.terminate();
    assert!(!server.site.files.path("control.sock").exists());
}

#[test]
fn queries_in_flight_finish_after_a_signal() {
    for signal in [Signal::TERM, Signal::INT] {
        let upstream = Scripted::silent();
        let mut server =
            serve(HOSTS, &format!("forward . {} {{\nread_timeout 1m\n}}", upstream.address));
        let socket = dns::udp_socket(server.site.dns, PATIENCE).unwrap();
        socket.send(&dns::encode(&dns::query("udp.example", RecordType::A))).unwrap();
        let mut stream = dns::connect(server.site.dns);
        stream
            .write_all(&dns::frame(&dns::encode(&dns::query("tcp.example", RecordType::A))))
            .unwrap();
        let held = ["udp.example.", "tcp.example."]
            .map(|name| wait_for(name, PATIENCE, || upstream.received_for(name).pop()));

        server.process.signal(signal);
        wait_until("new queries to be turned away", || !dns::is_answering(server.site.dns));
        held.iter().for_each(|exchange| {
            exchange.send(&exchange.address_reply([198, 51, 100, 1].into(), 60))
        });
        for reply in [dns::receive(&socket), dns::read_frame(&mut stream)] {
            assert_eq!(dns::answers(&dns::decode(&reply.unwrap())), ["198.51.100.1"]);
        }
        assert!(server.process.wait_for_exit().success());
        server.process.wait_for_log(STOPPED_IDLE);
    }
}

#[track_caller]
fn assert_fails_to_start(site: &Site, expected: &str) {
    let mut process = Process::spawn(&mut site.serve_command());
    assert_eq!(process.wait_for_exit().code(), Some(1));
    assert!(process.log().contains(expected), "no {expected:?} in {}", process.log());
}

#[test]
fn a_taken_port_is_named_with_its_line() {
    let site = crate::site();
    site.write_corefile(".:$PORT {\n  hosts /dev/null\n  bind $IP\n  health $HTTP\n}\n");
    let dns_is_taken = format!("Corefile:3: cannot listen on {}: Address already in use", site.dns);
    let udp = UdpSocket::bind(site.dns).unwrap();
    assert_fails_to_start(&site, &dns_is_taken);
    drop(udp);
    let _http = TcpListener::bind(site.http).unwrap();
    // A process that another test is just starting may hold a copy of the socket for a moment.
    wait_until("the port to be free", || UdpSocket::bind(site.dns).is_ok());
    assert_fails_to_start(&site, &format!("Corefile:4: cannot listen on {}", site.http));
    let _tcp = TcpListener::bind(site.dns).unwrap();
    assert_fails_to_start(&site, &dns_is_taken);
}

#[test]
fn a_second_server_does_not_take_half_the_queries_unasked() {
    let server = serve(HOSTS, "");
    assert_fails_to_start(&server.site, "add `multisocket`");
}

#[test]
fn a_bad_corefile_fails_before_anything_binds() {
    let site = crate::site();
    site.write_corefile(".:$PORT {\n  bind $IP\n  hosts {\n    ttl 0\n  }\n}\n");
    // Were it to bind first, it would complain of this.
    let _taken = UdpSocket::bind(site.dns).unwrap();
    assert_fails_to_start(&site, "[ERROR] Corefile:4: `ttl`: `0` is not a number from 1 to 65535");
}

fn hand_over(times: usize, bind: &str) {
    let upstream = Scripted::constant([198, 51, 100, 1].into());
    let site = crate::site();
    site.files.write("hosts", HOSTS);
    let directives = format!(
        "multisocket 2\nhealth $HTTP\nhosts hosts k8s.local\nforward . {}",
        upstream.address
    );
    let mut server = site.start(&format!(".:$PORT {{\n{bind}\n{directives}\n}}"));
    let local = || QueryStream::expecting(server.site.dns, API, ADDRESSES);
    let streams = [
        local(),
        local(),
        local(),
        QueryStream::over_tcp(server.site.dns, API, ADDRESSES),
        QueryStream::over_tcp(server.site.dns, API, ADDRESSES),
        QueryStream::expecting(server.site.dns, "other.example", &["198.51.100.1"]),
    ];
    for _ in 0..times {
        let successor = Process::spawn(&mut server.site.serve_command());
        successor.wait_for_log(" serves on ");
        let mut old = std::mem::replace(&mut server.process, successor);
        old.terminate();
        old.wait_for_log(STOPPED_IDLE);
        streams.iter().for_each(QueryStream::wait_for_more);
    }
    streams.into_iter().for_each(|stream| _ = stream.finish());
    wait_until("the last server to take over the control socket", || {
        server.control(&["status"]).status.success()
    });
}

#[test]
fn twenty_handovers_under_load_lose_no_query() {
    hand_over(20, "bind $IP");
}

#[test]
#[ignore = "needs namespaces"]
fn handovers_on_every_address_lose_no_query() {
    isolated(|| ["", "bind 0.0.0.0"].into_iter().for_each(|bind| hand_over(5, bind)));
}
