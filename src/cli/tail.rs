//! `sidecar-dns tail`.

use std::time::Duration;

use clap::Args;

use super::pods::ClientFilter;
use super::remote::{Remote, parse_span};
use super::table::latency;
use super::{Error, Output, print};
use crate::admin::report::{Filter, QueryReport, TailLine, Watch};
use crate::corefile::go_duration;
use crate::logging::Escaped;
use crate::wire::{Name, Rcode};

#[derive(Args)]
pub(super) struct Tail {
    #[command(flatten)]
    clients: ClientFilter,
    /// Only this name and those below it
    #[arg(long, value_name = "ZONE", value_parser = Name::from_escaped)]
    name: Option<Name>,
    /// Only replies with this code, such as SERVFAIL
    #[arg(long, value_name = "CODE")]
    rcode: Option<Rcode>,
    /// Only replies that took longer than this, such as 100ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slower_than: Option<Duration>,
    /// Show the records of each reply
    #[arg(long)]
    answers: bool,
    /// Stop after this long
    #[arg(long = "for", value_name = "SECONDS", value_parser = parse_span)]
    span: Option<Duration>,
    #[command(flatten)]
    server: Remote,
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    go_duration(text).ok_or("expected a duration with its unit, such as 100ms or 1s")
}

impl Tail {
    pub fn run(self) -> Result<Output, Error> {
        let mut pods = self.clients.names();
        let width = if pods.is_empty() { 15 } else { 40 };
        let filter = Filter {
            clients: self.clients.addresses(&self.server)?,
            wants_answers: self.answers,
            zone: self.name,
            rcode: self.rcode.map(|rcode| rcode.0),
            slower_than: self.slower_than,
        };
        let lines = self.server.watch(Watch::Tail { filter, span: self.span })?;
        let is_json = self.server.json;
        if !is_json {
            print(&columns(
                width,
                ["TIME", "CLIENT", "VIA", "RCODE", "SOURCE", "UPSTREAM", "TOOK", "TYPE", "NAME"],
            ))?;
        }
        for line in lines {
            let mut line = line?;
            if let TailLine::Query(query) = &mut line {
                query.pod = pods.of(query.client);
            }
            let text = match line {
                TailLine::Query(query) if is_json => serde_json::to_string(&query)? + "\n",
                TailLine::Gap { dropped } if is_json => format!("{{\"dropped\":{dropped}}}\n"),
                TailLine::Query(query) => show(&query, width),
                TailLine::Gap { dropped } => {
                    format!("dropped {dropped} queries, which came faster than they were read\n")
                }
            };
            if !print(&text)? {
                break;
            }
        }
        Ok(String::new().into())
    }
}

fn show(query: &QueryReport, client_width: usize) -> String {
    let milliseconds = (query.time * 1000.0).round() as u64;
    let [hour, minute, second] =
        [(3600, 24), (60, 60), (1, 60)].map(|(unit, of)| milliseconds / 1000 / unit % of);
    let answer = query.answer.iter().flatten().map(|record| format!("  {record}"));
    columns(
        client_width,
        [
            &format!("{hour:02}:{minute:02}:{second:02}.{:03}", milliseconds % 1000),
            &query.pod.clone().unwrap_or_else(|| query.client.to_string()),
            &query.protocol,
            query.rcode.as_deref().unwrap_or("no-reply"),
            query.source.as_deref().unwrap_or("-"),
            &query.upstream.map_or("-".into(), |upstream| upstream.to_string()),
            &latency(query.duration_ms),
            &query.record_type,
            &answer.fold(query.name.clone(), |line, record| line + &record),
        ],
    )
}

/// The widths are fixed, since later lines are not known yet.
fn columns(
    client_width: usize,
    [time, client, via, rcode, source, upstream, took, kind, name]: [&str; 9],
) -> String {
    let line = format!(
        "{time:12}  {client:client_width$}  {via:3}  {rcode:8}  {source:9}  {upstream:18}  {took:>6}  {kind:4}  {name}"
    );
    format!("{}\n", Escaped(&line))
}
