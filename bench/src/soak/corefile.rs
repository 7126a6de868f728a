//! Reloads of good and bad Corefiles.

use std::net::{SocketAddr, UdpSocket};

use fastrand::Rng;
use testbed::net::unique_address;
use testbed::process::Signal;
use testbed::sidecar::Site;
use testbed::wait::wait_until;

use super::model::{Model, Source};
use super::{Fault, World, hosts, pause};
use crate::question::address;

/// An inline hosts entry, whose address tells which Corefile is in service.
const NAME: &str = "corefile.internal.demo.k8s.local";

pub const FAULTS: &[Fault<Corefile>] = &[
    ("Corefile: reload a good one", |corefile, world, rng| {
        let text = corefile.next(&mut world.model(), rng);
        reload(world, &text);
        world.settle(Source::Corefile);
        // Leave health checks and caches time to matter.
        pause(rng, 3000);
    }),
    ("Corefile: reload a malformed one", |corefile, world, rng| {
        let flaws = [".:53 {\n", "a.example {\nnonsense\n}\n", "a.example {\nforward .\n}\n"];
        corefile.reload_with_flaw(world, flaws[rng.usize(..flaws.len())], rng);
    }),
    ("Corefile: reload one whose port is taken", |corefile, world, rng| {
        let taken = unique_address();
        let _holder = UdpSocket::bind(taken).expect("take a port");
        let block = format!("a.example:{} {{\nbind {}\n}}\n", taken.port(), taken.ip());
        corefile.reload_with_flaw(world, &block, rng);
    }),
];

pub struct Corefile {
    upstreams: [SocketAddr; 2],
    endpoints: String,
    /// A second listener, which comes and goes.
    extra: SocketAddr,
    generation: u32,
}

impl Corefile {
    pub fn new(upstreams: [SocketAddr; 2], endpoints: String) -> Self {
        Self { upstreams, endpoints, extra: unique_address(), generation: 0 }
    }

    /// The text of a good Corefile, which the model then expects.
    pub fn next(&mut self, model: &mut Model, rng: &mut Rng) -> String {
        let text = self.draft(rng);
        let records = [(NAME.to_owned(), [address(self.generation, 0)].into())];
        model.publish(Source::Corefile, records.into());
        text
    }

    fn draft(&mut self, rng: &mut Rng) -> String {
        self.generation += 1;
        let (marker, [first, second]) = (address(self.generation, 0), self.upstreams);
        let policy = ["random", "round_robin", "sequential"][rng.usize(..3)];
        let transport = ["", "prefer_udp", "force_tcp"][rng.usize(..3)];
        let stale = ["", "serve_stale"][rng.usize(..2)];
        let (file, endpoints) = (hosts::FILE, &self.endpoints);
        let mut text = Site::root_block(&format!(
            "errors\nloop\n{endpoints}
            hosts {file} k8s.local {{\n{marker} {NAME}\n}}
            cache {{\nsuccess 1024 2 1\ndenial 1024 2 1\nservfail 0s\nprefetch 2\n{stale}\n}}
            forward . {first} {second} {{\npolicy {policy}\nexpire 1s\n{transport}\n}}"
        ));
        if rng.bool() {
            let (ip, port) = (self.extra.ip(), self.extra.port());
            text += &format!(".:{port} {{\nbind {ip}\nforward . {first}\n}}\n");
        }
        text
    }

    /// The model never hears of this generation, so serving any of it is a wrong answer.
    fn reload_with_flaw(&mut self, world: &World, flaw: &str, rng: &mut Rng) {
        let failures = || world.server.metric("coredns_reload_failed_total", &[]);
        let before = failures();
        reload(world, &(self.draft(rng) + flaw));
        wait_until("the reload to be refused", || failures() > before);
    }
}

fn reload(world: &World, text: &str) {
    world.server.site.write_corefile(text);
    world.server.process.signal(Signal::USR1);
}
