//! How soon things happen, on a paused clock and real sockets.

use std::net::{SocketAddr, UdpSocket};

use tokio::time::Instant;

use super::*;
use crate::corefile::Location;
use crate::directive::Forward;
use crate::directive::testing::parsed;
use crate::wire::{Protocol, Question, RecordType};

fn silent() -> UdpSocket {
    UdpSocket::bind(testbed::net::unique_address()).unwrap()
}

/// Runs on the test's own runtime, so that the clock cannot jump while a reply is due.
fn answering() -> SocketAddr {
    let socket = silent();
    socket.set_nonblocking(true).unwrap();
    let address = socket.local_addr().unwrap();
    let socket = tokio::net::UdpSocket::from_std(socket).unwrap();
    tokio::spawn(async move {
        let mut packet = [0; 512];
        while let Ok((length, peer)) = socket.recv_from(&mut packet).await {
            packet[2] |= 0x80;
            socket.send_to(&packet[..length], peer).await.unwrap();
        }
    });
    address
}

fn forwarder(upstreams: &[SocketAddr]) -> Forwarder {
    // tokio moves a paused clock to the next timer whenever it polls for I/O. This keeps each such step small.
    tokio::spawn(async {
        loop {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
    let upstreams: Vec<_> = upstreams.iter().map(ToString::to_string).collect();
    let text = format!("forward . {} {{\npolicy sequential\n}}", upstreams.join(" "));
    let settings = parsed::<Forward>(&text).0;
    let plan = Plan { settings, edns_size: 1232, loop_zones: None, own_addresses: Vec::new() };
    Forwarder::start(Located { value: plan, at: Location::whole_file("test") }, &Handle::current())
        .unwrap()
}

/// Whether a query is answered, and after how many tenths of a second.
async fn ask(forwarder: &Forwarder) -> (bool, u128) {
    let question = Arc::new(Question::probe("a.test".parse().unwrap(), RecordType::A, true));
    let start = Instant::now();
    let result = forwarder.ask(&question, Protocol::Udp).await;
    (result.is_ok(), start.elapsed().as_millis() / 100)
}

#[tokio::test(start_paused = true)]
async fn two_silent_upstreams_cost_one_query_under_a_second_and_later_ones_nothing() {
    let silent = [silent(), silent()];
    let forwarder =
        forwarder(&[silent[0].local_addr().unwrap(), silent[1].local_addr().unwrap(), answering()]);
    assert_eq!([ask(&forwarder).await, ask(&forwarder).await], [(true, 8), (true, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_port_costs_nothing() {
    assert_eq!(ask(&forwarder(&[testbed::net::unique_address(), answering()])).await, (true, 0));
}

#[tokio::test(start_paused = true)]
async fn with_all_silent_the_first_query_fails_within_two_seconds_and_later_ones_within_half_of_one()
 {
    let silent = silent();
    let forwarder = forwarder(&[silent.local_addr().unwrap()]);
    assert_eq!([ask(&forwarder).await, ask(&forwarder).await], [(false, 16), (false, 4)]);
}
