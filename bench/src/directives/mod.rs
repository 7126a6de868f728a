//! `bench/run directives`: what each directive costs beside CoreDNS with the same Corefile.

mod cases;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cases::{Answers, CASES, Plan};
use clap::builder::PossibleValuesParser;
use testbed::pki::Authority;
use testbed::process::{Process, command};
use testbed::scratch::Scratch;
use testbed::wait::wait_until;
use testbed::{dns, tls_front};

use crate::load::{Client, Mix, Pace, lasting};
use crate::measure::{WARM_UP, WINDOW, microseconds_each, take_load_core};
use crate::question::{Expected, NOERROR};
use crate::report::{Findings, Measure, Table};
use crate::responder::Upstream;
use crate::servers::{Kind, NAMES, Setup, free_address};
use crate::usage;

pub const MARKERS: [&str; 2] = ["<!-- directives -->\n", "<!-- end of directives -->\n"];
/// Each case runs at its usual size, and at this multiple.
const LARGE: u32 = 10;
const WARM_UP_STEPS: usize = 16;
const MAX_UPSTREAMS: u32 = LARGE;

#[derive(clap::Args)]
pub struct Options {
    /// Which cases to run [default: all]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(CASES.iter().map(|it| it.name)))]
    cases: Vec<String>,
    /// How often each figure is taken
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The length of one round, in milliseconds
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u64).range(10..=60_000))]
    round_ms: u64,
    /// Also put the table into this page, such as docs/performance.md
    #[arg(long, value_name = "PAGE")]
    pub publish: Option<PathBuf>,
}

/// It needs namespaces of its own. A wrong reply ends the run.
pub fn run(options: &Options, binary: &Path) -> Findings {
    let coredns = Kind::Coredns.program(binary).expect("CoreDNS is not installed");
    let lab = Lab { options, server_core: take_load_core(), upstreams: Upstreams::start() };
    let headings =
        ["N", "CPU, µs", "CoreDNS's CPU, µs", "CPU ÷ CoreDNS", "Memory, MiB", "Memory ÷ CoreDNS"];
    let (mut table, mut all) = (Table::new(&["Corefile"], &headings), Vec::new());
    let is_chosen =
        |name: &str| options.cases.is_empty() || options.cases.iter().any(|it| it == name);
    for case in CASES.iter().filter(|case| is_chosen(case.name)) {
        for (title, size) in [(case.title, case.size), ("", case.size * LARGE)] {
            let it = lab.compare(&(case.plan)(size), binary, &coredns);
            eprintln!("{} at {size}: {:.2} of CoreDNS's CPU", case.name, it.cpu_ratio);
            let [ours, theirs] = it.cpu;
            table.add(&[title], [size.into(), ours, theirs, it.cpu_ratio, it.mib, it.memory_ratio]);
            all.push(it);
        }
    }
    let worst = |figure: fn(&Comparison) -> f64| all.iter().map(figure).fold(0.0, f64::max);
    let total = |count: fn(&Comparison) -> u64| all.iter().map(count).sum::<u64>() as f64;
    let measures = vec![
        Measure::new("CPU per query ÷ CoreDNS, worst case", "≤0.4", worst(|it| it.cpu_ratio)),
        Measure::new("Memory ÷ CoreDNS, worst case", "≤0.2", worst(|it| it.memory_ratio)),
        Measure::new("Queries that sidecar-dns did not answer", "0", total(|it| it.lost)),
        Measure::new("Queries missing from its log", "0", total(|it| it.unlogged)),
    ];
    let version = Kind::Coredns.version(&coredns).unwrap_or_default();
    let Options { rounds, round_ms, .. } = options;
    let tables = format!("CoreDNS {version}. Rounds: {rounds} of {round_ms} ms.\n\n{table}");
    Findings { tables, measures }
}

struct Lab<'a> {
    options: &'a Options,
    server_core: usize,
    upstreams: Upstreams,
}

struct Comparison {
    /// In microseconds a query, of sidecar-dns and of CoreDNS.
    cpu: [f64; 2],
    /// The median of each round's ratio, since a shared machine changes speed between rounds.
    cpu_ratio: f64,
    mib: f64,
    memory_ratio: f64,
    lost: u64,
    unlogged: u64,
}

