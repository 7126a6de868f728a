//! What `top` shows of a span of time.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Event;
use super::ranking::{Ranking, Score, Totals};
use crate::metrics::milliseconds;
use crate::wire::NameRef;

/// Fewer new names under one suffix are no flood.
const MIN_FLOOD: u64 = 20;
const MAX_SUFFIXES: usize = 8;

#[derive(Default)]
pub struct Summary {
    total: Totals,
    clients: Ranking<IpAddr>,
    /// In wire form.
    names: Ranking<Vec<u8>>,
    /// The first query for each name, under each of its suffixes.
    suffixes: Ranking<Vec<u8>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TopReport {
    pub seconds: f64,
    pub total: Figures,
    pub clients: Vec<Figures>,
    pub names: Vec<Figures>,
    /// Suffixes with many new names. Only the first query for each name counts.
    pub floods: Vec<Figures>,
    pub failing: Vec<Figures>,
    pub slowest: Vec<Figures>,
    /// Queries that are in none of these figures.
    pub dropped: u64,
    /// Queries that are in the total, but whose client's row was evicted.
    pub untracked_by_client: u64,
    pub untracked_by_name: u64,
    /// Which of the node's queries cannot be seen from here, if the server intercepts.
    pub unseen: Option<String>,
}

/// The figures of one client, of one name, or of all queries.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Figures {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<IpAddr>,
    /// `NAMESPACE/NAME`, which the command looks up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub queries: u64,
    pub per_second: f64,
    pub cached: u64,
    pub nxdomain: u64,
    pub errors: u64,
    pub mean_ms: f64,
    pub max_ms: f64,
}

impl Figures {
    fn of(counts: &Totals, span: Duration) -> Self {
        Self {
            client: None,
            pod: None,
            name: None,
            queries: counts.queries,
            per_second: (counts.queries as f64 / span.as_secs_f64() * 100.0).round() / 100.0,
            cached: counts.cached,
            nxdomain: counts.nxdomain,
            errors: counts.errors,
            mean_ms: milliseconds(counts.total_time.div_f64(counts.queries.max(1) as f64)),
            max_ms: milliseconds(counts.longest),
        }
    }
}

impl Summary {
    pub fn add(&mut self, event: &Event) {
        self.total.add(event);
        self.clients.add(&event.client.ip(), event);
        let name = event.name.view();
        if self.names.add(name.wire(), event) {
            let beyond = name.labels().count().saturating_sub(MAX_SUFFIXES).max(1);
            name.ancestry()
                .skip(beyond)
                .for_each(|suffix| _ = self.suffixes.add(suffix.wire(), event));
        }
    }

    /// The most specific suffixes with many new names. One is left out if those below it have over half of its names.
    fn floods(&self, span: Duration, rows: usize) -> Vec<Figures> {
        let best = self.suffixes.best(rows.saturating_mul(MAX_SUFFIXES), |it| [it.queries, 0]);
        let best: Vec<_> = best
            .into_iter()
            .map(|(wire, counts)| (NameRef::from_canonical(wire), counts))
            .filter(|(_, it)| it.queries >= MIN_FLOOD)
            .collect();
        let below = |suffix| {
            best.iter()
                .filter(|(it, _)| it.parent() == Some(suffix))
                .map(|(_, it)| it.queries)
                .sum::<u64>()
        };
        let floods = best
            .iter()
            .filter(|(suffix, counts)| !suffix.is_root() && 2 * below(*suffix) <= counts.queries);
        floods
            .take(rows)
            .map(|(suffix, counts)| Figures {
                name: Some(format!("*.{suffix}")),
                ..Figures::of(counts, span)
            })
            .collect()
    }

    /// Each list has at most `rows`.
    pub fn report(&self, span: Duration, rows: usize, dropped: u64) -> TopReport {
        let client = |(client, counts): (&IpAddr, &Totals)| Figures {
            client: Some(*client),
            ..Figures::of(counts, span)
        };
        let name = |(wire, counts): (&Vec<u8>, &Totals)| Figures {
            name: Some(NameRef::from_canonical(wire).to_string()),
            ..Figures::of(counts, span)
        };
        let names = |score| self.names.best(rows, score).into_iter().map(name).collect();
        let queries: Score = |it| [it.queries, 0];
        TopReport {
            seconds: milliseconds(span).round() / 1000.0,
            total: Figures::of(&self.total, span),
            clients: self.clients.best(rows, queries).into_iter().map(client).collect(),
            names: names(queries),
            floods: self.floods(span, rows),
            // Errors first, since search lists cause NXDOMAIN in normal use.
            failing: names(|it| [it.errors, it.nxdomain]),
            slowest: names(|it| [it.longest.as_micros() as u64, it.queries]),
            dropped,
            untracked_by_client: self.clients.untracked,
            untracked_by_name: self.names.untracked,
            unseen: None,
        }
    }
}
