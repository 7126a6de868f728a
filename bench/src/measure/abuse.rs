//! Peak memory with default settings, while clients press on every limit at once.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use testbed::dns::{self, Message, RData, Record, RecordType, ResponseCode, rdata};
use testbed::scripted::{Exchange, Scripted};

use super::{Lab, NAMES};
use crate::figures::Metric;
use crate::load::{Mix, Pace, lasting};
use crate::servers::{Kind, Server, Setup};
use crate::usage;

/// Longer than a forward may take, so that every resend and timeout is seen.
const LENGTH: Duration = Duration::from_secs(8);
const PAUSE: Duration = Duration::from_millis(10);
/// More than a cache of the default size holds.
const CACHE_FILL: u32 = 11_000;
/// What the server logs at each limit that the run must reach.
const SIGNS: [&str; 3] = ["refused a query", "to make room", "replies to read"];

pub fn run(lab: &mut Lab) {
    testbed::process::raise_descriptor_limit();
    for _ in 0..lab.few_rounds() {
        // As many as a resolv.conf names.
        let upstreams = [(); 3].map(|()| Scripted::start(answer));
        let [upstream, more @ ..] = upstreams.each_ref().map(|upstream| upstream.address);
        let setup = Setup { upstream, more_upstreams: more.into(), ..lab.setup() };
        for server in lab.start(&setup, |kind| kind == Kind::Sidecar) {
            fill_caches(server.address);
            lab.record(&server, Metric::Memory, usage::resident_mib(server.pid()));
            press(&server, &upstreams, Places::Mixed);
            press(&server, &upstreams, Places::DeadOverTcp);
            let outcome = server.client(Mix::Local(NAMES)).udp(Pace::InFlight(1), lasting(PAUSE));
            lab.verify(&server, &outcome);
            lab.record(&server, Metric::PeakMemory, usage::peak_resident_mib(server.pid()));
            let log = server.log();
            for sign in SIGNS.iter().filter(|sign| !log.contains(*sign)) {
                lab.fail(&server, &format!("never logged {sign:?}, so that limit was not reached"));
            }
        }
    }
}

/// The last label chooses the reply.
fn answer(exchange: &Exchange) {
    let name = dns::fqdn(&exchange.name());
    let filler = |size| {
        let data = RData::Unknown { code: 65280.into(), rdata: rdata::NULL::with(vec![7; size]) };
        Record::from_rdata(name.clone(), 600, data)
    };
    let mut reply = exchange.address_reply(Ipv4Addr::LOCALHOST, 600);
    // Cached entries are as large as lets both the entries and the bytes reach their bound.
    match exchange.name().rsplit('.').nth(1) {
        Some("dead") => return,
        Some("absent") => {
            let soa = rdata::SOA::new(name.clone(), name.clone(), 1, 1, 1, 1, 600);
            reply = exchange.reply(ResponseCode::NXDomain);
            reply.add_authorities([Record::from_rdata(name.clone(), 600, RData::SOA(soa))]);
            reply.add_additional(filler(200));
        }
        Some("large") if exchange.is_tcp() => _ = reply.add_additional(filler(64_000)),
        Some("large") => reply.metadata.truncation = true,
        _ => _ = reply.add_additional(filler(220)),
    }
    exchange.send(&reply);
}

fn new_query(zone: &str) -> Message {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    dns::query(&format!("n{}.{zone}", COUNT.fetch_add(1, Ordering::Relaxed)), RecordType::A)
}

fn fill_caches(server: SocketAddr) {
    for _ in 0..CACHE_FILL {
        assert_eq!(dns::udp(server, &new_query("present")).answers.len(), 1);
        let code = dns::udp(server, &new_query("absent")).metadata.response_code;
        assert_eq!(code, ResponseCode::NXDomain);
    }
}

/// What fills `max_concurrent`.
#[derive(PartialEq)]
enum Places {
    Mixed,
    /// These take the most memory each.
    DeadOverTcp,
}

fn press(server: &Server, upstreams: &[Scripted], places: Places) {
    let (server, end) = (server.address, Instant::now() + LENGTH);
    let repeat = |step: &mut dyn FnMut()| {
        while Instant::now() < end {
            step();
            sleep(PAUSE);
        }
    };
    let client = |number| Ipv4Addr::new(127, 0, 1, number).into();
    let datagrams = |number, count, query: fn() -> Message| {
        let socket = dns::udp_socket_from(client(number), server, PAUSE).expect("open a socket");
        repeat(&mut || (0..count).for_each(|_| _ = socket.send(&dns::encode(&query()))));
    };
    // Each step opens `count` connections, which send `queries` queries and read nothing.
    let connections = |number, count, queries, query: fn() -> Message| {
        let mut open: Vec<TcpStream> = Vec::new();
        repeat(&mut || {
            for _ in 0..count {
                let mut stream = dns::connect_from(client(number), server);
                let frames = (0..queries).flat_map(|_| dns::frame(&dns::encode(&query())));
                // The server may have closed it already.
                let _ = stream.write_all(&frames.collect::<Vec<_>>());
                open.push(stream);
            }
            open.drain(..open.len().saturating_sub(1100));
        });
    };
    scope(|scope| {
        scope.spawn(|| datagrams(1, 20, || dns::query("same.dead", RecordType::A)));
        scope.spawn(|| connections(2, 1, 128, || dns::query("same.large", RecordType::A)));
        scope.spawn(|| connections(3, 2, 8, || new_query("dead")));
        scope.spawn(|| connections(4, 5, 0, || new_query("present")));
        if places == Places::Mixed {
            scope.spawn(|| connections(5, 1, 8, || new_query("large")));
            scope.spawn(|| datagrams(6, 20, || new_query("dead")));
            scope.spawn(|| datagrams(7, 5, || with_large_option(new_query("dead"))));
            scope.spawn(|| datagrams(8, 5, || new_query("large")));
        }
        repeat(&mut || upstreams.iter().for_each(Scripted::forget));
    });
}

fn with_large_option(query: Message) -> Message {
    let mut query = dns::with_edns(query, 4096, false);
    let option = rdata::opt::EdnsOption::Unknown(65_001, vec![7; 3900]);
    query.edns.iter_mut().for_each(|edns| edns.options_mut().insert(option.clone()));
    query
}
