//! What is wrong with a server, for `status` and for the overview of many servers.

use super::remote::state;
use crate::admin::report::{ProblemReport, Status};
use crate::corefile::Location;
use crate::upstream::Condition;

pub(super) struct Symptom {
    /// For the server's row in the overview.
    pub brief: String,
    /// For the first lines of `status`. Absent if one of the tables of `status` shows the symptom.
    pub line: Option<String>,
}

impl Symptom {
    fn new(brief: String, line: String) -> Self {
        Self { brief, line: Some(line) }
    }

    fn plain(text: String) -> Self {
        Self::new(text.clone(), text)
    }

    fn in_table(brief: String) -> Self {
        Self { brief, line: None }
    }
}

pub(super) fn symptoms(status: &Status) -> Vec<Symptom> {
    let missing = status.missing_addresses.iter().map(|ip| format!("no interface has {ip}"));
    let causes = status.unready.iter().cloned().chain(missing).chain(status.fallback.clone());
    let mut all = Vec::from_iter(causes.map(Symptom::plain));
    if let Some(cause) = status.service_watch.as_ref().and_then(|it| it.trouble.as_ref()) {
        let line = format!("service_watch keeps Services' names for only 5 s: {cause}");
        all.push(Symptom::new(format!("service_watch: {cause}"), line));
    }
    if let Some(cache) = &status.kernel_cache {
        if cache.outage {
            let brief = "the cluster's DNS answers no pod";
            let result =
                if cache.observe_only { "" } else { ", so pods get their expired answers" };
            all.push(Symptom::new(brief.into(), format!("{brief}{result}")));
        }
        if let Some(cause) = &cache.trouble {
            all.push(Symptom::in_table(format!("kernel cache: {cause}")));
        }
        if let Some(cause) = &cache.policy_trouble {
            let line = format!("pods keep their answers when a network policy changes: {cause}");
            all.push(Symptom::new(format!("network policies: {cause}"), line));
        }
    }
    if let Some(ProblemReport { file, line, message, .. }) = &status.reload_error {
        let at = Location::line_of(file, *line, "");
        let line = format!("the Corefile was not reloaded: {at}: {message}");
        all.push(Symptom::new(format!("not reloaded: {message}"), line));
    }
    for source in &status.sources {
        // A source that keeps the server from being ready is listed already.
        if let Some(cause) = &source.trouble
            && !all.iter().any(|it| it.brief.contains(cause))
        {
            all.push(Symptom::in_table(format!("{}: {cause}", source.source)));
        }
    }
    for upstream in &status.upstreams {
        let brief = format!("{} is {}", upstream.address, state(upstream));
        // A policy may keep the node from a replica that pods reach, which is then silent.
        let is_well = matches!(upstream.state, Condition::Healthy | Condition::Silent);
        if !is_well && all.iter().all(|it| it.brief != brief) {
            all.push(Symptom::in_table(brief));
        }
    }
    all
}
