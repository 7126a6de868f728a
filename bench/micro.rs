//! Micro-benchmarks of a hit: its steps, and the whole for each kind of answer. An argument picks those with
//! it in their name.

use std::hint::black_box;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use sidecar_dns::internals::{
    Arrival, Config, Context, Outcome, Pipeline, Pool, Protocol, Query, RecordType, Style, Ttl,
    write_reply,
};
use testbed::dns;
use testbed::scratch::Scratch;
use testbed::scripted::Scripted;
use tokio::runtime::Runtime;

const NAMES: u32 = 1000;
const ROUNDS: usize = 21;
const PASSES: usize = 200;

fn is_chosen(name: &str) -> bool {
    std::env::args().skip(1).all(|filter| filter.starts_with('-') || name.contains(&filter))
}

/// Prints the median time for one of `inputs`.
fn measure<T>(name: &str, inputs: &[T], mut step: impl FnMut(&T)) {
    if !is_chosen(name) {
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

fn name(number: u32) -> String {
    format!("api{number}.internal.demo.k8s.local")
}

/// Three lines for each name.
fn lines(line: impl Fn(String, Ipv4Addr) -> String) -> String {
    (0..3 * NAMES).map(|index| line(name(index / 3), (0xc612_0000 + index).into())).collect()
}

fn start(directives: &str, runtime: &Runtime) -> Pipeline {
    let corefile = format!(". {{\nprometheus\n{directives}\n}}");
    let config = Config::from_text(&corefile, "Corefile", &Context::of_process(53)).config;
    let mut pool = Pool::new(Arc::new(|_| Vec::new()));
    Pipeline::start(
        &config.expect("a valid Corefile"),
        &mut pool,
        &Pipeline::default(),
        runtime.handle(),
    )
    .expect("a pipeline")
}

fn main() {
    let (files, runtime) = (Scratch::default(), Runtime::new().expect("a runtime"));
    let packet = |number| {
        dns::encode(&dns::with_edns(dns::query(&name(number), dns::RecordType::A), 1232, false))
    };
    let packets: Vec<_> = (0..2 * NAMES).map(packet).collect();
    let queries: Vec<_> =
        packets.iter().map(|packet| Query::parse(packet).expect("a plain query")).collect();
    let (known, absent) = queries.split_at(NAMES as usize);

    let hosts = files.write("hosts", lines(|name, address| format!("{address} {name}\n")));
    let hosts = format!("hosts {} k8s.local", hosts.display());
    steps(&start(&hosts, &runtime), known, absent);

    let upstream = Scripted::start(|exchange| {
        let mut reply = exchange.address_reply([192, 0, 2, 1].into(), 3000);
        reply.answers = vec![reply.answers[0].clone(); 3];
        exchange.send(&reply)
    });
    let addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];
    let answers =
        addresses.map(|address| format!("answer \"{{{{ .Name }}}} A {address}\"\n")).concat();
    let zone = lines(|name, address| format!("{name}. A {address}\n"));
    let zone = files.write("zone", format!("@ SOA ns admin 1 1 1 1 1\n{zone}"));
    for (title, directives) in [
        ("hit, hosts", hosts),
        ("hit, cache", format!("cache\nforward . {}", upstream.address)),
        ("hit, template", format!("template IN A k8s.local {{\n{answers}}}")),
        (
            "hit, template with match",
            format!("template IN A k8s.local {{\nmatch ^api[0-9]+[.]\n{answers}}}"),
        ),
        ("hit, file", format!("file {} k8s.local", zone.display())),
    ] {
        hit(title, &start(&directives, &runtime), known, &runtime);
    }
}

fn steps(pipeline: &Pipeline, known: &[Query<'_>], absent: &[Query<'_>]) {
    let tables = pipeline.blocks[0].engines.sources.as_ref().expect("`hosts`").tables();
    let find = |query: &Query<'_>| {
        tables.find(query.name(), RecordType::A, true).expect("a local name").answer
    };
    let answers: Vec<_> = known.iter().map(|query| (query, find(query))).collect();
    assert!(answers.iter().all(|(_, answer)| answer.counts.answer == 3));

    measure("parse", known, |query| _ = black_box(&Query::parse(query.packet)));
    measure("lookup, known name", known, |query| _ = black_box(find(query)));
    measure("lookup, absent name", absent, |query| _ = black_box(find(query)));
    let mut out = Vec::new();
    let plain = Style {
        protocol: Protocol::Udp,
        bufsize: None,
        allows_partial: false,
        ttl: Ttl::Keep,
        shuffle: None,
    };
    let reworked = Style { ttl: Ttl::AtMost(5), shuffle: Some(1), ..plain };
    for (title, style) in [("write", plain), ("write, capped and shuffled", reworked)] {
        measure(title, &answers, |(query, answer)| {
            out.clear();
            black_box(write_reply(query, *answer, style, &mut out));
        });
    }
}

/// From the query's bytes to the reply's, with metrics.
fn hit(title: &str, pipeline: &Pipeline, known: &[Query<'_>], runtime: &Runtime) {
    let local = Ipv4Addr::LOCALHOST.into();
    let arrival =
        Arrival { client: (local, 1).into(), local, protocol: Protocol::Udp, time: Instant::now() };
    let (router, mut out) = (&pipeline.routers[0], Vec::new());
    for query in known {
        if let Outcome::Wait(miss) = router.handle(query.packet, &arrival, &mut out) {
            runtime.block_on(miss.resolve());
        }
    }
    let arrival = Arrival { time: Instant::now(), ..arrival };
    measure(title, known, |query| {
        out.clear();
        black_box(router.handle(query.packet, &arrival, &mut out));
    });
    assert!(out.is_empty() || dns::decode(&out).answers.len() == 3, "{title} gave another reply");
}
