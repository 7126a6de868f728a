//! How subcommands ask a running server, and `records`, `explain` and `flush`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::table::{age, count, paragraphs, table};
use super::{Failure, Output};
use crate::admin::control;
use crate::admin::report::{
    Explanation, Flushed, HeldAnswer, LiveAnswer, RecordReport, Request, UpstreamStatus, Watch,
};
use crate::corefile::go_duration;
use crate::logging::Escaped;
use crate::wire::{Name, RecordType};

#[derive(Args)]
pub(super) struct Connection {
    /// The server's control socket [default: /tmp/sidecar-dns-UID/control.sock]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Connection {
    fn path(&self) -> PathBuf {
        self.control.clone().unwrap_or_else(control::default_path)
    }

    fn unreachable(&self, error: &io::Error) -> Failure {
        format!("cannot ask the server at {}: {error}. Is it running, as this user and with the same --control?", self.path().display()).into()
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Failure> {
        Ok(control::ask(&self.path(), request).map_err(|error| self.unreachable(&error))??)
    }

    pub fn watch<T: DeserializeOwned>(
        &self,
        watch: Watch,
    ) -> Result<impl Iterator<Item = Result<T, String>>, Failure> {
        control::watch(&self.path(), watch).map_err(|error| self.unreachable(&error))
    }

    pub fn render<T: Serialize>(
        &self,
        reply: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> Result<Output, Failure> {
        Ok(if self.json { super::json(reply)? } else { for_people(reply) }.into())
    }
}

/// The value of `--for`.
pub(super) fn parse_span(text: &str) -> Result<Duration, &'static str> {
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    let span = go_duration(&format!("{text}{unit}")).filter(|span| !span.is_zero());
    span.ok_or("expected seconds above zero, or a duration such as 2m")
}

pub(super) fn state(upstream: &UpstreamStatus) -> String {
    format!("{:?}", upstream.state).to_lowercase()
}

pub(super) fn addresses(listening: &[SocketAddr]) -> String {
    listening.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn show_upstreams(upstreams: &[UpstreamStatus]) -> String {
    let row = |upstream: &UpstreamStatus| {
        [upstream.address.clone(), state(upstream), upstream.directive.clone()]
    };
    table(["UPSTREAM", "STATE", "DIRECTIVE"], upstreams.iter().map(row))
}

fn show_records(records: &[RecordReport]) -> String {
    let row = |record: &RecordReport| {
        let origin = format!(
            "{}{}",
            record.origin,
            if record.overridden { " (overridden by endpoints)" } else { "" }
        );
        [
            record.name.to_string(),
            match (record.address, &record.record_type, &record.data) {
                (None, Some(record_type), Some(data)) => format!("{record_type} {data}"),
                (address, ..) => address.map(|address| address.to_string()).unwrap_or_default(),
            },
            record.ttl.to_string(),
            age(record.age_seconds),
            origin,
        ]
    };
    table(["NAME", "ADDRESS", "TTL", "AGE", "FROM"], records.iter().map(row))
}

#[derive(Args)]
pub(super) struct Records {
    /// Only this name and those below it
    #[arg(default_value = ".", value_parser = Name::from_escaped)]
    name: Name,
    #[command(flatten)]
    connection: Connection,
}

impl Records {
    pub fn run(self) -> Result<Output, Failure> {
        let records: Vec<RecordReport> =
            self.connection.ask(&Request::Records { zone: self.name })?;
        self.connection.render(&records, |records| {
            if records.is_empty() { "no records\n".into() } else { show_records(records) }
        })
    }
}

#[derive(Args)]
pub(super) struct Explain {
    /// A name, or an address to look up in reverse
    name: String,
    /// The record type [default: A, or PTR for an address]
    #[arg(value_name = "TYPE")]
    record_type: Option<RecordType>,
    /// The client's address, which matters to `acl` and `loopback`
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    from: IpAddr,
    /// Also ask an upstream now, and show its answer beside what is cached
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Explain {
    pub fn run(self) -> Result<Output, Failure> {
        let (name, usual_type) = match self.name.parse() {
            Ok(address) => (Name::reverse(address), RecordType::PTR),
            Err(_) => (
                Name::from_escaped(&self.name)
                    .map_err(|error| format!("`{}` is not a name: {error}", self.name))?,
                RecordType::A,
            ),
        };
        let request = Request::Explain {
            name,
            record_type: self.record_type.unwrap_or(usual_type).0,
            client: self.from.to_canonical(),
            live: self.live,
        };
        let explanations: Vec<Explanation> = self.connection.ask(&request)?;
        self.connection.render(&explanations, |explanations| {
            paragraphs(explanations.iter().map(show_explanation))
        })
    }
}

fn show_explanation(explanation: &Explanation) -> String {
    let Explanation {
        name,
        record_type,
        block,
        listening,
        outcome,
        reason,
        rcode,
        answer,
        records,
        upstreams,
        notes,
        held,
        live,
    } = explanation;
    let outcome = format!("{outcome:?}").to_lowercase();
    let rcode = rcode.as_ref().map(|rcode| format!("{rcode}, ")).unwrap_or_default();
    let mut lines = vec![format!("{name} {record_type}: {rcode}{outcome}")];
    lines.extend(answer.iter().map(|record| format!("  answer  {record}")));
    for HeldAnswer { pods, rcode, answer } in held {
        lines.push(format!("  held    {rcode} in {}: {}", count(*pods, "pod"), answer.join(", ")));
    }
    if let Some(LiveAnswer { rcode, answer, upstream }) = live {
        lines.push(format!(
            "  live    {rcode}{}",
            upstream.map(|it| format!(" from {it}")).unwrap_or_default()
        ));
        lines.extend(answer.iter().map(|record| format!("  live    {record}")));
    }
    lines.push(format!("  why     {reason}"));
    lines.push(format!(
        "  block   {} on {}",
        block.as_deref().unwrap_or("none"),
        addresses(listening)
    ));
    lines.extend(notes.iter().map(|note| format!("  note    {note}")));
    let head = lines.iter().map(|line| format!("{}\n", Escaped(line))).collect();
    paragraphs([head, show_records(records), show_upstreams(upstreams)])
}

#[derive(Args)]
pub(super) struct Flush {
    /// Only this name and those below it
    #[arg(default_value = ".", value_parser = Name::from_escaped)]
    name: Name,
    #[command(flatten)]
    connection: Connection,
}

impl Flush {
    pub fn run(self) -> Result<Output, Failure> {
        let reply: Flushed = self.connection.ask(&Request::Flush { zone: self.name })?;
        self.connection
            .render(&reply, |reply| format!("cache entries removed: {}\n", reply.flushed))
    }
}
