//! `sidecar-dns explain`.

use std::net::IpAddr;

use clap::Args;
use serde::Serialize;

use super::pods::{OnePod, Pod};
use super::remote::{Remote, addresses, show_records, show_upstreams};
use super::resolver::{DnsSpec, KnownFrom, PodResolver};
use super::table::{age, count, paragraphs};
use super::{Error, Output};
use crate::admin::report::{
    Explanation, HeldAnswer, LiveAnswer, PodAddresses, PodEntry, PodQuery, PodStep, Request,
    StepSource,
};
use crate::logging::Escaped;
use crate::wire::{Name, RecordType};

#[derive(Args)]
pub(super) struct Explain {
    /// A name, or an address to look up in reverse
    name: String,
    /// The record type [default: A, or PTR for an address]
    #[arg(value_name = "TYPE")]
    record_type: Option<RecordType>,
    /// The client's address, which matters to `acl` and `loopback`
    #[arg(long, value_name = "IP", default_value = "127.0.0.1", conflicts_with = "pod")]
    from: IpAddr,
    /// Also ask an upstream now, and show its answer beside what is cached
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    pod: OnePod,
    #[command(flatten)]
    spec: DnsSpec,
    #[command(flatten)]
    server: Remote,
}

impl Explain {
    pub fn run(self) -> Result<Output, Error> {
        let (name, usual_type) = match self.name.parse() {
            Ok(address) => (Name::reverse(address), RecordType::PTR),
            Err(_) => (
                Name::from_escaped(&self.name)
                    .map_err(|error| format!("`{}` is not a name: {error}", self.name))?,
                RecordType::A,
            ),
        };
        if let Some(pod) = self.pod.find()? {
            return self.follow(pod, name, usual_type);
        }
        let request = Request::Explain {
            name,
            record_type: self.record_type.unwrap_or(usual_type).0,
            client: self.from.to_canonical(),
            live: self.live,
        };
        let explanations: Vec<Explanation> = self.server.ask(&request)?;
        self.server.render(&explanations, |explanations| {
            paragraphs(explanations.iter().map(show_explanation))
        })
    }

    /// Goes through the pod's search list as its resolver would, up to the first name that is known to have records.
    fn follow(&self, pod: Pod, name: Name, usual_type: RecordType) -> Result<Output, Error> {
        let (resolver, pod) = (self.spec.resolver_of(&pod), pod.identity);
        let is_reverse = usual_type == RecordType::PTR;
        let has_only_v6 = pod.addresses.iter().all(IpAddr::is_ipv6);
        let usual_type = if has_only_v6 && !is_reverse { RecordType::AAAA } else { usual_type };
        let record_type = self.record_type.unwrap_or(usual_type);
        let mut steps = Vec::new();
        for name in resolver.candidates(&name, is_reverse || self.name.ends_with('.')) {
            let step: PodStep = self.server.ask(&Request::ExplainPod(PodQuery {
                pod: pod.clone(),
                nameserver: resolver.nameserver,
                name,
                record_type: record_type.0,
                live: self.live,
            }))?;
            let is_found = match &step.live {
                Some(live) if step.rcode.is_none() => !live.answer.is_empty(),
                _ => !step.answer.is_empty(),
            };
            steps.push(step);
            if is_found {
                break;
            }
        }
        let (record_type, PodAddresses { name: pod, addresses, .. }) =
            (record_type.to_string(), pod);
        self.server.render(&PodLookup { pod, addresses, record_type, resolver, steps }, show_lookup)
    }
}

#[derive(Serialize)]
struct PodLookup {
    pod: String,
    addresses: Vec<IpAddr>,
    #[serde(rename = "type")]
    record_type: String,
    resolver: PodResolver,
    steps: Vec<PodStep>,
}

