//! Why a name resolves as it does. It asks the pipeline's own decision, and sends nothing upstream.

use std::net::IpAddr;
use std::time::Instant;

use hickory_proto::op::Message;

use super::report::{Explanation, Resolution};
use super::{Service, inventory};
use crate::config::Action;
use crate::pipeline::{Block, Decision};
use crate::wire::{
    Answer, Name, Protocol, Query, Question, Rcode, RecordType, Style, Ttl, write_reply,
};
use crate::zone::{Finding, Reason};

/// One explanation for each block that some listener would give the name to.
pub(super) fn explain(
    service: &Service,
    name: &Name,
    record_type: RecordType,
    client: IpAddr,
) -> Vec<Explanation> {
    let packet = Question::probe(name.clone(), record_type, true).encode(0, None);
    let query = Query::parse(&packet).expect("our own query");
    let mut explanations: Vec<Explanation> = Vec::new();
    for router in &service.routers {
        let block = router.route(name.view(), record_type).map(|route| &*route.block);
        let title = block.map(|block| block.config.to_string());
        if let Some(same) = explanations.iter_mut().find(|explanation| explanation.block == title) {
            same.listening.push(router.address);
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
        };
        if let Some(block) = block {
            explanation.describe(block, &query, client);
        }
        explanations.push(explanation);
    }
    explanations
}

impl Explanation {
    fn describe(&mut self, block: &Block, query: &Query<'_>, client: IpAddr) {
        let name = query.name();
        let tables = block.sources.tables();
        match block.decide(&tables, query, client, Instant::now()) {
            Decision::Transfer => self.reason = "zone transfers are not served".into(),
            Decision::Acl(action) => {
                let (rcode, verb) = match action {
                    Action::Block => (Some(Rcode::REFUSED), "blocks"),
                    Action::Filter => (Some(Rcode::NOERROR), "filters"),
                    Action::Drop | Action::Allow => (None, "drops"),
                };
                (self.rcode, self.reason) = (
                    rcode.map(|rcode| rcode.to_string()),
                    format!("`acl` {verb} this query from {client}"),
                );
            }
            Decision::Local(finding) => self.describe_local(block, query, &finding, client),
            Decision::Cached(cache, hit) => {
                let state = match hit.is_stale() {
                    false => format!("it expires in {} s", hit.remaining()),
                    true if cache.must_verify(&hit) => {
                        "it has expired, and is served if the upstream fails".into()
                    }
                    true => "it has expired, and is served while it is fetched again".into(),
                };
                (self.outcome, self.reason) = (
                    Resolution::Cached,
                    format!("an upstream said so {} s ago; {state}", hit.age.as_secs()),
                );
                self.show(query, hit.entry.answer.view(), cache.ttl(&hit));
            }
            Decision::Forward if block.resolver.forwarders_for(name).next().is_none() => {
                (self.outcome, self.rcode) =
                    (Resolution::Failed, Some(Rcode::SERVFAIL.to_string()));
                self.reason = "no source holds or owns the name, and no `forward` takes it".into();
            }
            Decision::Forward => {
                (self.outcome, self.rcode) = (Resolution::Forwarded, None);
                self.reason = "no source holds or owns the name, and it is not cached".into();
            }
        }
        if matches!(self.outcome, Resolution::Forwarded | Resolution::Cached) {
            self.upstreams =
                inventory::upstreams(block, |forwarder| forwarder.plan.settings.handles(name));
        }
        for binding in block.sources.bindings() {
            let feed = binding.feed();
            if binding.scope.covers(name) {
                self.notes.extend(
                    feed.condition()
                        .trouble
                        .map(|trouble| format!("{} is out of sync: {}", feed.label, trouble.cause)),
                );
            } else if let Some(record) =
                feed.snapshot().records.iter().find(|record| record.name == name)
            {
                self.notes.push(format!(
                    "{} has the name, but it is outside that directive's zones",
                    record.origin
                ));
            }
        }
    }

    fn describe_local(
        &mut self,
        block: &Block,
        query: &Query<'_>,
        finding: &Finding<'_>,
        client: IpAddr,
    ) {
        let name = query.name();
        let source = finding.source.as_str();
        let but = if finding.answer.counts.answer == 0 { ", but not with this type" } else { "" };
        self.outcome = Resolution::Local;
        self.reason = match finding.reason {
            Reason::Held => format!("`{source}` holds the name{but}"),
            Reason::Wildcard => format!("a wildcard in `{source}` matches the name{but}"),
            Reason::Apex => format!("the name is the top of a zone that `{source}` owns"),
            Reason::OnlyDescendants => format!(
                "`{source}` owns the zone, and has addresses only below this name or for other clients"
            ),
            Reason::Unknown => format!("`{source}` owns the zone, and no source holds the name"),
            Reason::NotSynced => {
                format!("`{source}` has not synced yet, so the name cannot be denied")
            }
        };
        let ttl =
            block.resolver.cache_for(name).map_or(Ttl::Keep, |cache| cache.cap(finding.answer));
        self.show(query, finding.answer, ttl);
        self.records =
            inventory::records(block, client.is_loopback(), |record| match finding.reason {
                Reason::Wildcard => {
                    record.name.is_wildcard() && record.name.parent() == name.parent()
                }
                Reason::Held if name.is_reverse() => Name::reverse(record.address).view() == name,
                _ => record.name == name,
            });
    }

    fn show(&mut self, query: &Query<'_>, answer: Answer<'_>, ttl: Ttl) {
        let mut reply = Vec::new();
        write_reply(
            query,
            answer,
            Style { protocol: Protocol::Tcp, bufsize: None, ttl, shuffle: None },
            &mut reply,
        );
        self.rcode = Some(answer.rcode.to_string());
        match Message::from_vec(&reply) {
            Ok(message) => self.answer = message.answers.iter().map(ToString::to_string).collect(),
            Err(error) => self.notes.push(format!("the records cannot be shown: {error}")),
        }
    }
}
