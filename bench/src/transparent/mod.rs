//! `bench/run transparent`: what a pod gains from `--intercept`, and what it pays.

mod client;
mod latency;
mod node;
mod scale;

use std::path::Path;

use node::Node;

use crate::report::{Findings, Measure, Table};

pub const MARKERS: [&str; 2] = ["<!-- transparent -->\n", "<!-- end of transparent -->\n"];

#[derive(clap::Args)]
pub struct Options {
    /// How often each latency is taken, for half a second
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// How long 110 pods ask, in seconds
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: u64,
    /// Also put the tables into this page, such as docs/performance.md
    #[arg(long, value_name = "PAGE")]
    pub publish: Option<std::path::PathBuf>,
}

/// A wrong or missing reply panics.
pub fn run(options: &Options, sidecar: &Path) -> Findings {
    let node = Node::start(sidecar);
    let contenders = latency::lookups(&node, options.rounds);
    let mut table = Table::new(
        &["µs, at 1,000 queries a second"],
        &["A repeated name, p50", "A new name, p50", "A new name, p99"],
    );
    for it in &contenders {
        table.add(&[&it.name], [it.repeated, it.new_median, it.new_tail]);
    }
    let [plain, ours, ..] = &contenders[..] else { unreachable!("both always run") };
    let (packets, first_answer) = (latency::other_packets(&node), scale::first_answer(&node));
    let (crowd, flood) = (scale::crowd(&node, options.seconds), scale::flood(&node));
    let measures = vec![
        Measure::new("A repeated name ÷ no cache", "≤0.1", ours.repeated / plain.repeated),
        Measure::new("A new name, p50 ÷ no cache", "≤1.05", ours.new_median / plain.new_median),
        Measure::new("A new name, p99 ÷ no cache", "≤1.05", ours.new_tail / plain.new_tail),
        Measure::new("A non-DNS packet's time ÷ no cache", "≤1.03", packets),
        Measure::new("110 pods: live entries", "≥20,000", crowd.entries),
        Measure::new(
            "110 pods: repeats within the TTL that the kernel answers, %",
            "≥95",
            crowd.hit_percent,
        ),
        Measure::new("110 pods: memory, including BPF maps, MiB", "≤32", crowd.mebibytes),
        Measure::new("Beside a flood: another pod's entries lost", "0", flood.entries_lost),
        Measure::new("Beside a flood: another pod's queries lost", "0", flood.queries_lost),
        Measure::new(
            "A new pod: time to the server's first answer, slowest of 20, ms",
            "<100",
            first_answer,
        ),
    ];
    Findings { tables: table.to_string(), measures }
}