fn show_lookup(lookup: &PodLookup) -> String {
    let PodResolver { nameserver, search, ndots, origin } = &lookup.resolver;
    let mut head = format!(
        "{} asks {} with ndots:{ndots}",
        lookup.pod,
        nameserver.map_or("the cluster's DNS".into(), |it| it.to_string())
    );
    let search = search.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
    head += &if search.is_empty() {
        ", and has no search list".into()
    } else {
        format!(", and searches {search}")
    };
    let mut head = vec![head];
    if *origin == KnownFrom::Assumed {
        head.push("  the container runtime has not noted the pod's resolv.conf, so these are the defaults; see --dns-policy".into());
    }
    let steps = lookup.steps.iter().map(|step| show_step(step, &lookup.record_type));
    paragraphs([text(&head)].into_iter().chain(steps))
}

fn show_step(step: &PodStep, record_type: &str) -> String {
    let source = match step.source {
        StepSource::Entry => "from the pod's entry",
        StepSource::SearchShortcut => "from the search shortcut",
        StepSource::Server => "from the server",
        StepSource::Cache => "from the server's cache",
        StepSource::Upstream => "on to the server's upstream",
        StepSource::Cluster => "on to the cluster's DNS",
    };
    let rcode = step.rcode.as_ref().map(|rcode| format!("{rcode}, ")).unwrap_or_default();
    let mut lines = vec![format!("{} {record_type}: {rcode}{source}", step.name)];
    lines.extend(answer_lines(&step.answer, &step.entries));
    lines.extend(step.live.iter().flat_map(live_lines));
    if !matches!(step.source, StepSource::Entry | StepSource::Cluster) {
        lines.push(format!("  why     {}", step.reason));
    }
    text(&lines)
}

/// A pod's entries may differ, so each is shown with its own records.
fn answer_lines(answer: &[String], entries: &[PodEntry]) -> Vec<String> {
    let records =
        |records: &[String]| Vec::from_iter(records.iter().map(|it| format!("  answer  {it}")));
    let mut lines = if entries.is_empty() { records(answer) } else { Vec::new() };
    for PodEntry { client, rcode, answer, age_seconds, ttl, expired } in entries {
        let ttl = ttl.map(|ttl| format!(", TTL {ttl}")).unwrap_or_default();
        let remark = if *expired { ", expired but kept for the outage" } else { "" };
        lines.push(format!(
            "  entry   {rcode} for {client}, {} old{ttl}{remark}",
            age(*age_seconds)
        ));
        lines.extend(records(answer));
    }
    lines
}

fn live_lines(LiveAnswer { rcode, answer, upstream }: &LiveAnswer) -> Vec<String> {
    let from = upstream.map(|it| format!(" from {it}")).unwrap_or_default();
    let head = format!("{rcode}{from}");
    [&head].into_iter().chain(answer).map(|it| format!("  live    {it}")).collect()
}

fn text(lines: &[String]) -> String {
    lines.iter().map(|line| format!("{}\n", Escaped(line))).collect()
}

fn show_explanation(explanation: &Explanation) -> String {
    let Explanation { name, record_type, outcome, rcode, answer, held, live, .. } = explanation;
    let outcome = format!("{outcome:?}").to_lowercase();
    let rcode = rcode.as_ref().map(|rcode| format!("{rcode}, ")).unwrap_or_default();
    let mut lines = vec![format!("{name} {record_type}: {rcode}{outcome}")];
    lines.extend(answer_lines(answer, &explanation.entries));
    for HeldAnswer { pods, rcode, answer } in held {
        lines.push(format!("  held    {rcode} in {}: {}", count(*pods, "pod"), answer.join(", ")));
    }
    lines.extend(live.iter().flat_map(live_lines));
    let Explanation { reason, block, listening, notes, records, upstreams, .. } = explanation;
    let block = block.as_deref().unwrap_or("none");
    lines.push(format!("  why     {reason}"));
    lines.push(format!("  block   {block} on {}", addresses(listening)));
    lines.extend(notes.iter().map(|note| format!("  note    {note}")));
    paragraphs([text(&lines), show_records(records), show_upstreams(upstreams)])
}
