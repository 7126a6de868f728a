//! `bench/run faults`: pods with and without sidecar-dns while CoreDNS is in trouble, and a node at every limit.

mod client;
mod limits;
mod queue;
mod replicas;

use std::path::{Path, PathBuf};

use crate::cluster::Cluster;
use crate::report::Findings;

pub const MARKERS: [&str; 2] = ["<!-- faults -->\n", "<!-- end of faults -->\n"];

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// One replica of two hangs
    Hang,
    /// CoreDNS is busy, or names are slow
    Load,
    /// Many pods reach every limit
    Limits,
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_delimiter = ',', default_value = "hang,load,limits")]
    parts: Vec<Part>,
    /// How long each fault lasts, in seconds
    #[arg(long, default_value_t = 25, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// How many pods reach the limits
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u16).range(64..=1024))]
    pods: u16,
    /// Also put the tables into this page, such as docs/performance.md
    #[arg(long, value_name = "PAGE", conflicts_with = "parts")]
    pub publish: Option<PathBuf>,
}

/// It needs namespaces of its own.
pub fn run(options: &Options, sidecar: &Path) -> Findings {
    let mut cluster = Cluster::start(sidecar);
    let notes = format!("CoreDNS {}. Each fault lasts {} s.\n\n", cluster.coredns, options.seconds);
    let mut all = Findings { tables: notes, measures: Vec::new() };
    for part in &options.parts {
        let Findings { tables, measures } = match part {
            Part::Hang => replicas::hung_replica(&mut cluster, options.seconds),
            Part::Load => replicas::load(&cluster, options.seconds),
            Part::Limits => limits::run_at_limits(&cluster, options.pods.into()),
        };
        all.tables += &tables;
        all.measures.extend(measures);
    }
    all
}
