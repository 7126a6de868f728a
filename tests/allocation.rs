//! A hit allocates nothing, from the socket to the reply. The count covers every thread, so this is a
//! program of its own.

use std::alloc::System;
use std::net::UdpSocket;
use std::sync::Arc;

use sidecar_dns::internals::{
    Config, Context, Environment, Listener, Pipeline, Pool, Presence, sockets,
};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use testbed::dns::{self, RecordType, rdata};
use testbed::net::uninterrupted;
use testbed::net::unique_address;
use testbed::scratch::Scratch;
use testbed::scripted::Scripted;
use testbed::wait::{PATIENCE, wait_until};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Sends the queries in bursts, and gives the number of allocations that the whole process made meanwhile.
fn allocations(client: &UdpSocket, queries: &[Vec<u8>], rounds: usize) -> usize {
    let region = Region::new(ALLOCATOR);
    for _ in 0..rounds {
        queries.iter().for_each(|query| _ = client.send(query).unwrap());
        queries.iter().for_each(|_| _ = uninterrupted(|| client.recv(&mut [0; 2048])).unwrap());
    }
    region.change().allocations + region.change().reallocations
}

#[test]
fn local_and_cached_answers_allocate_nothing() {
    let upstream = Scripted::start(|exchange| {
        exchange.send(&exchange.address_reply([198, 51, 100, 1].into(), 3600))
    });
    let address = unique_address();
    let many: String = (1..=60).map(|host| format!("192.0.2.{host} many.k8s.local\n")).collect();
    let files = Scratch::default();
    let zone = files.write("zone", "@ SOA ns admin 1 1 1 1 1\nalias CNAME www\nwww A 192.0.2.1");
    let corefile = format!(
        ".:{} {{\nbind {}\nprometheus\nloadbalance\nbufsize\nloop\nacl {{\nblock type MX net 192.0.2.0/24\n}}\n\
         cache 600 {{\nprefetch 10\nserve_stale\n}}\n\
         hosts /dev/null k8s.local {{\nreload 0\n192.0.2.5 api.k8s.local *.apps.k8s.local\n{many}}}\n\
         template IN A apps.test {{\nanswer \"{{{{ .Name }}}} A 192.0.2.1\"\n}}\nfile {} zone.test {{\nreload 0\n}}\nforward . {}\n}}",
        address.port(),
        address.ip(),
        zone.display(),
        upstream.address
    );
    let config = Config::from_text(&corefile, "Corefile", &Context::of_process(53)).config.unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let pipeline = Pipeline::start(
        &config,
        &mut Pool::new(Arc::new(|_| Vec::new())),
        &Pipeline::default(),
        runtime.handle(),
    )
    .unwrap();
    let environment = Environment::new(runtime.handle().clone());
    let mut listener = Listener::start(
        pipeline.routers[0].clone(),
        sockets::tcp(address, Presence::Required).unwrap(),
        &environment,
    )
    .unwrap();
    listener.add_worker(sockets::udp(address, Presence::Required).unwrap()).unwrap();

    let mut queries = Vec::new();
    for (name, record_type) in [
        ("API.k8s.local", RecordType::A),
        ("api.k8s.local", RecordType::AAAA),
        ("absent.k8s.local", RecordType::A),
        ("web.apps.k8s.local", RecordType::A),
        ("many.k8s.local", RecordType::A),
        ("5.2.0.192.in-addr.arpa", RecordType::PTR),
        ("web.apps.test", RecordType::A),
        ("alias.zone.test", RecordType::A),
        ("cached.example", RecordType::A),
    ] {
        let plain = dns::query(name, record_type);
        let mut with_cookie = dns::with_edns(plain.clone(), 1232, true);
        with_cookie
            .edns
            .as_mut()
            .unwrap()
            .options_mut()
            .insert(rdata::opt::EdnsOption::Unknown(10, vec![1; 8]));
        queries.extend([dns::encode(&plain), dns::encode(&with_cookie)]);
    }
    let client = dns::udp_socket(address, PATIENCE).unwrap();
    assert!(
        allocations(&client, &queries, 1) > 0,
        "the first round has misses, which the count must show"
    );
    wait_until("the misses' tasks to be over", || allocations(&client, &queries, 1) == 0);
    assert_eq!(allocations(&client, &queries, 1000), 0);
}
