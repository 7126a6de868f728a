use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use testbed::sidecar::Sidecar;
use testbed::wait::PATIENCE;
use testbed::{dns, http};

use super::{LITTLE, assert_serving, capped};

/// Begins a request that would outgrow the server's memory, and gives what comes back.
fn endless_request(mut stream: impl Read + Write, start: &str) -> String {
    let sent = io::copy(&mut start.as_bytes().chain(io::repeat(b'a').take(64 << 20)), &mut stream);
    assert!(sent.is_err(), "the server read it all");
    rest_of(stream)
}

/// A reset may follow what was sent, since the server leaves input unread.
fn rest_of(mut stream: impl Read) -> String {
    let mut text = String::new();
    if let Err(error) = stream.read_to_string(&mut text) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    text
}

fn control(server: &Sidecar) -> UnixStream {
    let stream = UnixStream::connect(server.site.files.path("control.sock")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

#[test]
#[ignore = "needs prlimit"]
fn long_requests_are_refused() {
    let server = capped(LITTLE, 256, "");
    let reply = endless_request(dns::connect(server.site.http), "GET /health HTTP/1.1\r\nX: ");
    assert!(reply.starts_with("HTTP/1.1 431 "), "{reply}");
    let post = "POST /health HTTP/1.1\r\nContent-Length: 67108864\r\n\r\n";
    let reply = endless_request(dns::connect(server.site.http), post);
    assert!(reply.starts_with("HTTP/1.1 405 "), "{reply}");
    let reply = endless_request(control(&server), r#"{"command": ""#);
    assert!(reply.contains("not a request of at most 4096 bytes"), "{reply}");
    assert_serving(&server);
}

#[test]
#[ignore = "needs prlimit"]
fn idle_connections_lock_out_neither_probes_nor_commands() {
    // Too few descriptors for all of them.
    let server = capped(LITTLE, 180, "");
    let mut idle = Vec::new();
    for _ in 0..10 {
        idle.extend((0..10).map(|_| (dns::connect(server.site.http), control(&server))));
        assert_eq!(http::get(server.site.http, "/health").status, 200);
    }
    assert!(server.control(&["status"]).status.success());
    let (oldest_http, oldest_control) = idle.remove(0);
    assert_eq!([rest_of(oldest_http), rest_of(oldest_control)], ["", ""]);
    assert_serving(&server);
}
