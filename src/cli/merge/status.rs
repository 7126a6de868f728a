//! A line for each of many servers.

use std::io;

use serde::Serialize;
use serde_json::Value;

use super::Reply;
use crate::admin::report::UNSEEN;
use crate::cli::table::{age, count, paragraphs, share, table};
use crate::cli::{Error, Output, json, print};

/// Where `status --json` tells of trouble, and the words that go before it.
const TROUBLES: [(&str, &str); 7] = [
    ("/unready", ""),
    ("/fallback", ""),
    ("/kernel_cache/trouble", "kernel cache: "),
    ("/kernel_cache/policy_trouble", "network policies: "),
    ("/service_watch/trouble", "service_watch: "),
    ("/reload_error/message", "not reloaded: "),
    ("/missing_addresses", "no interface has "),
];

/// The status stays untyped, since the servers differ in version during an upgrade.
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

    fn list(&self, pointer: &str) -> &[Value] {
        match self.at(pointer) {
            Value::Array(all) => all,
            Value::Null => &[],
            one => std::slice::from_ref(one),
        }
    }

    fn is_ready(&self) -> bool {
        self.at("/ready") == true
    }

    fn troubles(&self) -> Vec<String> {
        let mut all = Vec::from_iter(self.error.clone());
        if self.at("/kernel_cache/outage") == true {
            all.push("the cluster's DNS answers no pod".into());
        }
        for (pointer, prefix) in TROUBLES {
            all.extend(self.list(pointer).iter().map(|it| format!("{prefix}{}", text(it))));
        }
        for source in self.list("/sources").iter().filter(|it| !it["trouble"].is_null()) {
            let trouble = text(&source["trouble"]);
            if !all.iter().any(|it| it.contains(&trouble)) {
                all.push(format!("{}: {trouble}", text(&source["source"])));
            }
        }
        // A policy may keep the node from a replica that pods reach, which is then silent.
        let is_bad = |it: &&Value| !matches!(it["standing"].as_str(), Some("healthy" | "silent"));
        for upstream in self.list("/upstreams").iter().filter(is_bad) {
            let trouble =
                format!("{} is {}", text(&upstream["address"]), text(&upstream["standing"]));
            if !all.contains(&trouble) {
                all.push(trouble);
            }
        }
        all
    }

    fn row(&self) -> [String; 11] {
        let troubles = self.troubles();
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
            if troubles.is_empty() { well.into() } else { troubles.join("; ") },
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
    replies: &mut dyn Iterator<Item = io::Result<Reply>>,
    is_json: bool,
) -> Result<Output, Error> {
    // Each status is dropped once it is shown, so that thousands fit in the server's memory limit.
    let (mut rows, mut all, mut ready, mut has_kernel_cache) = (Vec::new(), 0, 0, false);
    for reply in replies {
        let Reply { node, pod, report } = reply?;
        let server =
            Server { node, pod, error: report.as_ref().err().cloned(), status: report.ok() };
        if is_json {
            print(&format!("{}\n{}", if all == 0 { '[' } else { ',' }, json(&server)?.trim_end()))?;
        } else {
            rows.push((!server.troubles().is_empty(), server.row()));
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
