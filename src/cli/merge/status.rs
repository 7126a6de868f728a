//! A line for each of many servers.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ServerReport;
use crate::admin::report::{Status, UNSEEN};
use crate::cli::symptoms::symptoms;
use crate::cli::table::{age, count, paragraphs, share, table};
use crate::cli::{Error, Output, json, print};

/// Servers differ in version during an upgrade. So the status is kept as it came, and a figure that it lacks is shown
/// as a dash.
#[derive(Serialize)]
struct Server {
    node: String,
    pod: String,
    status: Option<Value>,
    /// Why there is no status.
    error: Option<String>,
}

impl Server {
    fn at(&self, pointer: &str) -> &Value {
        self.status.as_ref().and_then(|it| it.pointer(pointer)).unwrap_or(&Value::Null)
    }

    fn is_ready(&self) -> bool {
        self.at("/ready") == true
    }

    fn symptoms(&self) -> Vec<String> {
        match self.status.as_ref().map(Status::deserialize) {
            Some(Ok(status)) => symptoms(&status).into_iter().map(|it| it.brief).collect(),
            Some(Err(error)) => vec![format!("its status cannot be read: {error}")],
            None => Vec::from_iter(self.error.clone()),
        }
    }

    fn row(&self, symptoms: &[String]) -> [String; 11] {
        let ready = if self.status.is_none() {
            "?"
        } else if self.is_ready() {
            "yes"
        } else {
            "NO"
        };
        let minute = |way: &str| self.at(&format!("/kernel_cache/last_minute/{way}")).as_u64();
        let queries: Option<u64> = ["kernel", "server", "cluster"].into_iter().map(minute).sum();
        let only_observes = self.at("/kernel_cache/observe_only") == true;
        let saved = minute(if only_observes { "avoidable" } else { "kernel" });
        let well = if only_observes { "observing only" } else { "ok" };
        [
            self.node.clone(),
            self.pod.clone(),
            ready.into(),
            text(self.at("/version")),
            self.at("/uptime_seconds").as_u64().map_or("-".into(), age),
            text(self.at("/kernel_cache/pods")),
            text(self.at("/kernel_cache/entries")),
            text(self.at("/kernel_cache/replies")),
            queries.map_or("-".into(), |it| it.to_string()),
            saved.zip(queries).map_or("-".into(), |(saved, all)| share(saved, all)),
            if symptoms.is_empty() { well.into() } else { symptoms.join("; ") },
        ]
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

pub(super) fn merge(
    replies: &mut dyn Iterator<Item = io::Result<ServerReport>>,
    is_json: bool,
) -> Result<Output, Error> {
    // Each status is dropped once it is shown, so that thousands fit in the server's memory limit.
    let (mut rows, mut all, mut ready, mut has_kernel_cache) = (Vec::new(), 0, 0, false);
    for reply in replies {
        let ServerReport { node, pod, report } = reply?;
        let server =
            Server { node, pod, error: report.as_ref().err().cloned(), status: report.ok() };
        if is_json {
            print(&format!("{}\n{}", if all == 0 { '[' } else { ',' }, json(&server)?.trim_end()))?;
        } else {
            let symptoms = server.symptoms();
            rows.push((!symptoms.is_empty(), server.row(&symptoms)));
        }
        has_kernel_cache |= !server.at("/kernel_cache").is_null();
        (all, ready) = (all + 1, ready + usize::from(server.is_ready()));
    }
    // Servers with trouble sort last, so that they stay on the screen after a long list.
    rows.sort();
    let troubled = rows.iter().filter(|(has_trouble, _)| *has_trouble).count();
    let heads = [
        "NODE",
        "SERVER",
        "READY",
        "VERSION",
        "UP",
        "PODS",
        "ENTRIES",
        "REPLIES",
        "QUERIES/MIN",
        "SAVED",
        "STATE",
    ];
    let text = match is_json {
        true => if all == 0 { "[]\n" } else { "\n]\n" }.into(),
        false => paragraphs([
            table(heads, rows.into_iter().map(|(_, row)| row)),
            format!("{}: {ready} ready, {troubled} with trouble\n", count(all, "server"))
                + &if has_kernel_cache { format!("{UNSEEN}\n") } else { String::new() },
        ]),
    };
    Ok(Output { text, success: ready == all })
}
