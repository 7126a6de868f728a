//! How subcommands ask a running server, and `records`, `flush`, `reload` and `explain`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::check::show_problems;
use super::table::{age, count, paragraphs, table};
use super::{Error, Output};
use crate::admin::control;
use crate::admin::report::{
    Explanation, Flushed, HeldAnswer, LiveAnswer, RecordReport, Reloaded, Request, UpstreamStatus,
    Watch,
};
use crate::corefile::go_duration;
use crate::logging::Escaped;
use crate::wire::{Name, RecordType};

#[derive(Args)]
pub(super) struct Remote {
    /// The server's control socket [default: /tmp/sidecar-dns-UID/control.sock]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Remote {
    fn path(&self) -> PathBuf {
        self.control.clone().unwrap_or_else(control::default_path)
    }

    fn unreachable(&self, error: &io::Error) -> Error {
        format!("cannot ask the server at {}: {error}. Is it running, as this user and with the same --control?", self.path().display()).into()
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        Ok(control::ask(&self.path(), request).map_err(|error| self.unreachable(&error))??)
    }

    pub fn watch<T: DeserializeOwned>(
        &self,
        watch: Watch,
    ) -> Result<impl Iterator<Item = Result<T, String>>, Error> {
        control::watch(&self.path(), watch).map_err(|error| self.unreachable(&error))
    }

    pub fn render<T: Serialize>(
        &self,
        reply: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> Result<Output, Error> {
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
        let remark = if record.overridden { " (overridden by endpoints)" } else { "" };
        [
            record.name.to_string(),
            match (record.address, &record.record_type, &record.data) {
                (None, Some(record_type), Some(data)) => format!("{record_type} {data}"),
                (address, ..) => address.map(|address| address.to_string()).unwrap_or_default(),
            },
            record.ttl.to_string(),
            age(record.age_seconds),
            format!("{}{remark}", record.origin),
        ]
    };
    table(["NAME", "ADDRESS", "TTL", "AGE", "FROM"], records.iter().map(row))
}

#[derive(Args)]
pub(super) struct Subtree {
    /// Only this name and those below it
    #[arg(default_value = ".", value_parser = Name::from_escaped)]
    name: Name,
    #[command(flatten)]
    server: Remote,
}

impl Subtree {
    pub fn records(self) -> Result<Output, Error> {
        let records: Vec<RecordReport> = self.server.ask(&Request::Records { zone: self.name })?;
        self.server.render(&records, |records| {
            if records.is_empty() { "no records\n".into() } else { show_records(records) }
        })
    }

    pub fn flush(self) -> Result<Output, Error> {
        let reply: Flushed = self.server.ask(&Request::Flush { zone: self.name })?;
        self.server.render(&reply, |it| format!("cache entries removed: {}\n", it.flushed))
    }
}

pub(super) fn reload(server: &Remote) -> Result<Output, Error> {
    let reply: Reloaded = server.ask(&Request::Reload)?;
    let verdict = match (reply.reloaded, reply.changed) {
        (true, true) => "reloaded\n",
        // The kubelet takes a while to update a mounted ConfigMap.
        (true, false) => "reloaded, but the Corefile had not changed\n",
        (false, _) => "not reloaded; the old configuration stays in service\n",
    };
    let output = server.render(&reply, |it| show_problems(&it.problems, it.left_out) + verdict)?;
    Ok(Output { success: reply.reloaded, ..output })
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
    server: Remote,
}

impl Explain {
    pub fn run(self) -> Result<Output, Error> {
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
        let explanations: Vec<Explanation> = self.server.ask(&request)?;
        self.server.render(&explanations, |explanations| {
            paragraphs(explanations.iter().map(show_explanation))
        })
    }
}

fn show_explanation(explanation: &Explanation) -> String {
    let Explanation { name, record_type, outcome, rcode, answer, held, live, .. } = explanation;
    let outcome = format!("{outcome:?}").to_lowercase();
    let rcode = rcode.as_ref().map(|rcode| format!("{rcode}, ")).unwrap_or_default();
    let mut lines = vec![format!("{name} {record_type}: {rcode}{outcome}")];
    lines.extend(answer.iter().map(|record| format!("  answer  {record}")));
    for HeldAnswer { pods, rcode, answer } in held {
        lines.push(format!("  held    {rcode} in {}: {}", count(*pods, "pod"), answer.join(", ")));
    }
    if let Some(LiveAnswer { rcode, answer, upstream }) = live {
        let from = upstream.map(|it| format!(" from {it}")).unwrap_or_default();
        lines.push(format!("  live    {rcode}{from}"));
        lines.extend(answer.iter().map(|record| format!("  live    {record}")));
    }
    let Explanation { reason, block, listening, notes, records, upstreams, .. } = explanation;
    let block = block.as_deref().unwrap_or("none");
    lines.push(format!("  why     {reason}"));
    lines.push(format!("  block   {block} on {}", addresses(listening)));
    lines.extend(notes.iter().map(|note| format!("  note    {note}")));
    let head = lines.iter().map(|line| format!("{}\n", Escaped(line))).collect();
    paragraphs([head, show_records(records), show_upstreams(upstreams)])
}
