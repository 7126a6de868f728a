//! `bench/run workload`: whole lookups with a pod's search list, beside no cache and NodeLocal DNSCache.

mod client;
mod mix;
mod play;

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use client::{Library, Programs};
use mix::{BASIC, Deployed, Name, VARIED};
use play::Outcome;
use testbed::process::find_program;

use crate::cluster::outside::Shape;
use crate::cluster::{Cache, Cluster, Node};
use crate::report::{Findings, Measure, Table};
use crate::samples::Samples;

pub const MARKERS: [&str; 2] = ["<!-- workload -->\n", "<!-- end of workload -->\n"];
const NEW_NAMES: usize = 1000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The basic mix with 15 steady pods
    Small,
    /// The basic mix with 60
    Large,
    /// The varied mix with 40
    Varied,
    /// Outside names that never repeat
    NewNames,
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_delimiter = ',', default_value = "small,large,varied,new-names")]
    parts: Vec<Part>,
    /// How long a mix runs before it counts, in seconds
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(0..=600))]
    warm_up: u64,
    /// How long it then counts, in seconds
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(4..=600))]
    seconds: u64,
    /// Chooses the pods' names and periods
    #[arg(long, default_value_t = 53)]
    seed: u64,
    /// Have each CoreDNS log its queries, which slows it, and save the logs here
    #[arg(long, value_name = "FOLDER", conflicts_with = "publish")]
    query_logs: Option<PathBuf>,
    /// Also put the tables into this page, such as docs/performance.md
    #[arg(long, value_name = "PAGE", conflicts_with = "parts")]
    pub publish: Option<PathBuf>,
}

/// It needs namespaces of its own.
pub fn run(options: &Options, sidecar: &Path) -> Findings {
    let widest = if options.parts.contains(&Part::Varied) { &VARIED } else { &BASIC };
    let programs = Programs::build(widest.libraries);
    let mut cluster = Cluster::start(sidecar);
    cluster.logs_queries = options.query_logs.is_some();
    let mut notes = format!(
        "CoreDNS {}. Counted for {} s, after a warm-up of {} s. Times are in µs.\n\n",
        cluster.coredns, options.seconds, options.warm_up
    );
    let mut caches = vec![Cache::None, Cache::NodeLocal, Cache::Ours];
    if find_program("node-cache").is_none() {
        caches.retain(|it| *it != Cache::NodeLocal);
        notes += "NodeLocal DNSCache is left out, because `node-cache` is not on PATH.\n\n";
    }
    let [basic, varied] = [&BASIC, &VARIED].map(|mix| mix.deploy(&cluster));
    let nodes = Vec::from_iter(options.parts.iter().map(|&part| {
        let shortcut_off = (part == Part::Small).then_some(&Cache::OursWithoutShortcut);
        let observing = (part != Part::NewNames).then_some(&Cache::OursObserving);
        let all = caches.iter().chain(shortcut_off).chain(observing);
        Vec::from_iter(all.map(|&it| Node::start(&cluster, it)))
    }));
    nodes.iter().flatten().for_each(Node::wait_for_shortcut);

    let (lab, mut report) = (Lab { options, programs }, Report::default());
    for (&part, nodes) in options.parts.iter().zip(nodes) {
        let (title, mix, pods) = match part {
            Part::Small => ("Basic, 15 pods", &basic, 15),
            Part::Large => ("Basic, 60 pods", &basic, 60),
            Part::Varied => ("Varied, 40 pods", &varied, 40),
            Part::NewNames => {
                report.add_new_names(&caches, &lab.new_names(&nodes));
                continue;
            }
        };
        report.add_mix(title, part != Part::Varied, &lab.play(title, mix, pods, &nodes));
    }
    let Report { mixes, new_names, mut measures, wrong, lag } = report;
    measures.push(Measure::new("Lookups that failed or gave wrong addresses", "0", wrong as f64));
    measures.push(Measure::new(
        "Longest lag behind the schedule, ms",
        "<1,000",
        lag.as_secs_f64() * 1e3,
    ));
    Findings { tables: format!("{notes}{mixes}{new_names}"), measures }
}

struct Lab<'a> {
    options: &'a Options,
    programs: Programs,
}

