//! How soon a server answers after its start, and after a change to its hosts file.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Lab, milliseconds};
use crate::figures::Metric;
use crate::servers::{HOSTS, Kind};

const COREDNS_POLL: Duration = Duration::from_secs(5);

pub fn start(lab: &mut Lab) {
    let kinds: Vec<_> = lab.programs.iter().map(|(kind, _)| *kind).collect();
    for turn in lab.turns(kinds.len()) {
        for server in lab.start(&lab.setup(), |kind| kind == kinds[turn]) {
            lab.record(&server, Metric::Start, milliseconds(server.start_time));
        }
    }
}

/// Rewrites the file in place with one more name, as kOps does. The other peers need a signal.
pub fn change(lab: &mut Lab) {
    for kind in [Kind::Sidecar, Kind::Coredns, Kind::Dnsmasq] {
        for mut server in lab.start(&lab.setup(), |other| other == kind) {
            let mut setup = server.setup.clone();
            let rounds = if kind == Kind::Coredns { lab.few_rounds() } else { lab.rounds };
            for round in 0..rounds {
                // Each change shows just after a poll, so these pauses cover the interval evenly.
                sleep(match kind {
                    Kind::Coredns => COREDNS_POLL * (2 * round + 1) / (2 * rounds),
                    _ => lab.round,
                });
                setup.names += 1;
                let hosts = setup.hosts();
                let start = Instant::now();
                server.files.write(HOSTS, hosts);
                server.await_name(setup.names - 1);
                lab.record(&server, Metric::Change, milliseconds(start.elapsed()));
            }
        }
    }
}
