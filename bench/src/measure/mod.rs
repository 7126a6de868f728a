//! Runs the chosen work on the chosen servers.

mod abuse;
mod churn;
mod footprint;
mod neighbour;
mod pod;
mod queries;
mod reaction;
mod scale;
mod watch;
mod zone;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::ValueEnum;
pub(crate) use queries::{WARM_UP, WINDOW, microseconds_each};
use rustix::thread::{CpuSet, sched_getaffinity};
pub use scale::SIZES;

use crate::figures::{Figures, Metric, Row, Work};
use crate::load::Outcome;
use crate::responder::Upstream;
use crate::servers::{Kind, NAMES, Server, Setup, pin};

/// Rest and floods last this many rounds.
const LONG: u32 = 40;
const FLOOD_RATE: u32 = 20_000;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    work: Vec<Work>,
    /// Which servers to run [default: all]
    #[arg(long, value_delimiter = ',')]
    servers: Vec<Kind>,
    /// How often each figure is taken
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The length of one round, in milliseconds
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u64).range(10..=60_000))]
    round_ms: u64,
}

/// What every measurement shares.
struct Lab {
    rounds: u32,
    round: Duration,
    programs: Vec<(Kind, PathBuf)>,
    server_core: usize,
    upstream: Upstream,
    /// The work in hand, which figures and problems are filed under.
    work: Work,
    figures: Figures,
}

/// With `is_for_the_manual`, the work that the manual does not show is left out.
pub fn run(options: &Options, is_for_the_manual: bool, sidecar: &Path) -> Figures {
    let mut figures = Figures::default();
    let mut programs = Vec::new();
    for kind in chosen(&options.servers) {
        match kind.program(sidecar) {
            Some(program) => programs.push((kind, program)),
            None => figures.skip(format!("{} is not installed", kind.name())),
        }
    }
    figures.conditions = conditions(options, &programs);
    let server_core = take_load_core();
    // A connection a query would use up the ports. The setting belongs to our network namespace.
    std::fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "1000").expect("limit TIME_WAIT");

    let (rounds, round) = (options.rounds, Duration::from_millis(options.round_ms));
    let (upstream, work) = (Upstream::start(), Work::Local);
    let mut lab = Lab { rounds, round, programs, server_core, upstream, work, figures };
    let (mut works, start) = (chosen(&options.work), Instant::now());
    works.retain(|&work| !is_for_the_manual || crate::report::is_published(work));
    for (done, &work) in works.iter().enumerate() {
        eprintln!(
            "[{}/{}, {} s] {}",
            done + 1,
            works.len(),
            start.elapsed().as_secs(),
            work.title()
        );
        lab.work = work;
        lab.attempt(Lab::measure);
    }
    lab.figures
}

fn chosen<T: ValueEnum + PartialEq>(choice: &[T]) -> Vec<T> {
    let all = T::value_variants().iter();
    all.filter(|item| choice.is_empty() || choice.contains(item)).cloned().collect()
}

/// Moves this thread, and all that it starts, to one core. Gives another for the servers.
pub(crate) fn take_load_core() -> usize {
    let allowed = sched_getaffinity(None).expect("read the CPU affinity");
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let (load, server) =
        cores.next().zip(cores.next_back()).expect("the benchmark needs two cores");
    pin(None, load).expect("set the CPU affinity");
    server
}

fn conditions(options: &Options, programs: &[(Kind, PathBuf)]) -> String {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let versions: Vec<_> = programs
        .iter()
        .filter_map(|(kind, program)| Some(format!("{} {}", kind.name(), kind.version(program)?)))
        .collect();
    format!(
        "{}, {} cores{}, Linux {}. Rounds: {} of {} ms. {}.",
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        std::thread::available_parallelism().map_or(1, usize::from),
        if cpuinfo.contains(" hypervisor") { " of a virtual machine" } else { "" },
        rustix::system::uname().release().to_string_lossy(),
        options.rounds,
        options.round_ms,
        versions.join(", "),
    )
}

impl Lab {
    fn measure(&mut self) {
        match self.work {
            Work::Dnsperf => queries::dnsperf(self),
            Work::Pod => pod::lookups(self),
            Work::RepeatedNames | Work::NewNames => pod::getaddrinfo(self),
            Work::OtherPackets => pod::other_packets(self),
            Work::Memory => footprint::memory(self),
            Work::Idle => footprint::idle(self),
            Work::Flood => footprint::flood(self),
            Work::Neighbour => neighbour::run(self, 1_500),
            Work::NeighbourFlood => neighbour::run(self, FLOOD_RATE),
            Work::Abuse => abuse::run(self),
            Work::Start => reaction::start(self),
            Work::Change => reaction::change(self),
            Work::Watch => watch::run(self),
            Work::Churn => churn::run(self),
            Work::Scale => scale::run(self),
            Work::Zone => zone::run(self),
            _ => queries::run(self),
        }
    }

    /// A failure costs one figure, and not the run.
    fn attempt<T>(&mut self, step: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let result = crate::catch(|| step(self));
        result.map_err(|text| self.figures.fail(format!("{}: {text}", self.work.title()))).ok()
    }

    fn setup(&self) -> Setup {
        Setup::new(self.upstream.address)
    }

    /// Starts those of the chosen servers that can do the work, one after the other.
    fn start(&mut self, setup: &Setup, is_able: impl Fn(Kind) -> bool) -> Vec<Server> {
        let is_able = |kind| match kind {
            Kind::Kernel => setup.is_for_pods && is_able(kind),
            Kind::Relay => self.work == Work::Miss,
            _ => is_able(kind),
        };
        let able = Vec::from_iter(self.programs.iter().filter(|it| is_able(it.0)).cloned());
        able.into_iter()
            .filter_map(|(kind, program)| {
                self.attempt(|lab| Server::start(kind, &program, lab.server_core, setup))
            })
            .collect()
    }

    /// Whether the programs that the work in hand needs are there. Reports any that is not.
    fn has(&mut self, programs: &[&str]) -> bool {
        let missing = programs.iter().find(|name| testbed::process::find_program(name).is_none());
        if let Some(name) = missing {
            self.figures.skip(format!("{}: {name} is not installed", self.work.title()));
        }
        missing.is_none()
    }

    /// For figures that take seconds a round.
    fn few_rounds(&self) -> u32 {
        self.rounds.min(3)
    }

    /// Every index below `count` once a round, with another one first in each round.
    fn turns(&self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let rounds = self.rounds as usize;
        (0..rounds).flat_map(move |round| {
            eprint!(
                "    round {} of {rounds}{}",
                round + 1,
                if round + 1 < rounds { "\r" } else { "\n" }
            );
            (0..count).map(move |turn| (turn + round) % count)
        })
    }

    fn record(&mut self, server: &Server, metric: Metric, value: f64) {
        let row = Row { work: self.work, names: server.setup.names, server: server.kind };
        self.figures.add(row, metric, value);
    }

    fn fail(&mut self, server: &Server, what: &str) {
        self.figures.fail(format!("{}: {} {what}", self.work.title(), server.kind.name()));
    }

    /// Fails the run on a wrong reply, or on none at all.
    fn verify(&mut self, server: &Server, outcome: &Outcome) {
        if let Some(fault) = &outcome.first_fault {
            self.fail(server, &format!("gave {} wrong replies, first {fault}", outcome.wrong));
        } else if outcome.answered() == 0 {
            self.fail(server, "answered nothing");
        }
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
