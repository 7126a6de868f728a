use testbed::dns::{self, RData, Record, RecordType, ResponseCode, rdata};
use testbed::process::Signal;
use testbed::scripted::Scripted;
use testbed::wait::PATIENCE;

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
    server.process.signal(Signal::TERM);
    assert!(server.process.wait_for_exit().success());
    let lines = server.process.log().matches("plugin/errors").count();
    assert!((20..=20 * periods).contains(&lines), "{lines} lines");
}
