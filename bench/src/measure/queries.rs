//! What a query costs, and how long it takes.

use std::net::SocketAddr;
use std::time::Duration;

use testbed::process::{Process, command, run as run_command};
use testbed::scratch::Scratch;
use testbed::wait::wait_until;

use super::{Lab, NAMES};
use crate::figures::{Metric, Percentile, Work};
use crate::load::{Client, Connections, Mix, Outcome, Pace, lasting};
use crate::question::local_name;
use crate::servers::{Kind, Server, free_address};

pub const WINDOW: usize = 128;
const PIPELINE_DEPTH: usize = 32;
/// Enough misses to fill a cache of the default size, so that each later one evicts an entry.
pub const WARM_UP: u64 = 12_000;

pub fn run(lab: &mut Lab) {
    let work = lab.work;
    if work == Work::Stub && !lab.has(&["coredns"]) {
        return;
    }
    let mix = match work {
        Work::Denial => Mix::Absent(NAMES),
        Work::Search => Mix::Search(NAMES / 8),
        Work::Cache => Mix::Remote(NAMES),
        Work::Miss => Mix::Unique,
        _ => Mix::Local(NAMES),
    };
    let servers = lab.start(&lab.setup(), |kind| match work {
        Work::Local => true,
        Work::Search | Work::Miss => kind.forwards(),
        Work::Cache | Work::Stub => kind.forwards() || kind == Kind::Echo,
        _ => kind != Kind::Echo,
    });
    let stubs: Vec<_> =
        servers.iter().map(|server| (work == Work::Stub).then(|| Stub::start(server))).collect();
    let mut clients = Vec::new();
    for (server, stub) in servers.iter().zip(&stubs) {
        let address = stub.as_ref().map_or(server.address, |stub| stub.address);
        let mut client = Client::new(address, mix, server.expected());
        let warm_up = client.udp(Pace::InFlight(32), |sent| sent >= WARM_UP);
        lab.verify(server, &warm_up);
        clients.push(client);
    }
    // One kind of round at a time keeps the rounds that are compared close together.
    let rounds: &[Round] = match work {
        Work::TcpSerial | Work::TcpPipelined | Work::TcpConnect => &[tcp_round],
        _ => &[saturating_round, serial_round, paced_round],
    };
    for round in rounds {
        for turn in lab.turns(servers.len()) {
            round(lab, &servers[turn], &mut clients[turn]);
        }
    }
}

type Round = fn(&mut Lab, &Server, &mut Client);

pub fn saturating_round(lab: &mut Lab, server: &Server, client: &mut Client) {
    saturate(lab, server, |length| client.udp(Pace::InFlight(WINDOW), lasting(length)));
}

fn serial_round(lab: &mut Lab, server: &Server, client: &mut Client) {
    let (outcome, _) =
        observe(lab, server, |length| client.udp(Pace::InFlight(1), lasting(length)));
    record_latency(lab, server, outcome, Metric::Serial);
}

fn paced_round(lab: &mut Lab, server: &Server, client: &mut Client) {
    let pace = Pace::PerSecond(lab.work.offered_rate());
    let (outcome, cpu) = observe(lab, server, |length| client.udp(pace, lasting(length)));
    lab.record(server, Metric::PacedCpu, microseconds_each(cpu, outcome.answered()));
    record_latency(lab, server, outcome, Metric::Paced);
}

fn tcp_round(lab: &mut Lab, server: &Server, client: &mut Client) {
    let connections = Connections {
        depth: if lab.work == Work::TcpPipelined { PIPELINE_DEPTH } else { 1 },
        lifetime: if lab.work == Work::TcpConnect { 1 } else { server.kind.tcp_lifetime() },
    };
    let outcome = saturate(lab, server, |length| client.tcp(connections, lasting(length)));
    record_latency(lab, server, outcome, Metric::Latency);
}

fn saturate(lab: &mut Lab, server: &Server, load: impl FnOnce(Duration) -> Outcome) -> Outcome {
    let (outcome, cpu) = observe(lab, server, load);
    let seconds = outcome.elapsed.as_secs_f64();
    lab.record(server, Metric::Cpu, microseconds_each(cpu, outcome.answered()));
    lab.record(server, Metric::Rate, outcome.answered() as f64 / seconds);
    lab.record(server, Metric::Busy, 100.0 * cpu.as_secs_f64() / seconds);
    outcome
}

