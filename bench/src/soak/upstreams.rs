//! Two real upstreams, which get killed, and packet loss on the way to them.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use testbed::peers::{Peer, ZONE};
use testbed::process::{command, run};
use testbed::wait::wait_until;

use super::model::{Addresses, FORWARD_LIMIT};
use super::{Fault, World, pause};
use crate::question::address;
use crate::servers::kill_descendants;

const NAMES: u32 = 5_000;
const POPULAR_NAMES: u32 = 50;

pub const FAULTS: &[Fault<Upstreams>] = &[
    // This is no outage: the other one must take over without a failed query.
    ("upstreams: kill one", |upstreams, world, rng| {
        let victim = &mut upstreams.0[rng.usize(..2)];
        kill(victim);
        endure(rng);
        revive(victim);
        await_health(world);
    }),
    ("upstreams: kill both", |upstreams, world, rng| {
        outage(world, || {
            upstreams.0.iter_mut().for_each(kill);
            endure(rng);
            upstreams.0.iter_mut().for_each(revive);
        });
    }),
    ("upstreams: drop packets, the API server's too", |upstreams, world, rng| {
        let [first, second] = upstreams.addresses().map(|address| address.port());
        let share = [30, 60, 100][rng.usize(..3)];
        let mut rules = String::from("chain input { type filter hook input priority 0\n");
        for (ports, share) in [(format!("{{ {first}, {second} }}"), share), ("443".into(), 10)] {
            for end in ["sport", "dport"] {
                rules +=
                    &format!("th {end} {ports} numgen random mod 101 < {share} counter drop\n");
            }
        }
        outage(world, || {
            run(command("nft").arg(format!("table ip soak {{\n{rules}}}\n}}")));
            endure(rng);
            let counters = run(command("nft").arg("list table ip soak"));
            run(command("nft").arg("delete table ip soak"));
            assert!(counters.matches("packets 0 ").count() < 4, "nothing was dropped:\n{counters}");
        });
    }),
];

/// A name to forward, with its addresses: one that is cached, seldom asked, or new and absent.
pub fn some_name(rng: &mut Rng) -> (String, Addresses) {
    let index = match rng.u8(..3) {
        0 => rng.u32(..POPULAR_NAMES),
        1 => rng.u32(..NAMES),
        _ => rng.u32(NAMES..),
    };
    (format!("n{index}.{ZONE}"), (index < NAMES).then(|| address(index, 0)).into_iter().collect())
}

pub struct Upstreams([Peer; 2]);

impl Upstreams {
    pub fn start() -> Self {
        Self([(); 2].map(|()| Peer::nsd(&records())))
    }

    pub fn addresses(&self) -> [SocketAddr; 2] {
        self.0.each_ref().map(|nsd| nsd.address)
    }
}

fn records() -> String {
    (0..NAMES).map(|index| format!("n{index} A {}\n", address(index, 0))).collect()
}

fn kill(nsd: &mut Peer) {
    kill_descendants(nsd.process.pid());
    nsd.process.kill();
}

fn revive(nsd: &mut Peer) {
    *nsd = Peer::nsd_at(nsd.address, &records());
}

fn endure(rng: &mut Rng) {
    sleep(Duration::from_secs(1));
    pause(rng, 3000);
}

fn outage(world: &World, cause_and_cure: impl FnOnce()) {
    world.model().begin_outage();
    cause_and_cure();
    await_health(world);
    world.model().end_outage();
    // Until then the model would excuse the next fault as well.
    sleep(FORWARD_LIMIT);
}

fn await_health(world: &World) {
    wait_until("both upstreams to count as healthy", || {
        world.server.metric("sidecar_dns_upstream_healthy", &[]) >= 2.0
    });
}