impl Lab<'_> {
    fn compare(&self, plan: &Plan, sidecar: &Path, coredns: &Path) -> Comparison {
        let mut servers =
            [self.start(Kind::Sidecar, sidecar, plan), self.start(Kind::Coredns, coredns, plan)];
        let warm_up = match plan.mix {
            Mix::Unique => WARM_UP,
            Mix::Remote(names) | Mix::Translated(names) => names.into(),
            _ => NAMES.into(),
        };
        for server in &mut servers {
            // In steps, since a hundred TLS handshakes at once could outlast a query's time.
            for window in (1..=WARM_UP_STEPS).map(|step| WINDOW * step / WARM_UP_STEPS) {
                server.ask(window, |sent| sent >= warm_up.div_ceil(WARM_UP_STEPS as u64));
            }
        }
        let length = Duration::from_millis(self.options.round_ms);
        let round = |server: &mut Server| {
            let (cpu, forwarded) = (usage::cpu(server.process.pid()), self.upstreams.queries());
            let answered = server.ask(WINDOW, lasting(length));
            let forwarded = self.upstreams.queries() - forwarded;
            let is_as_intended = match plan.mix {
                Mix::Unique => forwarded >= answered,
                // CoreDNS's cache is in shards, and a full one evicts before the cache is full.
                _ => forwarded <= 10 + answered / 50,
            };
            let name = server.kind.name();
            assert!(is_as_intended, "{name} forwarded {forwarded} queries to answer {answered}");
            microseconds_each(usage::cpu(server.process.pid()) - cpu, answered)
        };
        let rounds =
            Vec::from_iter((0..self.options.rounds).map(|_| servers.each_mut().map(round)));
        let median = |figure: fn(&[f64; 2]) -> f64| {
            let mut figures = Vec::from_iter(rounds.iter().map(figure));
            figures.sort_by(f64::total_cmp);
            figures[figures.len() / 2]
        };
        let [mib, coredns_mib] = servers.each_ref().map(|it| usage::resident_mib(it.process.pid()));
        let [ours, _] = &servers;
        Comparison {
            cpu: [median(|it| it[0]), median(|it| it[1])],
            cpu_ratio: median(|[ours, theirs]| ours / theirs),
            mib,
            memory_ratio: mib / coredns_mib,
            lost: ours.lost,
            unlogged: if plan.logs_queries { ours.unlogged() } else { 0 },
        }
    }

    fn start(&self, kind: Kind, program: &Path, plan: &Plan) -> Server {
        let (files, address) = (Scratch::default(), free_address());
        let names = Setup { names: plan.local_names, ..Setup::new(self.upstreams.udp[0].address) };
        files.write("hosts", names.hosts());
        files.write("zone", names.zone());
        files.write("ca.pem", &self.upstreams.authority);
        let directives = self.upstreams.fill_in(&plan.directives, plan.upstreams as usize);
        let (ip, port, metrics) = (address.ip(), address.port(), free_address());
        let block = |zone| {
            format!("{zone}:{port} {{\nbind {ip}\nerrors\nprometheus {metrics}\n{directives}\n}}\n")
        };
        let zones = plan.zones.iter().map(String::as_str).chain(["."]);
        files.write("Corefile", String::from_iter(zones.map(block)));

        let mut pinned = command("taskset");
        pinned.current_dir(files.root()).args(["-c", &self.server_core.to_string()]).arg(program);
        pinned.args(["-conf", "Corefile"]);
        if kind == Kind::Sidecar {
            pinned.args(["--control", "control.sock"]);
        }
        let process = Process::spawn(&mut pinned);
        wait_until(&format!("{} to answer", kind.name()), || dns::is_answering(address));
        let constant = plan.answers == Answers::Constant;
        let addresses_a_name = if constant { 1 } else { names.addresses_a_name };
        let expected = Expected { addresses_a_name, constant, local_denial: NOERROR };
        let client = Client::new(address, plan.mix, expected);
        Server { kind, process, client, answered: 0, lost: 0, _files: files }
    }
}

struct Server {
    kind: Kind,
    process: Process,
    client: Client,
    answered: u64,
    lost: u64,
    _files: Scratch,
}

impl Server {
    /// Gives the number of replies, all of which were right.
    fn ask(&mut self, window: usize, is_over: impl Fn(u64) -> bool) -> u64 {
        let (outcome, name) = (self.client.udp(Pace::InFlight(window), is_over), self.kind.name());
        assert_eq!(outcome.first_fault, None, "{name} gave a wrong reply");
        assert!(outcome.answered() > 0, "{name} answered nothing");
        self.answered += outcome.answered();
        self.lost += outcome.lost();
        outcome.answered()
    }

    /// A server that dropped log lines would seem cheaper than it is.
    fn unlogged(&self) -> u64 {
        self.process.wait_until_idle();
        self.answered.saturating_sub(self.process.log().matches(" \"A IN api-").count() as u64)
    }
}

struct Upstreams {
    udp: Vec<Upstream>,
    tcp: Vec<SocketAddr>,
    tls: Vec<SocketAddr>,
    /// The certificate that vouches for those with TLS.
    authority: String,
}

impl Upstreams {
    fn start() -> Self {
        let authority = Authority::default();
        let identity = authority.server(&["upstream.example"]);
        let udp = Vec::from_iter((0..MAX_UPSTREAMS).map(|_| Upstream::start()));
        let tcp = Vec::from_iter(udp.iter().map(Upstream::listen_on_tcp));
        let tls = tcp.iter().map(|&it| tls_front::start(it, &identity, Duration::ZERO)).collect();
        Self { udp, tcp, tls, authority: authority.certificate() }
    }

    fn queries(&self) -> u64 {
        self.udp.iter().map(Upstream::queries).sum()
    }

    fn fill_in(&self, directives: &str, count: usize) -> String {
        let list = |scheme: &str, all: &[SocketAddr]| {
            String::from_iter(all[..count].iter().map(|address| format!("{scheme}{address} ")))
        };
        let udp = Vec::from_iter(self.udp.iter().map(|it| it.address));
        directives
            .replace("$UDP", &list("", &udp))
            .replace("$TCP", &list("", &self.tcp))
            .replace("$TLS", &list("tls://", &self.tls))
    }
}
