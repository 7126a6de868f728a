//! Why a name resolves as it does. It runs the driver that serves queries, and sends nothing upstream unless
//! it is asked for a live answer.

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;

use super::report::{Explanation, LiveAnswer, PodEntry, PodQuery, PodStep, StepSource};
use crate::app::{Instance, without_repeats};
use crate::chain::{Arrival, Driver, DryRun, Reply, Resolution, Route, Step, Trace};
use crate::pipeline::{Pipeline, Router};
use crate::pods::{Destination, PodCache, PodQuestion};
use crate::wire::{Form, Lookup, Name, Protocol, Query, Question, Rcode, RecordType};
use crate::zone::file::record_text;

/// One explanation for each block that some listener would give the name to.
pub(super) fn explain(
    pipeline: &Pipeline,
    kernel_cache: Option<&Arc<PodCache>>,
    name: &Name,
    record_type: RecordType,
    client: IpAddr,
    live: Option<&Handle>,
) -> Result<Vec<Explanation>, String> {
    let packet = Question::probe(name.clone(), record_type, true).encode(0, Form::BARE);
    let query = Query::parse(&packet).expect("our own query");
    let holdings = kernel_cache.map(|it| it.holdings(&query)).transpose()?;
    let mut explanations: Vec<Explanation> = Vec::new();
    for router in &pipeline.routers {
        let title = router.routes.find(&Lookup::of(&query)).map(|route| &route.chain.title);
        let index = explanations.iter().position(|it| it.block.as_ref() == title);
        let explanation = match index {
            Some(index) => &mut explanations[index],
            None => explanations.push_mut(Explanation::new(router, &query, client, live)),
        };
        explanation.listening.push(router.address);
        if let Some(holdings) = &holdings {
            let for_pods = holdings.explain(router, &query);
            explanation.notes = without_repeats([&explanation.notes[..], &for_pods].concat());
            explanation.held = holdings.answers();
            explanation.add_entries(holdings.of_client(client, router));
        }
    }
    Ok(explanations)
}

/// What one pod gets for one name.
pub(super) fn explain_for_pod(instance: &Instance, asked: &PodQuery) -> Result<PodStep, String> {
    let PodQuery { pod, nameserver, name, record_type, live } = asked;
    let packet =
        Question::probe(name.clone(), RecordType(*record_type), true).encode(0, Form::BARE);
    let query = Query::parse(&packet).expect("our own query");
    let question = match instance.running_kernel_cache() {
        Some(cache) => cache.follow(pod, *nameserver, &query)?,
        None => at_socket(instance, *nameserver),
    };
    let PodQuestion { router, entries, destination } = question.ok_or_else(|| {
        let server = nameserver.map_or("the cluster's DNS".into(), |it| it.to_string());
        format!(
            "the pod `{}` asks {server}, and this server sees no query to that address",
            pod.name
        )
    })?;
    let of_family =
        |it: &&IpAddr| it.is_ipv4() == nameserver.unwrap_or(router.address.ip()).is_ipv4();
    let client = pod.addresses.iter().find(of_family).or(pod.addresses.first());
    let client = *client.ok_or_else(|| format!("the pod `{}` has no address", pod.name))?;

    let mut explanation =
        Explanation::new(&router, &query, client, live.then_some(&instance.environment.runtime));
    let source = match (destination, explanation.outcome) {
        _ if !entries.is_empty() => StepSource::Entry,
        (Destination::Denied { parent, left }, _) => {
            (explanation.rcode, explanation.answer) =
                (Some(Rcode::NXDOMAIN.to_string()), Vec::new());
            explanation.reason = format!(
                "the cluster's DNS has denied {parent}; for {} s more, so is each name below it, for any pod that has had a reply in the last minute",
                left.as_secs()
            );
            StepSource::SearchShortcut
        }
        (Destination::Server, Resolution::Cached) => StepSource::Cache,
        (Destination::Server, Resolution::Forwarded) => StepSource::Upstream,
        (Destination::Server, _)
        | (Destination::OwnData, Resolution::Local | Resolution::Refused) => StepSource::Server,
        (Destination::OwnData | Destination::Cluster, _) => {
            (explanation.rcode, explanation.answer) = (None, Vec::new());
            explanation.reason =
                "the pod has no entry, so its query goes on to the cluster's DNS".into();
            StepSource::Cluster
        }
    };
    explanation.add_entries(entries);
    let Explanation { name, reason, rcode, answer, entries, live, .. } = explanation;
    Ok(PodStep { name, source, reason, rcode, answer, entries, live })
}

