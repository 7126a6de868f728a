//! `sidecar-dns status`.

use super::remote::{Remote, addresses, state};
use super::symptoms::symptoms;
use super::table::{age, count, latency, paragraphs, share, table};
use super::{Error, Output};
use crate::admin::report::{
    CacheStatus, KernelCacheStatus, PodQueries, Request, SearchShortcutStatus, SourceStatus,
    Status, UNSEEN, UpstreamStatus,
};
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
    let lines = symptoms(status).into_iter().filter_map(|it| it.line);
    head.extend(lines.map(|line| format!("  {}\n", Escaped(&line))));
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
        None if status.pods + status.left_out_pods == 0 => "no pod found".into(),
        None if status.observe_only => "observing only".into(),
        None => "on".into(),
    };
    let row =
        [count(status.pods, "pod"), status.entries.to_string(), status.replies.to_string(), state];
    let given_up = status.given_up.iter().filter(|(_, count)| **count > 0);
    let given_up = given_up.map(|(reason, count)| [reason.as_str().into(), count.to_string()]);
    paragraphs([
        table(["KERNEL CACHE", "ENTRIES", "REPLIES", "STATE"], [row]) + &show_unserved(status),
        show_namespaces(status),
        table(["GIVEN UP TO COREDNS", "QUERIES"], given_up),
    ])
}

/// Lists the pods whose queries are in none of the transparent cache's figures.
fn show_unserved(status: &KernelCacheStatus) -> String {
    let left_out = [
        (status.left_out_pods, "left out by namespace or annotation"),
        (status.unidentified_pods, "left out as unidentified"),
        (status.skipped_pods, "could not be attached to"),
    ];
    let left_out = left_out.into_iter().map(|(pods, why)| (pods, why.to_owned()));
    let others =
        status.other_servers.iter().map(|it| (it.pods, format!("asking {} instead", it.address)));
    let lines = left_out.chain(others).filter(|(pods, _)| *pods > 0);
    let mut text =
        String::from_iter(lines.map(|(pods, why)| format!("  {} {why}\n", count(pods, "pod"))));
    if status.pods > 0 {
        text += &format!("  {UNSEEN}\n");
    }
    text
}

fn show_namespaces(status: &KernelCacheStatus) -> String {
    let row =
        |(name, PodQueries { counts, slow, mean_wait_ms, max_wait_ms }): (&str, &PodQueries)| {
            let saved = if status.observe_only { counts.avoidable } else { counts.kernel };
            [
                name.into(),
                counts.total().to_string(),
                share(saved, counts.total()),
                counts.cluster.to_string(),
                counts.rescued.to_string(),
                counts.lost.to_string(),
                slow.to_string(),
                mean_wait_ms.map_or("-".into(), latency),
                max_wait_ms.map_or("-".into(), latency),
            ]
        };
    let used = status.namespaces.iter().filter(|it| it.last_minute.counts.total() > 0);
    let each = used.map(|it| (&*it.namespace, &it.last_minute));
    let all = (status.namespaces.len() > 1).then_some(("(all)", &status.last_minute));
    let saved = if status.observe_only { "WOULD SAVE" } else { "IN KERNEL" };
    let heads = [
        "NAMESPACE",
        "QUERIES/MIN",
        saved,
        "TO COREDNS",
        "RESCUED",
        "LOST",
        "SLOW",
        "MEAN WAIT",
        "MAX WAIT",
    ];
    table(heads, each.chain(all).map(row))
}
