//! `sidecar-dns status`.

use super::remote::{Remote, addresses, state};
use super::table::{age, count, latency, paragraphs, share, table};
use super::{Error, Output};
use crate::admin::report::{
    CacheStatus, KernelCacheStatus, ProblemReport, Request, SearchShortcutStatus, SourceStatus,
    Status, UpstreamStatus,
};
use crate::corefile::Location;
use crate::logging::Escaped;

pub(super) fn run(server: &Remote) -> Result<Output, Error> {
    let status: Status = server.ask(&Request::Status)?;
    Ok(Output { success: status.ready, ..server.render(&status, show_status)? })
}

fn show_status(status: &Status) -> String {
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
    head.extend(status.fallback.iter().map(|cause| format!("  {}\n", Escaped(cause))));
    if let Some(cause) = status.service_watch.as_ref().and_then(|it| it.trouble.as_ref()) {
        head +=
            &format!("  service_watch keeps Services' names for only 5 s: {}\n", Escaped(cause));
    }
    if status.kernel_cache.as_ref().is_some_and(|it| it.outage) {
        head += "  the cluster's DNS answers no pod, so pods get their expired answers\n";
    }
    if let Some(cause) = status.kernel_cache.as_ref().and_then(|it| it.policy_trouble.as_ref()) {
        head += &format!(
            "  pods keep their answers when a network policy changes: {}\n",
            Escaped(cause)
        );
    }
    if let Some(ProblemReport { file, line, message, .. }) = &status.reload_error {
        let cause = format!("{}: {message}", Location::line_of(file, *line, ""));
        head += &format!("  the Corefile was not reloaded: {}\n", Escaped(&cause));
    }
    paragraphs([
        head,
        show_sources(&status.sources),
        show_upstreams(&status.upstreams),
        show_caches(&status.caches),
        status.search_shortcut.as_ref().map(show_search_shortcut).unwrap_or_default(),
        status.kernel_cache.as_ref().map(show_kernel_cache).unwrap_or_default(),
    ])
}

fn show_sources(sources: &[SourceStatus]) -> String {
    let row = |source: &SourceStatus| {
        let is_ambiguous = sources.iter().filter(|it| it.source == source.source).count() > 1;
        [
            match &source.zone {
                Some(zone) if is_ambiguous => format!("{} ({zone})", source.source),
                _ => source.source.clone(),
            },
            source.kind.as_str().into(),
            source.records.to_string(),
            source.skipped.to_string(),
            age(source.age_seconds),
            source.trouble.clone().unwrap_or_else(|| "synced".into()),
        ]
    };
    table(["SOURCE", "KIND", "RECORDS", "SKIPPED", "AGE", "STATE"], sources.iter().map(row))
}

fn show_upstreams(upstreams: &[UpstreamStatus]) -> String {
    let row = |upstream: &UpstreamStatus| {
        let minute = &upstream.last_minute;
        let replies = minute.replies.iter().map(|(rcode, count)| format!("{count} {rcode}"));
        let unusable =
            (minute.other_failures > 0).then(|| format!("{} failed", minute.other_failures));
        [
            upstream.address.clone(),
            state(upstream),
            upstream.directive.clone(),
            minute.queries.to_string(),
            minute.timeouts.to_string(),
            minute.mean_ms.map_or("-".into(), latency),
            minute.max_ms.map_or("-".into(), latency),
            Vec::from_iter(replies.chain(unusable)).join(", "),
        ]
    };
    let heads =
        ["UPSTREAM", "STATE", "DIRECTIVE", "QUERIES/MIN", "TIMEOUTS", "MEAN", "MAX", "REPLIES"];
    table(heads, upstreams.iter().map(row))
}

fn show_caches(caches: &[CacheStatus]) -> String {
    let row = |CacheStatus { block, entries, bytes, last_minute }: &CacheStatus| {
        let queries = last_minute.hits + last_minute.misses;
        let hits = share(last_minute.hits, queries);
        [block.clone(), entries.to_string(), bytes.to_string(), queries.to_string(), hits]
    };
    table(["CACHE", "ENTRIES", "BYTES", "QUERIES/MIN", "HITS"], caches.iter().map(row))
}

fn show_search_shortcut(status: &SearchShortcutStatus) -> String {
    let Some(cause) = &status.cause else { return "search_shortcut is on\n".into() };
    let line = cause.text.as_ref().map(|text| format!("  {}\n", Escaped(text)));
    format!("search_shortcut is off: {}\n{}", Escaped(&cause.reason), line.unwrap_or_default())
}

fn show_kernel_cache(status: &KernelCacheStatus) -> String {
    let state = match &status.trouble {
        Some(trouble) => trouble.clone(),
        None if status.interfaces.is_empty() => "no pod found".into(),
        None => "on".into(),
    };
    let row =
        [count(status.pods, "pod"), status.entries.to_string(), status.replies.to_string(), state];
    let given_up = status.given_up.iter().filter(|(_, count)| **count > 0);
    let given_up = given_up.map(|(reason, count)| [reason.as_str().into(), count.to_string()]);
    paragraphs([
        table(["KERNEL CACHE", "ENTRIES", "REPLIES", "STATE"], [row]),
        table(["GIVEN UP TO COREDNS", "QUERIES"], given_up),
    ])
}
