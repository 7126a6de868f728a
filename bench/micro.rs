//! Micro-benchmarks of the steps of a hit: parse, lookup and write. An argument picks those with it in their name.

use std::hint::black_box;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use sidecar_dns::config::{Config, Context};
use sidecar_dns::pipeline::{Arrival, Service};
use sidecar_dns::source::Pool;
use sidecar_dns::wire::{Protocol, Query, RecordType, Style, Ttl, write_reply};
use testbed::dns;
use testbed::scratch::Scratch;

const NAMES: u32 = 1000;
const ROUNDS: usize = 21;
const PASSES: usize = 200;

/// Prints the median time for one of `inputs`.
fn measure<T>(name: &str, inputs: &[T], mut step: impl FnMut(&T)) {
    if std::env::args().skip(1).any(|filter| !filter.starts_with('-') && !name.contains(&filter)) {
        return;
    }
    let mut rounds = [0.0; ROUNDS].map(|_| {
        let start = Instant::now();
        (0..PASSES).for_each(|_| inputs.iter().for_each(|input| step(black_box(input))));
        start.elapsed().as_secs_f64() * 1e9 / (PASSES * inputs.len()) as f64
    });
    rounds.sort_by(f64::total_cmp);
    println!(
        "{name:<28} {:6.1} ns  ({:.1} to {:.1})",
        rounds[ROUNDS / 2],
        rounds[0],
        rounds[ROUNDS - 1]
    );
}

fn main() {
    let name = |number| format!("api{number}.internal.demo.k8s.local");
    let line =
        |index: u32| format!("{} {}\n", Ipv4Addr::from_bits(0xc612_0000 + index), name(index / 3));
    let files = Scratch::default();
    let hosts = files.write("hosts", (0..3 * NAMES).map(line).collect::<String>());
    let corefile = format!(". {{\nprometheus\nhosts {} k8s.local\n}}", hosts.display());
    let config = Config::from_text(&corefile, "Corefile", &Context::of_process(53))
        .config
        .expect("a valid Corefile");
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    let mut pool = Pool::new(Arc::new(|_| Vec::new()));
    let service = Service::start(&config, &mut pool, &Service::default(), runtime.handle())
        .expect("a service");

    let packet = |number| {
        dns::encode(&dns::with_edns(dns::query(&name(number), dns::RecordType::A), 1232, false))
    };
    let packets: Vec<_> = (0..2 * NAMES).map(packet).collect();
    let queries: Vec<_> =
        packets.iter().map(|packet| Query::parse(packet).expect("a plain query")).collect();
    let (known, absent) = queries.split_at(NAMES as usize);
    let tables = service.blocks[0].engines.sources.as_ref().expect("`hosts`").tables();
    let find = |query: &Query<'_>| {
        tables.find(query.name(), RecordType::A, true).expect("our name").answer
    };
    let answers: Vec<_> = known.iter().map(|query| (query, find(query))).collect();
    assert!(answers.iter().all(|(_, answer)| answer.counts.answer == 3));

    measure("parse", known, |query| _ = black_box(&Query::parse(query.packet)));
    measure("lookup, known name", known, |query| _ = black_box(find(query)));
    measure("lookup, absent name", absent, |query| _ = black_box(find(query)));
    let mut out = Vec::new();
    let plain = Style { protocol: Protocol::Udp, bufsize: None, ttl: Ttl::Keep, shuffle: None };
    let reworked = Style { ttl: Ttl::AtMost(5), shuffle: Some(1), ..plain };
    for (title, style) in [("write", plain), ("write, capped and shuffled", reworked)] {
        measure(title, &answers, |(query, answer)| {
            out.clear();
            black_box(write_reply(query, *answer, style, &mut out));
        });
    }
    let local = Ipv4Addr::LOCALHOST.into();
    let arrival =
        Arrival { client: (local, 1).into(), local, protocol: Protocol::Udp, time: Instant::now() };
    measure("all three, with metrics", known, |query| {
        out.clear();
        black_box(service.routers[0].handle(query.packet, &arrival, &mut out));
    });
}
