//! Large hosts files.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use super::queries::saturating_round;
use super::{Lab, NAMES, milliseconds};
use crate::figures::Metric;
use crate::load::{Mix, Pace};
use crate::servers::{HOSTS, Kind, Server, Setup};
use crate::usage;

pub const SIZES: [u32; 3] = [NAMES, 100_000, 1_000_000];

pub fn run(lab: &mut Lab) {
    let mut servers = Vec::new();
    for _ in 0..lab.few_rounds() {
        servers.clear();
        for names in SIZES {
            eprintln!("    loading {names} names");
            // With three addresses a name, the largest file would be over the limit of 64 MiB.
            let setup = Setup { names, addresses_a_name: 1, ..lab.setup() };
            for server in lab.start(&setup, |kind| matches!(kind, Kind::Sidecar | Kind::Coredns)) {
                lab.record(&server, Metric::Start, milliseconds(server.start_time));
                await_rest(&server);
                lab.record(&server, Metric::Memory, usage::resident_mib(server.pid()));
                servers.push(server);
            }
        }
    }
    let mut clients: Vec<_> =
        servers.iter().map(|server| server.client(Mix::Local(server.setup.names))).collect();
    for turn in lab.turns(servers.len()) {
        saturating_round(lab, &servers[turn], &mut clients[turn]);
        await_rest(&servers[turn]);
    }
    for server in servers {
        eprintln!("    reloading {} names in {}", server.setup.names, server.kind.name());
        reload(lab, server);
    }
}

/// A garbage collection over a million names would otherwise run into the next server's turn.
pub fn await_rest(server: &Server) {
    const GLANCE: Duration = Duration::from_millis(50);
    testbed::wait::wait_until("the server to come to rest", || {
        let before = server.cpu();
        sleep(GLANCE);
        server.cpu().saturating_sub(before) < GLANCE / 20
    });
}

/// Renames a file with one more name into place, under a steady stream of queries.
fn reload(lab: &mut Lab, mut server: Server) {
    let names = server.setup.names;
    let staged = Setup { names: names + 1, ..server.setup.clone() }.hosts();
    let staged = server.files.write("staged", staged);
    let (mut client, is_over) = (server.client(Mix::Local(names)), AtomicBool::new(false));
    let pace = Pace::PerSecond(lab.work.offered_rate());
    let outcome = scope(|scope| {
        let stream = scope.spawn(|| client.udp(pace, |_| is_over.load(Ordering::Relaxed)));
        lab.attempt(|lab| {
            sleep(lab.round);
            let start = Instant::now();
            std::fs::rename(staged, server.files.path(HOSTS)).expect("replace the hosts file");
            server.await_name(names);
            lab.record(&server, Metric::Change, milliseconds(start.elapsed()));
            // The old table is freed after the new one shows.
            sleep(lab.round * 2);
        });
        is_over.store(true, Ordering::Relaxed);
        stream.join().expect("the load generator")
    });
    lab.verify(&server, &outcome);
    lab.record(&server, Metric::LostInReload, outcome.lost() as f64);
    lab.record(&server, Metric::PeakMemory, usage::peak_resident_mib(server.pid()));
}
