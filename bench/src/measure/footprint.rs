//! Memory, and CPU at rest.

use std::net::UdpSocket;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use super::{FLOOD_RATE, LONG, Lab, NAMES};
use crate::figures::{Metric, Percentile};
use crate::load::{Mix, Pace, lasting};
use crate::servers::{Kind, Server, Setup};
use crate::usage;

const CACHED: u32 = 5_000;

pub fn memory(lab: &mut Lab) {
    for _ in 0..lab.few_rounds() {
        for server in lab.start(&lab.setup(), |kind| kind.forwards() || kind == Kind::Knot) {
            fill_and_weigh(lab, &server);
        }
    }
}

/// Asks for every local name and fills the cache, then shows that the cache holds it all.
pub fn fill_and_weigh(lab: &mut Lab, server: &Server) {
    let mut forwarded = 0;
    let remote = (Mix::Remote(CACHED), CACHED);
    // Knot has only the local names.
    let passes = if server.kind.forwards() { 3 } else { 1 };
    for (mix, count) in [(Mix::Local(NAMES), NAMES), remote, remote].into_iter().take(passes) {
        let before = lab.upstream.queries();
        let outcome = server.client(mix).udp(Pace::InFlight(8), |sent| sent >= count.into());
        lab.verify(server, &outcome);
        forwarded = lab.upstream.queries() - before;
    }
    if forwarded > u64::from(CACHED / 100) {
        lab.fail(server, &format!("did not keep {forwarded} of {CACHED} answers"));
    }
    lab.record(server, Metric::Memory, usage::resident_mib(server.pid()));
}

pub fn idle(lab: &mut Lab) {
    let servers = lab.start(&lab.setup(), |kind| kind != Kind::Echo);
    for server in &servers {
        let mix = if server.kind.forwards() { Mix::Search(NAMES) } else { Mix::Local(NAMES) };
        let outcome = server.client(mix).udp(Pace::InFlight(8), |sent| sent >= NAMES.into());
        lab.verify(server, &outcome);
    }
    rest(lab, &servers);
}

pub fn rest(lab: &mut Lab, servers: &[Server]) {
    sleep(Duration::from_secs(1));
    let before: Vec<_> = servers.iter().map(Server::cpu).collect();
    let start = Instant::now();
    sleep(lab.round * LONG);
    for (server, before) in servers.iter().zip(before) {
        let share = server.cpu().saturating_sub(before).div_duration_f64(start.elapsed());
        lab.record(server, Metric::Idle, 100.0 * share);
    }
}

/// Names that never repeat, an upstream that never answers, and local queries beside them.
pub fn flood(lab: &mut Lab) {
    let silent = UdpSocket::bind("127.0.0.1:0").expect("bind the silent upstream");
    let setup = Setup { upstream: silent.local_addr().expect("a bound socket"), ..lab.setup() };
    let (length, pace) = (lab.round * LONG, Pace::PerSecond(lab.work.offered_rate()));
    for server in lab.start(&setup, |kind| matches!(kind, Kind::Sidecar | Kind::Coredns)) {
        let (mut flood, mut local) = (server.client(Mix::Unique), server.client(Mix::Local(NAMES)));
        let mut outcome = scope(|scope| {
            // No reply to the flood can be right, so what comes back is not judged.
            scope.spawn(|| flood.udp(Pace::PerSecond(FLOOD_RATE), lasting(length)));
            local.udp(pace, lasting(length))
        });
        lab.verify(&server, &outcome);
        lab.record(&server, Metric::Lost, outcome.lost() as f64);
        lab.record(&server, Metric::PeakMemory, usage::peak_resident_mib(server.pid()));
        for percentile in [Percentile::P50, Percentile::P99] {
            lab.record(&server, Metric::Paced(percentile), outcome.percentile(percentile.share()));
        }
    }
}
