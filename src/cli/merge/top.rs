//! One ranking for many servers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use super::ServerReport;
use crate::admin::report::{Figures, TopReport};
use crate::cli::{Error, Output, json, top};
use crate::logging::Escaped;

/// A row's client, pod and name.
type Key = (Option<IpAddr>, Option<String>, Option<String>);

type Score = fn(&Figures) -> [u64; 2];

const BY_QUERIES: Score = |it| [it.queries, 0];
const BY_FAILURES: Score = |it| [it.errors, it.nxdomain];
const BY_TIME: Score = |it| [(it.max_ms * 1000.0) as u64, it.queries];
/// The most rows of each kind, so that thousands of nodes' rows fit in the server's memory limit.
const MAX_ROWS: usize = 8192;

#[derive(Default)]
struct Rows(BTreeMap<Key, Figures>);

fn key(row: &Figures) -> Key {
    (row.client, row.pod.clone(), row.name.clone())
}

fn add(sum: &mut Figures, row: &Figures) {
    let time = |it: &Figures| it.mean_ms * it.queries as f64;
    let total_ms = time(sum) + time(row);
    sum.queries += row.queries;
    sum.per_second = ((sum.per_second + row.per_second) * 100.0).round() / 100.0;
    sum.cached += row.cached;
    sum.nxdomain += row.nxdomain;
    sum.errors += row.errors;
    sum.mean_ms = total_ms / sum.queries.max(1) as f64;
    sum.max_ms = sum.max_ms.max(row.max_ms);
}

impl Rows {
    /// Adds one server's rows, counting a row once if it is in several lists. Returns the number of queries in them.
    fn add(&mut self, rows: impl IntoIterator<Item = Figures>) -> u64 {
        let distinct = BTreeMap::from_iter(rows.into_iter().map(|it| (key(&it), it)));
        let queries = distinct.values().map(|it| it.queries).sum();
        for (key, row) in distinct {
            self.0.entry(key).and_modify(|sum| add(sum, &row)).or_insert(row);
        }
        queries
    }

    /// If there are too many rows, keeps the best by each order. Returns the number of queries in the dropped rows.
    fn prune(&mut self) -> u64 {
        if self.0.len() <= MAX_ROWS {
            return 0;
        }
        let before: u64 = self.0.values().map(|it| it.queries).sum();
        let kept = [BY_QUERIES, BY_FAILURES, BY_TIME].map(|it| self.best(MAX_ROWS / 8, it));
        self.0.clear();
        before - self.add(kept.into_iter().flatten())
    }

    fn best(&self, count: usize, score: Score) -> Vec<Figures> {
        let mut rows = Vec::from_iter(self.0.values().filter(|it| score(it) != [0; 2]));
        rows.sort_by_key(|it| Reverse(score(it)));
        rows.into_iter().take(count).cloned().collect()
    }
}

pub(super) fn merge(
    replies: &mut dyn Iterator<Item = io::Result<ServerReport>>,
    rows: usize,
    is_json: bool,
) -> Result<Output, Error> {
    let (mut sum, mut success) = (TopReport::default(), true);
    let [mut clients, mut names, mut floods] = <[Rows; 3]>::default();
    for reply in replies {
        let ServerReport { node, pod, report } = reply?;
        let read =
            |it| serde_json::from_value(it).map_err(|it| format!("its reply cannot be read: {it}"));
        let report: TopReport = match report.and_then(read) {
            Ok(report) => report,
            Err(cause) => {
                eprintln!("error: {}", Escaped(&format!("{node} ({pod}) is left out: {cause}")));
                success = false;
                continue;
            }
        };
        let TopReport { seconds, total, dropped, .. } = report;
        sum.unseen = sum.unseen.or(report.unseen);
        add(&mut sum.total, &total);
        (sum.seconds, sum.dropped) = (sum.seconds.max(seconds), sum.dropped + dropped);
        // What a server has not listed is missing from the merged rows.
        let by_name = [report.names, report.failing, report.slowest].into_iter().flatten();
        sum.untracked_by_name += total.queries.saturating_sub(names.add(by_name));
        sum.untracked_by_client += total.queries.saturating_sub(clients.add(report.clients));
        floods.add(report.floods);
        sum.untracked_by_name += names.prune();
        sum.untracked_by_client += clients.prune();
        floods.prune();
    }
    let merged = TopReport {
        clients: clients.best(rows, BY_QUERIES),
        names: names.best(rows, BY_QUERIES),
        floods: floods.best(rows, BY_QUERIES),
        failing: names.best(rows, BY_FAILURES),
        slowest: names.best(rows, BY_TIME),
        ..sum
    };
    Ok(Output { text: if is_json { json(&merged)? } else { top::show(&merged, rows) }, success })
}
