//! What a pod sees from behind its veth.

use std::net::UdpSocket;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use rustix::time::{ClockId, clock_gettime};
use testbed::namespace::{add_address, cover};
use testbed::node::pod::Pod;
use testbed::wait::wait_until;

use super::queries::{microseconds_each, record_latency};
use super::{Lab, milliseconds};
use crate::figures::{Metric, Work};
use crate::load::{self, Mix, Outcome, lasting};
use crate::servers::{CACHED_VETH, HOSTS, Kind, Server, Setup};

const BUSY_NAMES: u32 = 100;
const NEW_NAMES: u32 = 200;
/// A and AAAA under three domains.
const SEARCH_QUERIES: u32 = 6;
/// At the paced rate, a round must be this much longer to have a 99th percentile.
const PACED_ROUNDS: u32 = 4;
const SEARCH_LIST: &str = "search default.svc.cluster.local svc.cluster.local cluster.local";

static PODS: LazyLock<[Pod; 2]> = LazyLock::new(|| {
    Kind::value_variants().iter().for_each(|kind| add_address(&kind.node_address().to_string()));
    [Pod::behind_veth("veth-plain", 2), Pod::behind_veth(CACHED_VETH, 3)]
});

fn pod_of(server: &Server) -> &'static Pod {
    &PODS[usize::from(server.kind == Kind::Kernel)]
}

fn start(lab: &mut Lab, is_able: impl Fn(Kind) -> bool) -> Vec<Server> {
    LazyLock::force(&PODS);
    let mut servers = lab.start(&Setup { is_for_pods: true, ..lab.setup() }, is_able);
    if let Some(index) = servers.iter().position(|server| server.kind == Kind::Kernel) {
        let log = servers[index].log();
        match log.lines().find(|line| line.contains("the kernel cache")) {
            Some(warning) => {
                lab.figures.skip(format!("{}: {warning}", lab.work.title()));
                servers.remove(index);
            }
            None => wait_until("the kernel cache to attach", || {
                servers[index].status()["kernel_cache"]["interfaces"][0] == CACHED_VETH
            }),
        }
    }
    servers
}

/// Runs `load` in the server's pod. Gives the CPU time of both, since the kernel cache runs in the client's.
fn observe(
    lab: &mut Lab,
    server: &Server,
    load: impl FnOnce() -> Outcome + Send,
) -> (Outcome, Duration) {
    let own_cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    server.pin_again();
    let before = server.cpu();
    let (outcome, client_cpu) = pod_of(server).run(|| {
        let before = own_cpu();
        (load(), own_cpu() - before)
    });
    lab.verify(server, &outcome);
    (outcome, client_cpu + server.cpu().saturating_sub(before))
}

pub fn lookups(lab: &mut Lab) {
    let mut servers = start(lab, |_| true);
    let mut clients = Vec::from_iter(servers.iter().map(|it| it.client(Mix::Local(BUSY_NAMES))));
    let (round, interval) = (lab.round, Duration::from_secs(1) / lab.work.offered_rate());
    for (server, client) in servers.iter().zip(&mut clients) {
        observe(lab, server, || client.blocking(Duration::ZERO, lasting(round)));
    }
    for turn in lab.turns(servers.len()) {
        let (server, client) = (&servers[turn], &mut clients[turn]);
        let (outcome, cpu) =
            observe(lab, server, || client.blocking(Duration::ZERO, lasting(round)));
        lab.record(server, Metric::TotalCpu, microseconds_each(cpu, outcome.answered()));
        lab.record(server, Metric::Lost, outcome.lost() as f64);
        record_latency(lab, server, outcome, Metric::Serial);
    }
    for turn in lab.turns(servers.len()) {
        let (server, client) = (&servers[turn], &mut clients[turn]);
        let (outcome, _) =
            observe(lab, server, || client.blocking(interval, lasting(round * PACED_ROUNDS)));
        lab.record(server, Metric::Lost, outcome.lost() as f64);
        record_latency(lab, server, outcome, Metric::Paced);
    }
    servers.iter_mut().filter(|it| it.kind == Kind::Kernel).for_each(|server| change(lab, server));
}