impl Lab<'_> {
    fn play(&self, title: &str, mix: &Deployed, pods: usize, nodes: &[Node]) -> Vec<Outcome> {
        eprintln!("{title}");
        let Options { warm_up, seconds, seed, .. } = *self.options;
        let counted = Duration::from_secs(warm_up)..Duration::from_secs(warm_up + seconds);
        let schedule = mix.schedule(pods, counted.end, seed);
        let outcomes = play::play(nodes, &self.programs, &schedule, &counted);
        if let Some(folder) = &self.options.query_logs {
            fs::create_dir_all(folder).expect("make the folder for query logs");
            for node in nodes {
                let path = folder.join(format!("{title}, {}.log", node.cache.name()));
                fs::write(path, node.replicas[0].process.log()).expect("save a query log");
            }
        }
        outcomes
    }

    /// One pod on each node. They take turns, with a pause in which the CPU goes idle.
    fn new_names(&self, nodes: &[Node]) -> Vec<Samples> {
        eprintln!("New outside names");
        let namespace = BASIC.namespace(0);
        let pods = Vec::from_iter(nodes.iter().flat_map(|node| node.add_pods([&*namespace])));
        let mut clients = Vec::from_iter(
            pods.iter().map(|pod| self.programs.start(Library::Glibc, &pod.inside, &namespace)),
        );
        let mut times = vec![Vec::new(); nodes.len()];
        for index in 0..NEW_NAMES {
            let name = Name::outside(Shape::Plain, index, "example.com");
            for turn in (index..index + nodes.len()).map(|it| it % nodes.len()) {
                sleep(Duration::from_millis(4));
                let lookup = clients[turn].look_up(&name);
                assert!(lookup.is_right, "a wrong lookup with {}", nodes[turn].cache.name());
                times[turn].push(lookup.time);
            }
        }
        times.into_iter().map(Samples::from_iter).collect()
    }
}

struct Report {
    mixes: Table,
    new_names: Table,
    measures: Vec<Measure>,
    wrong: usize,
    lag: Duration,
}

impl Default for Report {
    fn default() -> Self {
        Self {
            mixes: Table::new(
                &["Mix", "Cache"],
                &["Queries at CoreDNS", "Steady pods, p50", "Steady pods, p90", "Jobs, p50"],
            ),
            new_names: Table::new(&["A new outside name"], &["p50", "p90"]),
            measures: Vec::new(),
            wrong: 0,
            lag: Duration::ZERO,
        }
    }
}

impl Report {
    fn add_mix(&mut self, title: &str, has_targets: bool, outcomes: &[Outcome]) {
        let figures = |it: &Outcome| {
            let [median, tail] = [0.5, 0.9].map(|share| it.steady.microseconds(share));
            [it.queries_at_coredns, median, tail, it.jobs.microseconds(0.5)]
        };
        for it in outcomes {
            self.mixes.add(&[title, it.cache.name()], figures(it));
            self.wrong += it.wrong;
            self.lag = self.lag.max(it.lag);
        }
        let outcome = |cache| outcomes.iter().find(|it| it.cache == cache);
        if let Some((on, observing)) = outcome(Cache::Ours).zip(outcome(Cache::OursObserving)) {
            let saved = observing.queries_at_coredns - on.queries_at_coredns;
            let name = format!("{title}: error of the forecast of saved queries, %");
            let error = 100.0 * (observing.forecast / saved - 1.0).abs();
            self.measures.push(Measure::new(name, "≤10", error));
        }
        let with = |cache| outcome(cache).map(figures);
        let (Some(ours), Some(theirs)) = (with(Cache::Ours), with(Cache::NodeLocal)) else {
            return;
        };
        let mut compare = |what: &str, target, ratio| {
            let name = format!("{title}: {what} ÷ NodeLocal DNSCache");
            self.measures.push(Measure::new(name, if has_targets { target } else { "" }, ratio));
        };
        compare("queries at CoreDNS", "≤0.5", ours[0] / theirs[0]);
        compare("steady pods' p50", "≤0.35", ours[1] / theirs[1]);
        compare("steady pods' p90", "≤0.5", ours[2] / theirs[2]);
        compare("Jobs' p50", "≤0.7", ours[3] / theirs[3]);
        if let Some([queries, ..]) = with(Cache::OursWithoutShortcut) {
            compare("queries at CoreDNS with the shortcut off", "≤1.1", queries / theirs[0]);
        }
    }

    fn add_new_names(&mut self, caches: &[Cache], times: &[Samples]) {
        for (cache, times) in caches.iter().zip(times) {
            self.new_names.add(&[cache.name()], [0.5, 0.9].map(|it| times.microseconds(it)));
        }
        let [plain, .., ours] = times else { unreachable!("both always run") };
        let ratio = ours.microseconds(0.5) / plain.microseconds(0.5);
        self.measures.push(Measure::new("A new outside name, p50 ÷ no cache", "≤0.6", ratio));
    }
}
