//! Figures as Markdown, JSON and a chart.

mod chart;
mod findings;
mod page;
mod targets;

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::Path;

use clap::ValueEnum;
pub use findings::{Findings, Measure, Table};
pub use page::{is_published, publish, replace_between};
use serde_json::{Value, json};

use crate::figures::{Figures, Metric, Row, Work};

/// The tables of the work that was run, and last the targets.
pub fn markdown(figures: &Figures) -> String {
    let mut sections = vec![format!("{}\n", figures.conditions)];
    sections.extend(Work::value_variants().iter().filter_map(|&work| work_table(figures, work)));
    for (title, lines) in [("Skipped", &figures.skipped), ("Failures", &figures.failures)] {
        if !lines.is_empty() {
            sections.push(format!("### {title}\n\n- {}\n", lines.join("\n- ")));
        }
    }
    let targets = targets::judge(figures).into_iter().map(|target| {
        let figure = target.figure.map_or("–".into(), |figure| number(figure.value));
        vec![target.name.clone(), figure, target.bound.to_string(), target.verdict().into()]
    });
    let header = ["Target", "Figure", "Bound", "Result"].map(String::from).into();
    sections.push(format!("### Targets\n\n{}", table(header, targets.collect())));
    sections.join("\n")
}

pub fn save(figures: &Figures, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join("results.md"), markdown(figures))?;
    fs::write(folder.join("results.json"), format!("{:#}\n", json(figures)))?;
    fs::write(folder.join("chart.svg"), chart::draw(figures))
}

fn work_table(figures: &Figures, work: Work) -> Option<String> {
    let rows: Vec<Row> = figures.rows.keys().copied().filter(|row| row.work == work).collect();
    let metrics: BTreeSet<_> = rows.iter().flat_map(|row| figures.rows[row].keys()).collect();
    metrics.first()?;
    let mut header = vec!["Server".to_owned()];
    header.extend(metrics.iter().map(|metric| heading(**metric)));
    let lines = rows.iter().map(|&row| {
        let server = match work {
            Work::Scale => format!("{}, {} names", row.server.name(), number(row.names.into())),
            _ => row.server.name().to_owned(),
        };
        let cells = metrics.iter().map(|&&metric| cell(figures, row, metric));
        [server].into_iter().chain(cells).collect()
    });
    let is_paced = |metric: &&Metric| matches!(metric, Metric::Paced(_) | Metric::LostInReload);
    let pace = match metrics.iter().any(is_paced) {
        true => format!("Paced at {} queries a second.\n\n", number(work.offered_rate().into())),
        false => String::new(),
    };
    Some(format!("### {}\n\n{pace}{}", work.title(), table(header, lines.collect())))
}

fn heading(metric: Metric) -> String {
    match metric.unit() {
        "" => metric.name(),
        unit => format!("{}, {unit}", metric.name()),
    }
}

fn cell(figures: &Figures, row: Row, metric: Metric) -> String {
    let Some(summary) = figures.summary(row, metric) else { return "–".into() };
    if metric.is_total() || metric == Metric::Busy || summary.spread() == 0.0 {
        return number(summary.value);
    }
    format!("{} ±{:.0}%", number(summary.value), summary.spread())
}

/// Three significant digits for fractions; thousands are grouped.
pub fn number(value: f64) -> String {
    match value {
        1000.0.. => {
            let whole = value.round() as u64;
            format!("{},{:03}", number((whole / 1000) as f64), whole % 1000)
        }
        _ if value >= 100.0 || value.fract() == 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        1.0.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

/// Padded, so that it also reads well in a terminal.
fn table(header: Vec<String>, rows: Vec<Vec<String>>) -> String {
    let mut lines = [vec![header], rows].concat();
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..lines[0].len()).filter_map(width).collect();
    let mut rule: Vec<_> = widths.iter().map(|width| "-".repeat(width - 1) + ":").collect();
    rule[0] = "-".repeat(widths[0]);
    lines.insert(1, rule);
    let pad = |(column, (cell, &width)): (usize, (&String, &usize))| match column {
        0 => format!("| {cell:<width$} "),
        _ => format!("| {cell:>width$} "),
    };
    let line = |cells: &Vec<String>| cells.iter().zip(&widths).enumerate().map(pad).collect();
    lines.iter().map(line).map(|line: String| line + "|\n").collect()
}

fn json(figures: &Figures) -> Value {
    let cells = figures.rows.iter().flat_map(|(&row, metrics)| {
        metrics.iter().map(move |(&metric, rounds)| {
            json!({
                "work": row.work.to_possible_value().map(|value| value.get_name().to_owned()),
                "server": row.server.name(),
                "names": row.names,
                "metric": metric.name(),
                "unit": metric.unit(),
                "value": figures.summary(row, metric).map(|summary| summary.value),
                "rounds": rounds,
            })
        })
    });
    let targets = targets::judge(figures).into_iter().map(|target| {
        json!({
            "target": target.name,
            "figure": target.figure.map(|figure| figure.value),
            "bound": target.bound.to_string(),
            "result": target.verdict(),
        })
    });
    json!({
        "conditions": figures.conditions,
        "figures": cells.collect::<Vec<_>>(),
        "targets": targets.collect::<Vec<_>>(),
        "skipped": figures.skipped,
        "failures": figures.failures,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_keep_three_digits() {
        let values = [0.0, 0.04321, 1.154, 29.74, 302.4, 999.7, 1000.0, 1_204_050.4];
        let expected = ["0", "0.043", "1.15", "29.7", "302", "1000", "1,000", "1,204,050"];
        assert_eq!(values.map(super::number), expected);
    }
}
