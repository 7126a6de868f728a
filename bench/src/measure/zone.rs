//! A large zone file, through three edits.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::queries::saturating_round;
use super::scale::await_rest;
use super::{Lab, SIZES, milliseconds};
use crate::figures::{Metric, Work};
use crate::load::Mix;
use crate::servers::{Kind, Setup};
use crate::usage;

const NAMES: u32 = SIZES[1];
/// Until what an edit has removed is no longer served.
const LINGER: Duration = Duration::from_secs(2);

pub fn run(lab: &mut Lab) {
    let hosts = Setup { names: NAMES, addresses_a_name: 1, ..lab.setup() };
    let zone = Setup { is_zone_file: true, ..hosts.clone() };
    let mut servers = lab.start(&hosts, |kind| kind == Kind::Sidecar);
    servers.extend(
        lab.start(&zone, |kind| matches!(kind, Kind::Sidecar | Kind::Coredns | Kind::Knot)),
    );
    servers.iter().for_each(await_rest);
    let mut clients: Vec<_> = servers.iter().map(|it| it.client(Mix::Local(NAMES))).collect();
    for turn in lab.turns(servers.len()) {
        lab.work = if servers[turn].setup.is_zone_file { Work::Zone } else { Work::ZoneAsHosts };
        saturating_round(lab, &servers[turn], &mut clients[turn]);
        await_rest(&servers[turn]);
    }
    lab.work = Work::Zone;
    for mut server in servers.into_iter().filter(|it| it.setup.is_zone_file) {
        lab.record(&server, Metric::Start, milliseconds(server.start_time));
        for edit in 1..=3 {
            // Each edit adds a name, and takes the one of the edit before away.
            let text = Setup { names: NAMES + edit, ..zone.clone() }.zone()
                + &format!("edit{edit}.k8s.local. 30 IN TXT x\n");
            let start = Instant::now();
            server.files.replace("zone", text);
            if server.kind == Kind::Knot {
                kill_process(Pid::from_raw(server.pid() as i32).expect("a process"), Signal::HUP)
                    .expect("signal Knot");
            }
            server.await_name(NAMES + edit - 1);
            lab.record(&server, Metric::Change, milliseconds(start.elapsed()));
            sleep(LINGER);
        }
        lab.record(&server, Metric::PeakMemory, usage::peak_resident_mib(server.pid()));
    }
}