/// From adding a name that the kernel denies, to the pod's first answer.
fn change(lab: &mut Lab, server: &mut Server) {
    let (mut setup, pod) = (server.setup.clone(), pod_of(server));
    for _ in 0..lab.rounds {
        let replies = || server.status()["kernel_cache"]["replies"].as_u64();
        let before = replies();
        wait_until("the kernel to deny the name", || {
            pod.run(|| server.ask_name(setup.names)).is_err() && replies() > before
        });
        sleep(lab.round);
        setup.names += 1;
        let hosts = setup.hosts();
        let time = pod.run(|| {
            let start = Instant::now();
            server.files.write(HOSTS, hosts);
            server.await_name(setup.names - 1);
            start.elapsed()
        });
        lab.record(server, Metric::Change, milliseconds(time));
    }
}

pub fn getaddrinfo(lab: &mut Lab) {
    let servers = start(lab, Kind::forwards);
    let (round, are_new) = (lab.round, lab.work == Work::NewNames);
    let resolve =
        |lab: &mut Lab, server: &Server, first: u32, is_done: &(dyn Fn(u64) -> bool + Sync)| {
            let nameserver = server.address.ip();
            cover(
                "/etc/resolv.conf",
                &format!("nameserver {nameserver}\n{SEARCH_LIST}\noptions ndots:5\n"),
            );
            let indexes = (first..).map(|index| if are_new { index } else { index % BUSY_NAMES });
            observe(lab, server, || load::getaddrinfo(indexes, is_done))
        };
    for server in &servers {
        let before = lab.upstream.cluster_queries();
        resolve(lab, server, 0, &|sent| sent >= NEW_NAMES.into());
        let reached = (lab.upstream.cluster_queries() - before) as f64;
        if are_new {
            lab.record(
                server,
                Metric::Searched,
                100.0 * reached / f64::from(NEW_NAMES * SEARCH_QUERIES),
            );
        }
    }
    let mut first = NEW_NAMES;
    for turn in lab.turns(servers.len()) {
        let server = &servers[turn];
        let (outcome, cpu) = resolve(lab, server, first, &lasting(round));
        first += outcome.sent as u32;
        lab.record(server, Metric::TotalCpu, microseconds_each(cpu, outcome.answered()));
        record_latency(lab, server, outcome, Metric::Serial);
    }
    cover("/etc/resolv.conf", "nameserver 127.0.0.1\n");
}

/// One thread sends from the pod and receives on the node, so no wake-up hides the program's cost.
pub fn other_packets(lab: &mut Lab) {
    const BURST: u32 = 100;
    let servers = start(lab, |kind| matches!(kind, Kind::Sidecar | Kind::Kernel));
    let receiver = UdpSocket::bind((Kind::Echo.node_address(), 0)).expect("bind a socket");
    receiver.set_read_timeout(Some(Duration::from_secs(2))).expect("set a timeout");
    let address = receiver.local_addr().expect("a bound socket");
    let connect = |server| pod_of(server).run(|| testbed::dns::udp_socket(address, Duration::MAX));
    let senders =
        Vec::from_iter(servers.iter().map(|server| connect(server).expect("open a socket")));
    let burst = |sender: &UdpSocket| {
        let (start, mut packet) = (Instant::now(), [0x17; 64]);
        for _ in 0..BURST {
            sender.send(&packet).and_then(|_| receiver.recv(&mut packet)).expect("pass a packet");
        }
        start.elapsed()
    };
    for _ in lab.turns(1) {
        // Bursts alternate, because the difference is far smaller than the machine's drift.
        let (is_done, mut times) = (lasting(lab.round), vec![Vec::new(); senders.len()]);
        while !is_done(0) {
            senders.iter().zip(&mut times).for_each(|(sender, times)| times.push(burst(sender)));
        }
        for (server, mut times) in servers.iter().zip(times) {
            times.sort();
            lab.record(
                server,
                Metric::PacketTime,
                microseconds_each(times[times.len() / 2], BURST.into()),
            );
        }
    }
}
