//! Every fault at once, under load, with each reply held against a model.
//!
//! One server lives through the whole run, so that its growth can be judged. Four threads harass it,
//! each from a deck of faults: `hosts`, `corefile`, `kube` and `upstreams`. They tell the `model`
//! what they change, and `traffic` asks the model about every reply.

mod corefile;
mod growth;
mod hosts;
mod journal;
mod kube;
mod model;
mod traffic;
mod upstreams;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use testbed::dns::{self, RecordType};
use testbed::sidecar::{Sidecar, Site};

use self::journal::Journal;
use self::model::{Model, Records, Source};

/// The watch's longest backoff, several times over. Speed is for the benchmark to judge.
const SETTLE_LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// In seconds. The run goes on until every fault has struck at least once
    #[arg(long, default_value_t = 900, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub duration: u64,
    /// Fixes the faults' order and data, though not how they interleave [default: random]
    #[arg(long)]
    pub seed: Option<u64>,
}

struct World {
    server: Sidecar,
    model: Mutex<Model>,
    journal: Journal,
    end: Instant,
}

/// What it is called in the journal, and how to cause it and see the server through it.
type Fault<Actor> = (&'static str, fn(&mut Actor, &World, &mut Rng));

/// Gives an account of the run: an error if anything was violated. It needs namespaces of its own.
pub fn run(options: &Options, binary: &Path) -> Result<String, String> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    eprintln!("Soaking for {} s with --seed {seed}", options.duration);
    testbed::process::raise_descriptor_limit();
    let (mut rng, mut model, site) = (Rng::with_seed(seed), Model::default(), Site::new(binary));
    let mut upstreams = upstreams::Upstreams::start();
    let mut kube = kube::Kube::start(&site, &mut model, &mut rng);
    let mut hosts = hosts::Hosts::start(&site, &mut model, &mut rng);
    let mut corefile = corefile::Corefile::new(upstreams.addresses(), kube.directive());
    let server = site.start(&corefile.next(&mut model, &mut rng));

    let end = Instant::now() + Duration::from_secs(options.duration);
    let world = &World { server, model: Mutex::new(model), journal: Journal::start(), end };
    world.journal.guard("the start", || Source::ALL.into_iter().for_each(|one| world.settle(one)));
    // Tables keep the capacity that a flood gave them, which is no leak.
    world.journal.guard("the first flood", || upstreams.flood(world, || {}));

    let is_over = &AtomicBool::new(false);
    let [for_hosts, for_corefile, for_kube, for_upstreams, for_udp, for_tcp] =
        [(); 6].map(|()| rng.fork());
    let samples = scope(|scope| {
        scope.spawn(|| world.journal.guard("UDP", || traffic::udp(world, for_udp, is_over)));
        scope.spawn(|| world.journal.guard("TCP", || traffic::tcp(world, for_tcp, is_over)));
        let actors = [
            scope.spawn(|| world.play(&mut hosts, hosts::FAULTS, for_hosts)),
            scope.spawn(|| world.play(&mut corefile, corefile::FAULTS, for_corefile)),
            scope.spawn(|| world.play(&mut kube, kube::FAULTS, for_kube)),
            scope.spawn(|| world.play(&mut upstreams, upstreams::FAULTS, for_upstreams)),
        ];
        let samples = growth::watch(world, || actors.iter().all(|actor| actor.is_finished()));
        is_over.store(true, Ordering::Relaxed);
        samples
    });
    let growth = growth::judge(&samples, &world.journal);
    world.journal.account(seed, &growth, &world.server.process.log())
}

impl World {
    fn model(&self) -> MutexGuard<'_, Model> {
        self.model.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Deals the shuffled deck until time is up, and at least once.
    fn play<Actor>(&self, actor: &mut Actor, deck: &[Fault<Actor>], mut rng: Rng) {
        let mut deck = deck.to_vec();
        for dealt in 0.. {
            if self.journal.has_violations() || (dealt >= deck.len() && Instant::now() > self.end) {
                break;
            }
            let place = dealt % deck.len();
            if place == 0 {
                rng.shuffle(&mut deck);
            }
            let (name, fault) = deck[place];
            self.journal.fault(name);
            self.journal.guard(name, || fault(actor, self, &mut rng));
            pause(&mut rng, 1000);
        }
    }

    /// Waits until a source's latest version is served. From then on no older one may be.
    fn settle(&self, source: Source) {
        let latest = self.model().latest(source).clone();
        await_records(self.server.site.dns, &latest);
        self.model().settle(source);
    }
}

fn await_records(server: SocketAddr, records: &Records) {
    let start = Instant::now();
    for (name, expected) in records {
        loop {
            let found = model::addresses(&dns::udp(server, &dns::query(name, RecordType::A)));
            if found == *expected {
                break;
            }
            assert!(
                start.elapsed() < SETTLE_LIMIT,
                "after {SETTLE_LIMIT:?}, {name} is {found:?} and not {expected:?}"
            );
            sleep(Duration::from_millis(20));
        }
    }
}

fn pause(rng: &mut Rng, most_milliseconds: u64) {
    sleep(Duration::from_millis(rng.u64(..most_milliseconds)));
}
