//! Makes one report of many servers' JSON, for the kubectl plugin, which has only a shell.

mod status;
mod top;

use std::io::{self, BufRead, Read};

use clap::{Args, ValueEnum};
use serde_json::Value;

use super::{Error, Output};

/// Bounds one server's reply, since `merge` runs within the memory limit of a sidecar-dns pod.
const MAX_LINE: u64 = 1 << 20;

/// Standard input has a line for each server: its node, its pod, and its JSON or else why there is none, with spaces
/// between them.
#[derive(Args)]
pub(super) struct Merge {
    kind: Kind,
    #[arg(long)]
    json: bool,
    /// For `top`.
    #[arg(long, default_value_t = 10)]
    rows: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Status,
    Top,
}

struct ServerReport {
    node: String,
    pod: String,
    report: Result<Value, String>,
}

impl Merge {
    pub fn run(self) -> Result<Output, Error> {
        let mut input = io::stdin().lock();
        let mut replies = std::iter::from_fn(|| read_reply(&mut input).transpose());
        match self.kind {
            Kind::Status => status::merge(&mut replies, self.json),
            Kind::Top => top::merge(&mut replies, self.rows, self.json),
        }
    }
}

fn read_reply(input: &mut impl BufRead) -> io::Result<Option<ServerReport>> {
    let mut line = Vec::new();
    match input.take(MAX_LINE).read_until(b'\n', &mut line)? as u64 {
        0 => return Ok(None),
        MAX_LINE if !line.ends_with(b"\n") => _ = input.skip_until(b'\n')?,
        _ => {}
    }
    let line = String::from_utf8_lossy(&line);
    let mut fields = line.trim().splitn(3, ' ');
    let [node, pod, rest] = [(); 3].map(|()| fields.next().unwrap_or_default());
    let report = serde_json::from_str(rest).map_err(|error| match rest.trim() {
        "" => "no reply".into(),
        json if json.starts_with('{') => format!("its reply cannot be read: {error}"),
        cause => cause.into(),
    });
    Ok(Some(ServerReport { node: node.into(), pod: pod.into(), report }))
}
