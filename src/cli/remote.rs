//! How subcommands ask a running server, and the subcommands `records` and `reload`.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::check::show_problems;
use super::table::{age, table};
use super::{Error, Output};
use crate::admin::control;
use crate::admin::report::{RecordReport, Reloaded, Request, UpstreamStatus, Watch};
use crate::corefile::go_duration;
use crate::wire::Name;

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

pub(super) fn show_upstreams(upstreams: &[UpstreamStatus]) -> String {
    let row = |upstream: &UpstreamStatus| {
        [upstream.address.clone(), state(upstream), upstream.directive.clone()]
    };
    table(["UPSTREAM", "STATE", "DIRECTIVE"], upstreams.iter().map(row))
}

pub(super) fn show_records(records: &[RecordReport]) -> String {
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
    pub name: Name,
    #[command(flatten)]
    pub server: Remote,
}

impl Subtree {
    pub fn records(self) -> Result<Output, Error> {
        let records: Vec<RecordReport> = self.server.ask(&Request::Records { zone: self.name })?;
        self.server.render(&records, |records| {
            if records.is_empty() { "no records\n".into() } else { show_records(records) }
        })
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
