//! Why a name resolves as it does. It runs the driver that serves queries, and sends nothing upstream unless
//! it is asked for a live answer.

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;

use super::report::{Explanation, LiveAnswer};
use crate::app::without_repeats;
use crate::chain::{Arrival, Driver, DryRun, Reply, Resolution, Route, Step, Trace};
use crate::pipeline::{Router, Service};
use crate::pods::{Holdings, PodCache};
use crate::wire::{
    Form, Lookup, Name, Protocol, Query, Question, Rcode, RecordType, ResourceRecord,
};
use crate::zone::file::data_text;

/// One explanation for each block that some listener would give the name to.
pub(super) fn explain(
    service: &Service,
    kernel_cache: Option<&Arc<PodCache>>,
    name: &Name,
    record_type: RecordType,
    client: IpAddr,
    live: Option<&Handle>,
) -> Vec<Explanation> {
    let packet = Question::probe(name.clone(), record_type, true).encode(0, Form::BARE);
    let query = Query::parse(&packet).expect("our own query");
    let holdings = kernel_cache.map(|it| it.holdings(&query));
    let mut explanations: Vec<Explanation> = Vec::new();
    for router in &service.routers {
        let route = router.routes.find(&Lookup::of(&query));
        let title = route.map(|route| route.chain.title.clone());
        let for_pods = holdings.as_ref().map(|it| it.explain(router, &query)).unwrap_or_default();
        if let Some(same) = explanations.iter_mut().find(|explanation| explanation.block == title) {
            same.listening.push(router.address);
            same.notes = without_repeats([&same.notes[..], &for_pods].concat());
            continue;
        }
        let mut explanation = Explanation {
            name: name.clone(),
            record_type: record_type.to_string(),
            block: title,
            listening: vec![router.address],
            outcome: Resolution::Refused,
            reason: "no server block's zone contains the name".into(),
            rcode: Some(Rcode::REFUSED.to_string()),
            answer: Vec::new(),
            records: Vec::new(),
            upstreams: Vec::new(),
            notes: Vec::new(),
            held: holdings.as_ref().map(Holdings::answers).unwrap_or_default(),
            live: None,
        };
        if let Some(route) = route {
            let arrival = Arrival {
                client: (client, 0).into(),
                local: router.address.ip(),
                protocol: Protocol::Udp,
                time: Instant::now(),
            };
            explanation.describe(router, route, &query, &arrival);
            explanation.notes.extend(for_pods);
            explanation.live =
                live.and_then(|runtime| ask(runtime, router, route, &query, &arrival));
        }
        explanations.push(explanation);
    }
    explanations
}

impl Explanation {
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
    let line = |record: &ResourceRecord| {
        let ResourceRecord { owner, ttl, class, record_type, .. } = record;
        format!("{} {ttl} {class} {record_type} {}", owner.view().fqdn(), data_text(record))
    };
    reply.sections(query.name()).answer.iter().map(line).collect()
}

/// Past the cache, which stays as it is. It blocks.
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
