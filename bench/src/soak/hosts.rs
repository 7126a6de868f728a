//! Changes to the hosts file.

use std::fs::File;
use std::io::Write;

use fastrand::Rng;
use testbed::sidecar::Site;

use super::model::{Model, Records, Source};
use super::{Fault, pause};
use crate::question::address;

pub const FILE: &str = "hosts";
const NAMES: u32 = 40;
/// The first names never change, so nothing excuses a moment without them.
const STEADY_NAMES: u32 = 10;

pub const FAULTS: &[Fault<Hosts>] = &[
    ("hosts: rewrite in place", |hosts, world, rng| {
        let text = hosts.next(&mut world.model(), rng);
        world.server.site.files.write(FILE, text);
        world.settle(Source::Hosts);
    }),
    ("hosts: truncate, then write in two parts", |hosts, world, rng| {
        let text = hosts.next(&mut world.model(), rng);
        let mut file = File::create(world.server.site.files.path(FILE)).expect("truncate");
        for part in <[&str; 2]>::from(text.split_at(rng.usize(..text.len()))) {
            pause(rng, 150);
            file.write_all(part.as_bytes()).expect("write the hosts file");
        }
        drop(file);
        world.settle(Source::Hosts);
    }),
    ("hosts: replace several times", |hosts, world, rng| {
        for _ in 0..rng.u32(1..5) {
            let text = hosts.next(&mut world.model(), rng);
            world.server.site.files.replace(FILE, text);
            pause(rng, 50);
        }
        world.settle(Source::Hosts);
    }),
];

pub struct Hosts {
    records: Records,
    /// Each change draws addresses that were never used before.
    draws: u32,
}

impl Hosts {
    pub fn start(site: &Site, model: &mut Model, rng: &mut Rng) -> Self {
        let records = (0..NAMES).map(|index| (name(index), [address(index, 0)].into())).collect();
        let mut hosts = Self { records, draws: NAMES };
        site.files.write(FILE, hosts.next(model, rng));
        hosts
    }

    /// Adds, changes and removes some names, and gives the file's new text.
    fn next(&mut self, model: &mut Model, rng: &mut Rng) -> String {
        for _ in 0..8 {
            self.draws += 1;
            let addresses = (0..rng.u32(0..=3)).map(|nth| address(self.draws, nth)).collect();
            self.records.insert(name(rng.u32(STEADY_NAMES..NAMES)), addresses);
        }
        model.publish(Source::Hosts, self.records.clone());
        let mut lines = Vec::new();
        for (name, addresses) in &self.records {
            lines.extend(addresses.iter().map(|address| format!("{address}\t{name}\n")));
        }
        rng.shuffle(&mut lines);
        lines.concat()
    }
}

fn name(index: u32) -> String {
    format!("host-{index}.internal.demo.k8s.local")
}