/// Runs one round of `load`, checks that it was the work intended, and gives the server's CPU time.
fn observe(
    lab: &mut Lab,
    server: &Server,
    load: impl FnOnce(Duration) -> Outcome,
) -> (Outcome, Duration) {
    server.pin_again();
    let (cpu, forwarded) = (server.cpu(), lab.upstream.queries());
    let outcome = load(lab.round);
    let (cpu, forwarded) = (server.cpu().saturating_sub(cpu), lab.upstream.queries() - forwarded);
    lab.verify(server, &outcome);
    lab.record(server, Metric::Lost, outcome.lost() as f64);
    let answered = outcome.answered();
    let is_as_intended = match lab.work {
        Work::Miss => forwarded >= answered,
        // Health checks and loop probes reach the upstream too.
        _ => forwarded <= 10 + answered / 100,
    };
    if !is_as_intended {
        lab.fail(server, &format!("forwarded {forwarded} queries to answer {answered}"));
    }
    (outcome, cpu)
}

pub fn record_latency(
    lab: &mut Lab,
    server: &Server,
    mut outcome: Outcome,
    metric: fn(Percentile) -> Metric,
) {
    for percentile in [Percentile::P50, Percentile::P99, Percentile::P999] {
        lab.record(server, metric(percentile), outcome.percentile(percentile.share()));
    }
}

pub fn microseconds_each(cpu: Duration, queries: u64) -> f64 {
    cpu.as_secs_f64() * 1e6 / queries as f64
}

/// A CoreDNS on the load's core that forwards the local zone to a server, without a cache.
struct Stub {
    address: SocketAddr,
    _process: Process,
    _files: Scratch,
}

impl Stub {
    fn start(server: &Server) -> Self {
        let (files, address) = (Scratch::default(), free_address());
        let (ip, port, target) = (address.ip(), address.port(), server.address);
        let corefile = format!("k8s.local:{port} {{\nbind {ip}\nforward . {target}\n}}\n");
        let corefile = files.write("Corefile", corefile);
        let process = Process::spawn(command("coredns").arg("-conf").arg(corefile));
        wait_until("the CoreDNS stub to answer", || testbed::dns::is_answering(address));
        Self { address, _process: process, _files: files }
    }
}

/// The local names again, with an independent load generator.
pub fn dnsperf(lab: &mut Lab) {
    if !lab.has(&["dnsperf"]) {
        return;
    }
    let files = Scratch::default();
    let questions: String = (0..NAMES).map(|index| local_name(index) + " A\n").collect();
    let questions = files.write("questions", questions);
    let servers = lab.start(&lab.setup(), |_| true);
    for turn in lab.turns(servers.len()) {
        let server = &servers[turn];
        server.pin_again();
        let before = server.cpu();
        let report = run_command(
            command("dnsperf")
                .args(["-s", &server.address.ip().to_string()])
                .args(["-p", &server.address.port().to_string()])
                .args(["-l", &lab.round.as_secs_f64().to_string()])
                .args(["-c", "8", "-q", &WINDOW.to_string(), "-t", "2", "-d"])
                .arg(&questions),
        );
        let cpu = server.cpu().saturating_sub(before);
        let number_after = |label: &str| {
            let word =
                report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
            let number = word.and_then(|word| word.parse::<f64>().ok());
            number.unwrap_or_else(|| panic!("dnsperf reports no {label:?}:\n{report}"))
        };
        let (completed, rate) = (number_after("completed:"), number_after("per second:"));
        if number_after("NOERROR") != completed {
            lab.fail(server, "gave dnsperf an error");
        }
        lab.record(server, Metric::Cpu, microseconds_each(cpu, completed as u64));
        lab.record(server, Metric::Rate, rate);
        lab.record(server, Metric::Busy, 100.0 * cpu.as_secs_f64() * rate / completed);
        lab.record(server, Metric::Lost, number_after("lost:"));
    }
}
