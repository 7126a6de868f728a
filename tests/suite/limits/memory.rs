//! Traffic and Corefiles that once took hundreds of megabytes. `bench/run --work abuse` has a harder mix.

use std::io::Write;
use std::net::Ipv4Addr;

use testbed::dns::{self, RData, Record, ResponseCode, rdata};
use testbed::scripted::{Exchange, Scripted};
use testbed::sidecar::Site;
use testbed::wait::wait_until;

use super::{LITTLE, assert_serving, capped};

const DEAF: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 66);

fn answer_at_length(exchange: &Exchange) {
    let data = RData::Unknown { code: 65280.into(), rdata: rdata::NULL::with(vec![7; 64_000]) };
    let mut reply = exchange.reply(ResponseCode::NoError);
    reply.add_answer(Record::from_rdata(dns::fqdn(&exchange.name()), 600, data));
    exchange.send(&reply);
}

#[test]
#[ignore = "needs prlimit"]
fn unread_replies_share_one_budget_and_cost_only_those_who_do_not_read() {
    let upstream = Scripted::silent();
    let forward = format!("forward . {} {{\nread_timeout 10m\n}}", upstream.address);
    let server = capped(LITTLE, 1024, &forward);
    let queries = dns::framed("big.example").repeat(128);
    let mut reader = dns::connect(server.site.dns);
    reader.write_all(&dns::framed("big.example").repeat(16)).unwrap();
    let deaf: Vec<_> = (0..60).map(|_| dns::connect_from(DEAF.into(), server.site.dns)).collect();
    deaf.iter().for_each(|mut stream| stream.write_all(&queries).unwrap());
    wait_until("every query to wait or be refused", || {
        let refused = server.metric("coredns_forward_max_concurrent_rejects_total", &[]);
        refused + server.metric("sidecar_dns_forwards_in_flight", &[]) == 16.0 + 60.0 * 128.0
    });

    // The replies would come to 130 MB.
    upstream.set_script(answer_at_length);
    upstream.received().iter().for_each(answer_at_length);
    wait_until("the replies", || server.metric("sidecar_dns_forwards_in_flight", &[]) == 0.0);
    server.process.wait_for_log(&format!("closed a TCP connection from {DEAF}"));
    for _ in 0..16 {
        assert!(dns::read_frame(&mut reader).unwrap().len() > 64_000);
    }
    assert_serving(&server);
}

#[test]
fn a_thousand_empty_caches_take_little() {
    let upstream = Scripted::silent().address;
    let block =
        |number| format!("z{number}.test:$PORT {{\nbind $IP\ncache\nforward . {upstream}\n}}\n");
    // The difference, since most of a debug build's memory is its code.
    let [few, many] = [1, 1000].map(|count| {
        let blocks: String = (0..count).map(block).collect();
        let server = crate::site().start(&(Site::root_block("") + &blocks));
        server.metric("process_resident_memory_bytes", &[]) / f64::from(1 << 20)
    });
    assert!((1.0..40.0).contains(&(many - few)), "{few} and {many} MiB");
}
