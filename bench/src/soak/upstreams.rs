//! Two real upstreams, which get killed or stopped, and packet rules on the way to them.

use std::net::SocketAddr;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};
use testbed::dns::{self, RecordType};
use testbed::peers::{Peer, ZONE};
use testbed::process::{command, run};
use testbed::wait::{PATIENCE, wait_until};

use super::model::{Addresses, FORWARD_LIMIT, Outage};
use super::{Fault, World, pause};
use crate::load::NOISY;
use crate::question::address;
use crate::servers::kill_descendants;
use crate::usage;

const NAMES: u32 = 5_000;
const POPULAR_NAMES: u32 = 50;
const DEAD_NAMES: u32 = 100;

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
        let share = [30, 60, 100][rng.usize(..3)];
        let mut rules = String::new();
        for (ports, share) in [("$ports", share), ("443", 10)] {
            for end in ["sport", "dport"] {
                rules +=
                    &format!("th {end} {ports} numgen random mod 101 < {share} counter drop\n");
            }
        }
        outage(world, || {
            let counters = upstreams.filter("", &rules, || {
                endure(rng);
                run(command("nft").arg("list table ip soak"))
            });
            assert!(counters.matches("packets 0 ").count() < 4, "nothing was dropped:\n{counters}");
        });
    }),
    // None of the rest is an outage, and no query may fail.
    ("upstreams: both stall for up to 1.8 s", |upstreams, _, rng| {
        let signal_all = |signal| {
            let family = upstreams.0.iter().flat_map(|nsd| usage::family(nsd.process.pid()));
            // This fails only for a process that has just ended.
            family
                .filter_map(|pid| Pid::from_raw(pid as i32))
                .for_each(|pid| _ = kill_process(pid, signal));
        };
        signal_all(Signal::STOP);
        sleep(Duration::from_millis(rng.u64(600..1800)));
        signal_all(Signal::CONT);
    }),
    ("upstreams: both refuse and reset for 400 ms", |upstreams, _, _| {
        // The kernel ends it, so that a busy machine cannot make it last.
        let [first, second] = upstreams.addresses().map(|address| address.port());
        let set = format!(
            "set closed {{ type inet_service; flags timeout
            elements = {{ {first} timeout 400ms, {second} timeout 400ms }}\n}}"
        );
        let rules = "tcp dport @closed reject with tcp reset\nudp dport @closed reject";
        upstreams.filter(&set, rules, || sleep(Duration::from_millis(500)));
    }),
    ("upstreams: open connections go mute", |upstreams, _, rng| {
        let set = "set fresh { type inet_service; flags dynamic\n}";
        let rules = "tcp dport $ports tcp flags syn add @fresh { tcp sport }
            tcp dport $ports tcp sport != @fresh drop";
        upstreams.filter(set, rules, || endure(rng));
    }),
    ("upstreams: both drop datagrams with EDNS", |upstreams, world, rng| {
        // Only a query with DO cannot do without.
        world.model().begin_outage(Outage::Dnssec);
        upstreams.filter("", "udp dport $ports @th,144,16 != 0 drop", || endure(rng));
        recover(world);
    }),
    ("clients: one floods dead names, and opens 1,010 connections", |upstreams, world, rng| {
        upstreams.flood(world, || endure(rng));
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

    /// Holds nftables `rules`, in which `$ports` are the upstreams', while `meanwhile` runs.
    fn filter<T>(&self, sets: &str, rules: &str, meanwhile: impl FnOnce() -> T) -> T {
        let [first, second] = self.addresses().map(|address| address.port());
        let rules = rules.replace("$ports", &format!("{{ {first}, {second} }}"));
        let chain = format!("chain input {{ type filter hook input priority 0\n{rules}\n}}");
        run(command("nft").arg(format!("table ip soak {{\n{sets}\n{chain}\n}}")));
        let result = meanwhile();
        run(command("nft").arg("delete table ip soak"));
        result
    }

    /// Another client asks for names that the upstreams never see, until it is refused and `meanwhile` is over.
    pub fn flood(&self, world: &World, meanwhile: impl FnOnce() + Send) {
        // The first label is `dead`.
        let rules = "udp dport $ports @ih,96,40 0x0464656164 drop
            tcp dport $ports @ih,112,40 0x0464656164 drop";
        let (server, start) = (world.server.site.dns, Instant::now());
        let refusals = || world.server.metric("coredns_forward_max_concurrent_rejects_total", &[]);
        let before = refusals();
        let socket = dns::udp_socket_from(NOISY.into(), server, PATIENCE).expect("open a socket");
        self.filter("", rules, || {
            let _empty: Vec<_> =
                (0..1010).map(|_| dns::connect_from(NOISY.into(), server)).collect();
            scope(|scope| {
                let meanwhile = scope.spawn(meanwhile);
                for burst in 0.. {
                    if meanwhile.is_finished() && burst % 10 == 0 && refusals() > before {
                        break;
                    }
                    assert!(start.elapsed() < PATIENCE, "the flood was never refused");
                    for number in (0..15).map(|number| (burst * 15 + number) % DEAD_NAMES) {
                        let query = dns::query(&format!("dead.n{number}.{ZONE}"), RecordType::A);
                        socket.send(&dns::encode(&query)).expect("send to a server that is there");
                    }
                    sleep(Duration::from_millis(10));
                }
            });
        });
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
    world.model().begin_outage(Outage::Whole);
    cause_and_cure();
    recover(world);
}

fn recover(world: &World) {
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
