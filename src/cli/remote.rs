//! The subcommands that ask a running server.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::table::{age, paragraphs, table};
use super::{Failure, Output};
use crate::admin::control;
use crate::admin::report::{self, Explanation, Flushed, RecordReport, Request, UpstreamStatus};
use crate::logging::Escaped;
use crate::wire::{Name, RecordType};

#[derive(Args)]
struct Connection {
    /// The server's control socket [default: /tmp/sidecar-dns-UID/control.sock]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Connection {
    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Failure> {
        let path = self.control.clone().unwrap_or_else(control::default_path);
        control::ask(&path, request).map_err(|error| {
            format!("cannot ask the server at {}: {error}. Is it running, as this user and with the same --control?", path.display()).into()
        })
    }

    fn render<T: Serialize>(
        &self,
        reply: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> Result<Output, Failure> {
        Ok(if self.json { super::json(reply)? } else { for_people(reply) }.into())
    }
}

#[derive(Args)]
pub(super) struct Status {
    #[command(flatten)]
    connection: Connection,
}

impl Status {
    pub fn run(self) -> Result<Output, Failure> {
        let status: report::Status = self.connection.ask(&Request::Status)?;
        Ok(Output { success: status.ready, ..self.connection.render(&status, show_status)? })
    }
}

fn show_status(status: &report::Status) -> String {
    let state = if status.ready { "ready" } else { "NOT READY" };
    let mut head = format!(
        "sidecar-dns {} is {state} on {} (pid {}, up {})\n",
        status.version,
        addresses(&status.listening),
        status.pid,
        age(status.uptime_seconds)
    );
    head.extend(status.unready.iter().map(|cause| format!("  {}\n", Escaped(cause))));
    head.extend(status.missing_addresses.iter().map(|ip| format!("  no interface has {ip}\n")));
    let sources = status.sources.iter().map(|source| {
        let state = source.trouble.clone().unwrap_or_else(|| "synced".into());
        let counts = [source.records, source.skipped].map(|count| count.to_string());
        let [records, skipped] = counts;
        [
            source.source.clone(),
            source.kind.as_str().into(),
            records,
            skipped,
            age(source.age_seconds),
            state,
        ]
    });
    let caches = status
        .caches
        .iter()
        .map(|cache| [cache.block.clone(), cache.entries.to_string(), cache.bytes.to_string()]);
    paragraphs([
        head,
        table(["SOURCE", "KIND", "RECORDS", "SKIPPED", "AGE", "STATE"], sources),
        show_upstreams(&status.upstreams),
        table(["CACHE", "ENTRIES", "BYTES"], caches),
        status.kernel_cache.as_ref().map(show_kernel_cache).unwrap_or_default(),
    ])
}

fn show_kernel_cache(status: &report::KernelCacheStatus) -> String {
    let state = match &status.trouble {
        Some(trouble) => trouble.clone(),
        None if status.interfaces.is_empty() => "no pod's veth matches".into(),
        None => "on".into(),
    };
    let row = [
        format!("{} interfaces", status.interfaces.len()),
        status.entries.to_string(),
        status.replies.to_string(),
        state,
    ];
    table(["KERNEL CACHE", "ENTRIES", "REPLIES", "STATE"], [row])
}

fn addresses(listening: &[SocketAddr]) -> String {
    listening.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn show_upstreams(upstreams: &[UpstreamStatus]) -> String {
    let row = |upstream: &UpstreamStatus| {
        [
            upstream.address.clone(),
            format!("{:?}", upstream.state).to_lowercase(),
            upstream.directive.clone(),
        ]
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
    } = explanation;
    let outcome = format!("{outcome:?}").to_lowercase();
    let rcode = rcode.as_ref().map(|rcode| format!("{rcode}, ")).unwrap_or_default();
    let mut lines = vec![format!("{name} {record_type}: {rcode}{outcome}")];
    lines.extend(answer.iter().map(|record| format!("  answer  {record}")));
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
