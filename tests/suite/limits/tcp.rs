use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use testbed::dns::{self, RecordType, framed};
use testbed::scripted::Scripted;
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_until};

use super::{HOSTS, LITTLE, assert_serving, capped};
use crate::log_text::CANNOT_ACCEPT;

#[track_caller]
fn assert_answered(stream: &mut TcpStream) {
    assert_eq!(dns::answers(&dns::decode(&dns::read_frame(stream).unwrap())), ["192.0.2.1"]);
}

#[track_caller]
fn ask(stream: &mut TcpStream) {
    stream.write_all(&framed("a.test")).unwrap();
    assert_answered(stream);
}

fn used_connection(server: &Sidecar) -> TcpStream {
    let mut stream = dns::connect(server.site.dns);
    ask(&mut stream);
    stream
}

#[track_caller]
fn assert_closed(stream: &mut TcpStream) {
    let read = testbed::net::uninterrupted(|| stream.read(&mut [0])).map_err(|error| error.kind());
    assert!(matches!(read, Ok(0) | Err(ErrorKind::ConnectionReset)), "{read:?}");
}

#[test]
#[ignore = "needs prlimit"]
fn at_1000_connections_the_longest_idle_goes() {
    testbed::process::raise_descriptor_limit();
    let server = capped(LITTLE, 4096, "");
    let mut streams: Vec<_> = (0..1000).map(|_| used_connection(&server)).collect();
    assert_eq!(server.metric("sidecar_dns_tcp_evictions_total", &[]), 0.0);

    // The oldest stays by asking again. Part of a query does not do that for the next.
    ask(&mut streams[0]);
    streams[1].write_all(&framed("a.test")[..9]).unwrap();
    let _newcomers = [used_connection(&server), used_connection(&server)];
    streams.drain(1..3).for_each(|mut stream| assert_closed(&mut stream));
    streams.iter_mut().for_each(ask);
    assert_eq!(server.metric("sidecar_dns_tcp_connections", &[]), 1000.0);
    assert_eq!(server.metric("sidecar_dns_tcp_evictions_total", &[]), 2.0);
}

#[test]
#[ignore = "needs prlimit"]
fn slow_clients_get_at_most_half_the_descriptors() {
    let server = capped(LITTLE, 128, "");
    let mut slow = Vec::new();
    for _ in 0..200 {
        let mut stream = used_connection(&server);
        stream.write_all(&[0x10, 0, 1]).unwrap();
        slow.push(stream);
    }
    assert_eq!(server.metric("sidecar_dns_tcp_connections", &[]), 64.0);
    assert_serving(&server);
    assert!(!server.process.log().contains(CANNOT_ACCEPT));
}

#[test]
#[ignore = "needs prlimit"]
fn a_query_over_4096_bytes_ends_its_connection() {
    let server = capped(LITTLE, 256, "");
    let mut stream = dns::connect(server.site.dns);
    let mut longest = dns::encode(&dns::query("a.test", RecordType::A));
    longest.resize(4096, 0);
    stream.write_all(&[&dns::frame(&longest)[..], &4097u16.to_be_bytes()].concat()).unwrap();
    assert_answered(&mut stream);
    assert_closed(&mut stream);
    assert_serving(&server);
}

/// The most bytes that the kernel holds for one of the server's clients.
fn longest_send_queue(server: &Sidecar) -> u64 {
    let std::net::SocketAddr::V4(address) = server.site.dns else { panic!("not IPv4") };
    let local = format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port());
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let queues =
        rows.filter(|row| row[1] == local).map(|row| u64::from_str_radix(&row[4][..8], 16));
    queues.map(Result::unwrap).max().unwrap_or(0)
}

