//! `sidecar-dns top`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::{Args, value_parser};

use super::pods::ClientFilter;
use super::remote::{Remote, parse_span};
use super::table::{latency, paragraphs, share, table};
use super::{Error, Output, print};
use crate::admin::report::{Figures, Filter, TopReport, Watch};
use crate::logging::Escaped;

const DEFAULT_SPAN: Duration = Duration::from_secs(5);
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub(super) struct Top {
    /// Watch for this long, and print once [default: 5, or refresh on a terminal]
    #[arg(long = "for", value_name = "SECONDS", value_parser = parse_span)]
    span: Option<Duration>,
    /// The most rows in each table
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u16).range(1..=500))]
    rows: u16,
    #[command(flatten)]
    clients: ClientFilter,
    #[command(flatten)]
    server: Remote,
}

impl Top {
    pub fn run(self) -> Result<Output, Error> {
        let repeats = self.span.is_none() && !self.server.json && io::stdout().is_terminal();
        let span = self.span.unwrap_or(if repeats { REFRESH_INTERVAL } else { DEFAULT_SPAN });
        let mut pods = self.clients.names();
        let filter = Filter { clients: self.clients.addresses(&self.server)?, ..Filter::default() };
        let reports =
            self.server.watch(Watch::Top { filter, span, repeats, rows: self.rows.into() })?;
        if repeats {
            print(&format!("{CLEAR_SCREEN}watching...\n"))?;
        }
        for report in reports {
            let mut report: TopReport = report?;
            report
                .clients
                .iter_mut()
                .for_each(|row| row.pod = row.client.and_then(|it| pods.of(it)));
            let text = match repeats {
                true => CLEAR_SCREEN.to_owned() + &show(&report, rows_that_fit(&report)),
                false => self.server.render(&report, |it| show(it, usize::MAX))?.text,
            };
            if !print(&text)? {
                break;
            }
        }
        Ok(String::new().into())
    }
}

/// How many rows of each table fit on the terminal, after its heading and a blank line.
fn rows_that_fit(report: &TopReport) -> usize {
    match rustix::termios::tcgetwinsize(io::stdout()).map(|size| usize::from(size.ws_row)) {
        Ok(height @ 1..) => {
            let room = height.saturating_sub(show_total(report).lines().count() + 1);
            (room / (4 + usize::from(!report.floods.is_empty()))).saturating_sub(2).max(1)
        }
        _ => usize::MAX,
    }
}

pub(super) fn show(report: &TopReport, rows: usize) -> String {
    let lists = [
        ("CLIENT", &report.clients),
        ("NAME", &report.names),
        ("NEW NAMES", &report.floods),
        ("FAILING NAME", &report.failing),
        ("SLOWEST NAME", &report.slowest),
    ];
    let tables = lists.iter().map(|(head, list)| show_rows(head, &list[..rows.min(list.len())]));
    paragraphs([show_total(report)].into_iter().chain(tables))
}

fn show_total(report: &TopReport) -> String {
    let TopReport { seconds, total, .. } = report;
    let mut text = match total.queries {
        0 => format!("no queries in {seconds:.1} s\n"),
        queries => format!(
            "{queries} queries in {seconds:.1} s: {:.1}/s, {} cached, {} NXDOMAIN, {} errors, mean {}\n",
            total.per_second,
            share(total.cached, queries),
            total.nxdomain,
            total.errors,
            latency(total.mean_ms)
        ),
    };
    for (count, fate) in [
        (report.dropped, "more came too fast, and were dropped"),
        (report.untracked_by_client, "are in no client's row, because there were too many clients"),
        (report.untracked_by_name, "are in no name's row, because there were too many names"),
    ] {
        if count > 0 {
            text += &format!("{count} {fate}\n");
        }
    }
    text.extend(report.unseen.iter().map(|it| format!("{}\n", Escaped(it))));
    text
}

/// The key comes last, so that a long name moves no other column.
fn show_rows(head: &str, rows: &[Figures]) -> String {
    let row = |it: &Figures| {
        [
            it.queries.to_string(),
            format!("{:.1}/s", it.per_second),
            share(it.cached, it.queries),
            it.nxdomain.to_string(),
            it.errors.to_string(),
            latency(it.mean_ms),
            latency(it.max_ms),
            match (it.client, &it.pod) {
                (Some(client), Some(pod)) => format!("{client} {pod}"),
                (client, _) => {
                    client.map(|it| it.to_string()).or(it.name.clone()).unwrap_or_default()
                }
            },
        ]
    };
    table(
        ["QUERIES", "RATE", "CACHED", "NXDOMAIN", "ERRORS", "MEAN", "MAX", head],
        rows.iter().map(row),
    )
}
