//! One client against the others.

use std::io::Write;
use std::net::{Ipv4Addr, UdpSocket};

use testbed::coredns::CoreDns;
use testbed::dns::{self, RecordType, ResponseCode};
use testbed::scripted::{Exchange, Scripted};
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_until};

use super::{LOCAL, NO_TIMEOUT, answer_with, ask_later, forward, host, reply_on, serve};

const NOISY: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 66);

fn ignore_dead_names(exchange: &Exchange) {
    if !exchange.name().starts_with("dead") {
        answer_with(1, 60)(exchange);
    }
}

fn in_flight(server: &Sidecar) -> f64 {
    server.metric("sidecar_dns_forwards_in_flight", &[])
}

fn refusals(server: &Sidecar) -> f64 {
    server.metric("coredns_forward_max_concurrent_rejects_total", &[])
}

/// Returns once the server has read all of them.
fn flood(server: &Sidecar, names: impl Iterator<Item = String>) -> UdpSocket {
    let [socket, pacer] =
        [(); 2].map(|()| dns::udp_socket_from(NOISY.into(), server.site.dns, PATIENCE).unwrap());
    let catch_up = || {
        pacer.send(&dns::encode(&dns::query(LOCAL, RecordType::A))).unwrap();
        reply_on(&pacer);
    };
    for (index, name) in names.enumerate() {
        socket.send(&dns::encode(&dns::query(&name, RecordType::A))).unwrap();
        if index % 32 == 31 {
            catch_up();
        }
    }
    catch_up();
    socket
}

#[test]
fn a_lone_client_may_take_every_place_and_gives_way_to_another() {
    let upstream = Scripted::start(ignore_dead_names);
    let server = serve(&format!("multisocket 1\n{}", forward(&[upstream.address], NO_TIMEOUT)));
    let noisy = flood(&server, (0..2050).map(|number| format!("dead{number}.example")));
    assert_eq!((in_flight(&server), refusals(&server)), (2048.0, 2.0));

    assert_eq!(server.addresses("quiet.example"), ["198.51.100.1"]);
    // The two past the limit, and then the oldest.
    for name in ["dead2048.example.", "dead2049.example.", "dead0.example."] {
        let reply = reply_on(&noisy);
        assert_eq!(reply.metadata.response_code, ResponseCode::Refused);
        assert_eq!(reply.queries[0].name.to_ascii(), name);
    }
    assert_eq!(refusals(&server), 3.0);
    let refusal = "refused a query from";
    server.process.wait_for_log(&format!("{refusal} {NOISY}"));
    assert!(!server.process.log().contains(&format!("{refusal} 127.0.0.1")));
}

#[test]
fn waiting_for_anothers_query_has_a_bound_of_its_own() {
    let upstream = Scripted::start(ignore_dead_names);
    let forward = forward(&[upstream.address], &format!("max_concurrent 2\n{NO_TIMEOUT}"));
    let server = serve(&format!("multisocket 1\n{forward}"));
    let noisy = flood(&server, std::iter::repeat_n("dead.example".into(), 2050));
    assert_eq!((in_flight(&server), refusals(&server)), (2049.0, 1.0));
    assert_eq!(reply_on(&noisy).metadata.response_code, ResponseCode::Refused);
    assert_eq!(server.addresses("quiet.example"), ["198.51.100.1"]);
    assert_eq!(refusals(&server), 1.0);

    let quiet = ask_later(&server, "dead.example");
    assert_eq!(reply_on(&noisy).metadata.response_code, ResponseCode::Refused);
    wait_until("the upstream query", || !upstream.received_for("dead.example.").is_empty());
    answer_with(2, 60)(&upstream.received_for("dead.example.")[0]);
    assert_eq!(dns::answers(&reply_on(&quiet)), ["198.51.100.2"]);
}

#[test]
fn a_client_that_waits_on_a_refused_query_asks_for_itself() {
    let upstream = Scripted::start(ignore_dead_names);
    let forward = forward(&[upstream.address], &format!("max_concurrent 4\n{NO_TIMEOUT}"));
    let server = serve(&format!("multisocket 1\n{forward}"));
    let noisy = flood(&server, (0..4).map(|number| format!("dead{number}.example")));
    let waiting = ask_later(&server, "dead0.example");
    wait_until("all to be asked", || in_flight(&server) == 5.0 && upstream.received().len() >= 4);

    upstream.set_script(answer_with(2, 60));
    assert_eq!(server.addresses("quiet.example"), ["198.51.100.2"]);
    assert_eq!(reply_on(&noisy).metadata.response_code, ResponseCode::Refused);
    assert_eq!(dns::answers(&reply_on(&waiting)), ["198.51.100.2"]);
}

#[test]
#[ignore = "needs coredns"]
fn dead_reverse_names_hold_up_nothing_on_the_way_to_coredns() {
    let behind = Scripted::silent();
    let coredns = CoreDns::start(&format!(
        ".:$PORT {{\nbind $IP\nhosts /dev/null cluster.local {{\n{} web.cluster.local\n}}\n\
         forward . {} {{\nmax_fails 0\n}}\n}}\n",
        host(7),
        behind.address
    ));
    // With one attempt, no resend can hide a wait.
    let options = format!("force_tcp\nmax_connect_attempts 1\n{NO_TIMEOUT}");
    let server = serve(&forward(&[coredns.site.dns], &options));
    let name = |number| format!("{number}.2.0.192.in-addr.arpa.");
    let _noisy = flood(&server, (0..120).map(name));
    wait_until("CoreDNS to have them all", || {
        (0..120).all(|number| !behind.received_for(&name(number)).is_empty())
    });
    (0..20).for_each(|_| assert_eq!(server.addresses("web.cluster.local"), ["198.51.100.7"]));
    assert_eq!(in_flight(&server), 120.0, "the instant names came after the dead ones");
}

#[test]
fn empty_connections_displace_only_their_own_clients_idle_ones() {
    testbed::process::raise_descriptor_limit();
    let upstream = Scripted::silent();
    let server = serve(&forward(&[upstream.address], NO_TIMEOUT));
    let open = |client: Ipv4Addr| dns::connect_from(client.into(), server.site.dns);
    let idle = open(Ipv4Addr::LOCALHOST);
    let waiting =
        [(Ipv4Addr::LOCALHOST, "a.example."), (NOISY, "b.example.")].map(|(client, name)| {
            let mut stream = open(client);
            stream.write_all(&dns::framed(name)).unwrap();
            wait_until("the upstream query", || !upstream.received_for(name).is_empty());
            stream
        });

    let _empty: Vec<_> = (0..1010).map(|_| open(NOISY)).collect();
    wait_until("the evictions", || server.metric("sidecar_dns_tcp_evictions_total", &[]) == 13.0);
    server.process.wait_for_log(&format!("closed a TCP connection from {NOISY}"));
    upstream.set_script(answer_with(1, 60));
    upstream.received().iter().for_each(answer_with(1, 60));
    (&idle).write_all(&dns::framed("c.example")).unwrap();
    for mut stream in waiting.into_iter().chain([idle]) {
        let reply = dns::decode(&dns::read_frame(&mut stream).unwrap());
        assert_eq!(dns::answers(&reply), ["198.51.100.1"]);
    }
}
