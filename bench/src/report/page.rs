//! What docs/performance.md shows of a run: the chart and one table.

use std::fs;
use std::io;
use std::path::Path;

use clap::ValueEnum;

use super::{chart, heading, number};
use crate::figures::Percentile::{P50, P99};
use crate::figures::{Figures, Metric, Row, Work};
use crate::measure::SIZES;
use crate::servers::Kind;

const MARKERS: [&str; 2] = ["<!-- figures -->\n", "<!-- end of figures -->\n"];
const NOISY: &str = "noisy";
const ROWS: [(Work, Metric); 17] = [
    (Work::Pod, Metric::Serial(P50)),
    (Work::Pod, Metric::Serial(P99)),
    (Work::Pod, Metric::Paced(P50)),
    (Work::Pod, Metric::TotalCpu),
    (Work::RepeatedNames, Metric::Serial(P50)),
    (Work::NewNames, Metric::Serial(P50)),
    (Work::Local, Metric::Cpu),
    (Work::Cache, Metric::Cpu),
    (Work::Miss, Metric::Cpu),
    (Work::Miss, Metric::PacedCpu),
    (Work::TcpSerial, Metric::Cpu),
    (Work::TcpPipelined, Metric::Cpu),
    (Work::Memory, Metric::Memory),
    (Work::Zone, Metric::Cpu),
    (Work::Zone, Metric::PeakMemory),
    (Work::Start, Metric::Start),
    (Work::Change, Metric::Change),
];

pub fn is_published(work: Work) -> bool {
    ROWS.iter().chain(&chart::PANELS).any(|(shown, _)| *shown == work)
}

/// Replaces what is between the page's markers, and the chart beside the page.
pub fn publish(figures: &Figures, page: &Path) -> io::Result<()> {
    let sections = [
        "![Latency, CPU and memory of each server](chart.svg)\n".into(),
        format!("{}\n", figures.conditions),
        main_figures(figures),
    ];
    replace_between(MARKERS, &sections.join("\n"), page)?;
    fs::write(page.with_file_name("chart.svg"), chart::draw(figures))
}

pub fn replace_between(markers: [&str; 2], new: &str, page: &Path) -> io::Result<()> {
    let ([begin, end], text) = (markers, fs::read_to_string(page)?);
    let parts = text.split_once(begin).zip(text.split_once(end));
    let ((before, _), (_, after)) =
        parts.ok_or_else(|| io::Error::other(format!("the page lacks the lines {markers:?}")))?;
    fs::write(page, format!("{before}{begin}\n{new}\n{end}{after}"))
}

fn main_figures(figures: &Figures) -> String {
    let servers = Kind::value_variants();
    let rows = ROWS.map(|(work, metric)| {
        let cells = servers.iter().map(|&server| {
            let names = SIZES[usize::from(work == Work::Zone)];
            match figures.summary(Row { work, names, server }, metric) {
                None => String::new(),
                Some(summary) if summary.is_noisy() => NOISY.into(),
                Some(summary) => number(summary.value),
            }
        });
        [format!("{}: {}", work.title(), heading(metric))].into_iter().chain(cells).collect()
    });
    table([""].into_iter().chain(servers.iter().map(|server| server.name())).collect(), rows)
}

fn table(header: Vec<&str>, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let head = format!("|{}|\n|---|{}\n", header.join("|"), "--:|".repeat(header.len() - 1));
    rows.into_iter().fold(head, |text, row| format!("{text}|{}|\n", row.join("|")))
}