#[test]
#[ignore = "needs prlimit"]
fn a_client_that_does_not_read_is_dropped() {
    let server = capped(LITTLE, 256, "");
    let crowd = (0..4000).map(|host| format!("10.0.{}.{} many.test\n", host / 256, host % 256));
    server.site.files.replace("hosts", crowd.collect::<String>() + HOSTS);
    wait_until("the records", || !server.addresses("many.test").is_empty());

    // The replies would come to 128 MB.
    let mut deaf = used_connection(&server);
    deaf.set_write_timeout(Some(PATIENCE)).unwrap();
    deaf.write_all(&framed("many.test").repeat(2000)).unwrap();
    assert_serving(&server);
    let mut queued = 0;
    wait_until("the client to be dropped", || {
        queued = queued.max(longest_send_queue(&server));
        server.metric("sidecar_dns_tcp_connections", &[]) == 0.0
    });
    assert!((1..512 << 10).contains(&queued), "the kernel held {queued} bytes");
    assert_serving(&server);
}

#[test]
#[ignore = "needs prlimit"]
fn a_connection_has_at_most_128_queries_upstream() {
    let upstream = Scripted::silent();
    let forward = format!("forward . {} {{\nread_timeout 60s\nmax_fails 0\n}}", upstream.address);
    let server = capped(LITTLE, 256, &forward);
    let mut stream = dns::connect(server.site.dns);
    let queries = (0..500).flat_map(|index| framed(&format!("n{index}.example")));
    stream.write_all(&queries.collect::<Vec<_>>()).unwrap();
    let in_flight = || server.metric("sidecar_dns_forwards_in_flight", &[]);
    wait_until("the queries to go upstream", || upstream.received().len() >= 128);
    assert_serving(&server);
    assert_eq!(in_flight(), 128.0);

    // The rest were held back, not lost.
    let answer = |exchange: &testbed::scripted::Exchange| {
        exchange.send(&exchange.address_reply([192, 0, 2, 1].into(), 60));
    };
    upstream.set_script(answer);
    upstream.received().iter().for_each(answer);
    (0..500).for_each(|_| assert_answered(&mut stream));
}

/// In ticks of 10 ms.
fn cpu_time(server: &Sidecar) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", server.process.pid())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
#[ignore = "needs prlimit"]
fn without_descriptors_the_listeners_neither_spin_nor_end() {
    let server = capped(LITTLE, 256, "");
    let pid = Pid::from_raw(server.process.pid() as i32);
    let allow = |count| {
        prlimit(pid, Resource::Nofile, Rlimit { current: Some(count), maximum: Some(256) }).unwrap()
    };
    wait_until("the control socket", || server.control(&["status"]).status.success());
    allow(0);
    let mut queued = dns::connect(server.site.dns);
    queued.write_all(&framed("a.test")).unwrap();
    let _probe = dns::connect(server.site.http);
    let _control = UnixStream::connect(server.site.files.path("control.sock")).unwrap();
    server.process.wait_for_log(&format!("{CANNOT_ACCEPT} a TCP connection: Too many open files"));
    server.process.wait_for_log("cannot accept an HTTP connection: Too many open files");

    // No event shows that nothing is happening, so this has to watch for a while.
    let before = cpu_time(&server);
    sleep(Duration::from_secs(2));
    assert!(cpu_time(&server) - before < 20, "it spins");
    assert_eq!(server.addresses("a.test"), ["192.0.2.1"]);

    allow(256);
    assert_answered(&mut queued);
    assert_serving(&server);
    assert_eq!(testbed::http::get(server.site.http, "/health").status, 200);
    assert!(server.control(&["status"]).status.success());
}

#[test]
#[ignore = "needs prlimit"]
fn an_idle_connection_is_closed_but_later_than_coredns_would_reuse_it() {
    let server = capped(LITTLE, 256, "");
    let opened = std::time::Instant::now();
    let mut stream = used_connection(&server);
    // Half a query is no activity.
    stream.write_all(&[0]).unwrap();
    stream.set_read_timeout(Some(3 * PATIENCE)).unwrap();
    assert_closed(&mut stream);
    assert!(opened.elapsed() > Duration::from_secs(10));
}
