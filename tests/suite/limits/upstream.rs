use std::collections::HashSet;

use testbed::dns::{self, RData, Record, RecordType, ResponseCode, rdata};
use testbed::scripted::Scripted;
use testbed::wait::{PATIENCE, wait_until};

use super::{LITTLE, assert_serving, capped};

#[test]
#[ignore = "needs prlimit"]
fn large_answers_cannot_grow_the_cache_past_its_bytes() {
    let upstream = Scripted::start(|exchange| {
        let data = RData::Unknown { code: 65280.into(), rdata: rdata::NULL::with(vec![7; 60_000]) };
        let mut reply = exchange.reply(ResponseCode::NoError);
        reply.add_answer(Record::from_rdata(dns::fqdn(&exchange.name()), 600, data));
        exchange.send(&reply);
    });
    let server = capped(LITTLE, 256, &format!("cache\nforward . {}", upstream.address));
    let ask = |index: usize| {
        let query = dns::query(&format!("n{index}.example"), 65280.into());
        assert_eq!(dns::tcp(server.site.dns, &query).answers.len(), 1);
    };
    // 60 MB, in a tenth of the entries that the cache has room for.
    (0..1000).for_each(ask);
    let bytes = server.metric("sidecar_dns_cache_bytes", &[]);
    assert!((4e6..=9984.0 * 512.0).contains(&bytes), "{bytes}");
    ask(999);
    assert_eq!(server.metric("coredns_cache_hits_total", &[]), 1.0);
    assert_serving(&server);
}

#[test]
#[ignore = "needs prlimit"]
fn a_flood_of_misses_is_cut_at_2048_and_local_names_are_still_answered() {
    let upstream = Scripted::silent();
    let forward = format!("forward . {} {{\nread_timeout 60s\nmax_fails 0\n}}", upstream.address);
    let server = capped(LITTLE, 256, &forward);
    let flood = dns::udp_socket(server.site.dns, PATIENCE).unwrap();
    for index in 0..2048 {
        flood.send(&dns::encode(&dns::query(&format!("n{index}.example"), RecordType::A))).unwrap();
        // This also keeps the flood from overflowing the socket.
        if index % 32 == 31 {
            assert_eq!(server.addresses("a.test"), ["192.0.2.1"]);
        }
    }
    assert_eq!(server.metric("sidecar_dns_forwards_in_flight", &[]), 2048.0);
    let excess = server.ask("excess.example", RecordType::A);
    assert_eq!(excess.metadata.response_code, ResponseCode::Refused);
    assert_eq!(server.metric("coredns_forward_max_concurrent_rejects_total", &[]), 1.0);
    assert_serving(&server);
}

#[test]
#[ignore = "needs prlimit"]
fn a_repeated_error_is_logged_20_times_in_10_seconds() {
    let mut server = capped(LITTLE, 256, "errors");
    let start = std::time::Instant::now();
    for index in 0..500 {
        let reply = server.ask(&format!("n{index}.example"), RecordType::A);
        assert_eq!(reply.metadata.response_code, ResponseCode::ServFail);
    }
    let periods = 1 + start.elapsed().as_secs() as usize / 10;
    server.process.terminate();
    let lines = server.process.log().matches("plugin/errors").count();
    assert!((20..=20 * periods).contains(&lines), "{lines} lines");
}

#[test]
#[ignore = "needs prlimit"]
fn queries_share_connections_only_past_the_bound_or_after_replies_out_of_order() {
    let upstream = Scripted::silent();
    let options =
        "force_tcp\nread_timeout 10m\nmax_fails 0\nmax_connect_attempts 1\nmax_idle_conns 1";
    // A quarter of the descriptors is 32 connections, and 4 of them are kept for quiet clients.
    let server = capped(LITTLE, 128, &format!("forward . {} {{\n{options}\n}}", upstream.address));
    let connections_for = |client: [u8; 4], count: usize| {
        let before = upstream.received().len();
        let socket = dns::udp_socket_from(client.into(), server.site.dns, PATIENCE).unwrap();
        for index in before..before + count {
            let query = dns::query(&format!("n{index}.example"), RecordType::A);
            socket.send(&dns::encode(&query)).unwrap();
        }
        wait_until("all to be asked", || upstream.received().len() == before + count);
        upstream.received()[before..].iter().map(|exchange| exchange.peer).collect::<HashSet<_>>()
    };
    let noisy = connections_for([127, 0, 0, 66], 100);
    let quiet = connections_for([127, 0, 0, 1], 4);
    assert_eq!((noisy.len(), quiet.len(), noisy.is_disjoint(&quiet)), (28, 4, true));

    for exchange in upstream.received().iter().rev() {
        exchange.send(&exchange.reply(ResponseCode::NoError));
    }
    wait_until("the replies", || server.metric("sidecar_dns_forwards_in_flight", &[]) == 0.0);
    // One, unless the machine is so slow that it seems to stall.
    assert!(connections_for([127, 0, 0, 1], 20).len() < 10);
}