/// Without the transparent cache, the server sees a pod's query only if it goes to one of the server's sockets.
fn at_socket(instance: &Instance, nameserver: Option<IpAddr>) -> Option<PodQuestion> {
    let takes = |it: IpAddr| it.is_unspecified() || nameserver.is_none_or(|asked| asked == it);
    let address = *instance.sockets.lock().iter().find(|it| takes(it.ip()))?;
    let router = instance.pipeline.load().routers.iter().find(|it| it.address == address)?.clone();
    Some(PodQuestion { router, entries: Vec::new(), destination: Destination::Server })
}

impl Explanation {
    /// Explains what the server's pipeline does, leaving out the transparent cache.
    fn new(router: &Router, query: &Query<'_>, client: IpAddr, live: Option<&Handle>) -> Self {
        let route = router.routes.find(&Lookup::of(query));
        let mut explanation = Self {
            name: query.name().to_name(),
            record_type: query.record_type.to_string(),
            block: route.map(|route| route.chain.title.clone()),
            listening: Vec::new(),
            outcome: Resolution::Refused,
            reason: "no server block's zone contains the name".into(),
            rcode: Some(Rcode::REFUSED.to_string()),
            answer: Vec::new(),
            records: Vec::new(),
            upstreams: Vec::new(),
            notes: Vec::new(),
            held: Vec::new(),
            entries: Vec::new(),
            live: None,
        };
        if let Some(route) = route {
            let arrival = Arrival {
                client: (client, 0).into(),
                local: router.address.ip(),
                protocol: Protocol::Udp,
                time: Instant::now(),
            };
            explanation.describe(router, route, query, &arrival);
            explanation.live =
                live.and_then(|runtime| ask(runtime, router, route, query, &arrival));
        }
        explanation
    }

    /// A pod's entry answers before the server sees the query.
    fn add_entries(&mut self, entries: Vec<PodEntry>) {
        self.entries.extend(entries);
        let Some(newest) = self.entries.iter().min_by_key(|it| it.age_seconds) else { return };
        (self.rcode, self.answer) = (Some(newest.rcode.clone()), newest.answer.clone());
        self.outcome = Resolution::Cached;
        self.reason = format!("this pod has had an entry for {} s", newest.age_seconds);
        if newest.expired {
            self.reason += "; it has expired, but the cluster's DNS answers no pod";
        }
    }

    fn describe(
        &mut self,
        router: &Router,
        route: &Arc<Route>,
        query: &Query<'_>,
        arrival: &Arrival,
    ) {
        let run = DryRun { trace: Some(RefCell::default()), ..DryRun::default() };
        let driver = Driver::new(&router.routes, route, arrival).dry(&run);
        let step = driver.next(&Lookup::of(query));
        let Trace { conclusion, notes, records, upstreams, .. } =
            run.trace.unwrap_or_default().into_inner();
        (self.outcome, self.reason) = conclusion.unwrap_or((Resolution::Local, String::new()));
        // Inner lookups pass the same directives again.
        (self.notes, self.records) = (without_repeats(notes), without_repeats(records));
        (self.upstreams, self.rcode) = (upstreams, None);
        match step {
            Step::Reply(reply) => self.show(query, &reply),
            Step::Wait(_) => self.outcome = Resolution::Forwarded,
            Step::Drop => {}
        }
        if route.chain.stages.iter().any(|stage| stage.handler.depends_on_client()) {
            let client = arrival.client.ip();
            self.notes
                .push(format!("this is for a client at {client}; others may differ (see --from)"));
        }
    }

    fn show(&mut self, query: &Query<'_>, reply: &Reply) {
        self.rcode = Some(reply.rcode.to_string());
        self.answer = lines(query, reply);
    }
}

fn lines(query: &Query<'_>, reply: &Reply) -> Vec<String> {
    reply.sections(query.name()).answer.iter().map(record_text).collect()
}

/// Asks the upstream now, without reading or filling the cache. It blocks.
fn ask(
    runtime: &Handle,
    router: &Router,
    route: &Arc<Route>,
    query: &Query<'_>,
    arrival: &Arrival,
) -> Option<LiveAnswer> {
    let step = Driver::new(&router.routes, route, arrival).without_cache().next(&Lookup::of(query));
    let Step::Wait(reply) = step else { return None };
    let reply = runtime.block_on(runtime.spawn(reply)).ok()?;
    let upstream = reply.upstream.as_ref().map(|it| it.address.socket);
    Some(LiveAnswer { rcode: reply.rcode.to_string(), answer: lines(query, &reply), upstream })
}
