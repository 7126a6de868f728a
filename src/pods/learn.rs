//! Matches the replies that arrive at a pod to its queries, and makes entries of them.

use std::collections::BTreeSet;
use std::time::Duration;

use zerocopy::transmute;

use super::entry::{KernelEntry, Life};
use super::frame::Datagram;
use super::layout::{Event, monotonic_ns};
use super::observe::{self, Summary};
use super::pod::{Flow, MAX_OUTSTANDING, Origin, Pending, Purpose};
use super::retry::{Tries, between};
use super::state::State;
use super::view::{RoutePlan, View};
use crate::cache::{Lifetime, Subjects};
use crate::chain::{Arrival, Driver, DryRun, Plugin, Step};
use crate::directive::plugin_named;
use crate::wire::{
    Answer, Flags, Lookup, Query, Question, ReplyError, Sections, StoredAnswer, Written,
    parse_reply,
};

/// glibc's wait for a reply. A later one finds the client gone.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// For our own queries, of which many go to a dead replica.
const MAX_OWN_WAIT: Duration = Duration::from_secs(1);
/// Bounds how long the kernel gives our own answers for a server that hangs, and how long an unused one takes room.
const MAX_LOCAL_LIFE: Duration = Duration::from_secs(30);

/// Who made a reply.
#[derive(Clone, Copy)]
pub enum Author {
    /// The intercepted server.
    Cluster,
    /// This directive, from our own data.
    Local(Plugin),
    /// Our pipeline, from what an upstream said.
    Relayed,
}

/// A conclusive reply, on its way to the pod.
pub struct Answered<'a> {
    pub origin: &'a Origin,
    pub query: &'a Query<'a>,
    pub message: &'a [u8],
    pub answer: Answer<'a>,
    pub author: Author,
    pub time_ns: u64,
}

impl Origin {
    pub fn arrival(&self, now_ns: u64) -> Arrival {
        let took = Duration::from_nanos(now_ns.saturating_sub(self.time_ns));
        observe::arrival(self.client.address, self.server.address, took)
    }
}

impl State {
    /// Notes a query that is on its way. It is forgotten if the pod has too many.
    pub fn expect_reply(&mut self, origin: Origin, packet: &[u8], purpose: Purpose) -> Option<()> {
        let (view, query) = (self.views.get(origin.view)?, Query::parse(packet)?);
        if view.is_intercepted && !purpose.is_own() {
            let route = view.router.routes.find(&Lookup::of(&query));
            route.inspect(|route| observe::passed(route, &query, &origin.arrival(origin.time_ns)));
        }
        let (pod, flow) =
            (self.pods.get_mut(&origin.pod)?, Flow::new(origin.client, origin.server, packet)?);
        let count =
            |is_own| pod.pending.values().filter(|it| it.purpose.is_own() == is_own).count();
        if pod.pending.len() >= MAX_OUTSTANDING && count(purpose.is_own()) >= MAX_OUTSTANDING {
            return None;
        } else if purpose.is_own() {
            let key: [u8; _] = transmute!(flow.own_query(origin.pod));
            self.own_queries.insert(key, 0, 0).ok()?;
        } else if view.is_intercepted {
            self.outage.note_query(&mut pod.contact, origin.time_ns);
            pod.retries.earn();
        }
        // Of a query that is sent twice, the reply may be to the first.
        if pod.pending.get(&flow).is_none_or(|first| *first.query != *packet) {
            pod.pending.insert(
                flow,
                Pending { origin, query: packet.into(), purpose, tries: Tries::default() },
            );
        }
        Some(())
    }

    pub fn note_reply(&mut self, event: &Event, reply: &Datagram<'_>) -> Option<()> {
        let flow = Flow::new(reply.to, reply.from, reply.payload)?;
        let pod = self.pods.get_mut(&event.pod)?;
        let asked = Query::parse(&pod.pending.get(&flow)?.query)?;
        let parsed =
            parse_reply(reply.payload, &Question::of(&Lookup::of(&asked)), asked.edns.is_some());
        if matches!(parsed, Err(ReplyError::Mismatch))
            || reply.is_whole() && !reply.has_right_checksum()
        {
            return None;
        }
        let written = Written { size: reply.size, ..Written::of(reply.payload)? };
        let mut pending = pod.pending.remove(&flow)?;
        let (sent, view) = (pending.origin, self.views.get(pending.origin.view)?.clone());
        if view.is_intercepted || pending.purpose.is_own() {
            self.note_contact(&sent, written.rcode, pending.purpose);
            self.note_answer(&sent, written.rcode, pending.purpose, event.time_ns);
        }
        if pending.purpose.is_own() {
            self.end_own_query(&sent, &flow);
            let Purpose::Retry(original) = pending.purpose else { return None };
            let is_usable =
                reply.is_whole() && parsed.as_ref().is_ok_and(|it| it.view().rcode.is_conclusive());
            pending = self.relay(
                &sent,
                (original, &pending.query),
                is_usable.then_some(reply.payload),
                event.time_ns,
            )?;
        }
        let Pending { origin, query: packet, purpose, .. } = pending;
        let query = Query::parse(&packet)?;
        let (plan, arrival) = (view.plan_for(&Lookup::of(&query))?, origin.arrival(event.time_ns));
        if view.is_intercepted {
            let answer = parsed.as_ref().ok().map(StoredAnswer::view);
            observe::answered_by_cluster(
                &plan.route,
                &query,
                &arrival,
                (&written, answer),
                sent.server.address,
            );
        }
        // After a reply that we missed, this may be a second one, which the pod does not take.
        let is_first = event.missed_replies == origin.missed_replies;
        let stored = parsed.ok().filter(|it| it.view().rcode.is_conclusive())?;
        let author = match view.is_intercepted {
            _ if purpose != Purpose::Keep || !is_first || !reply.is_whole() => None,
            true => Some(Author::Cluster),
            false => author_of(&view, plan, &query, &arrival, stored.view()),
        };
        let (message, answer, time_ns) = (reply.payload, stored.view(), event.time_ns);
        let answered = author.map(|author| Answered {
            origin: &origin,
            query: &query,
            message,
            answer,
            author,
            time_ns,
        });
        if answered.and_then(|it| self.keep(plan, &it)).is_none() {
            // Even an answer that cannot be kept outdates the one before it.
            self.change_entries(|entries, count| entries.forget(origin.owner(), &packet, count));
        }
        Some(())
    }

    pub fn keep(&mut self, plan: &RoutePlan, answered: &Answered<'_>) -> Option<()> {
        let Answered { origin, query, message, answer, author, time_ns } = *answered;
        let (lookup, written) = (Lookup::of(query), Written::of(message)?);
        let is_ours = !matches!(author, Author::Cluster);
        if !answer.rcode.is_conclusive()
            || written.flags.has(Flags::TC)
            // The next reply must have another subset of the addresses.
            || written.answers < answer.counts.answer
            || !lookup.is_ordinary()
            || is_ours && !plan.is_repeatable(&lookup)
        {
            return None;
        }
        let mut life = Life {
            starts_ns: time_ns,
            lasts: MAX_LOCAL_LIFE,
            ttl: None,
            generation: (is_ours || plan.may_answer(lookup.name)).then_some(origin.generation),
            // The cluster's DNS most likely shuffles, and we cannot tell.
            rotates: !is_ours || plan.shuffles(),
            subjects: Subjects::None,
            may_be_stale: !is_ours,
        };
        let summary = if let Author::Local(plugin) = author {
            Summary { written, plugin, cached: None }
        } else {
            let cache = plan.cache.as_ref()?;
            let Lifetime { kind, ttl, subjects } =
                cache.lifetime_of_copy(&Question::of(&lookup), answer)?;
            life.subjects = subjects;
            // The shared cache must see a query in time to prefetch.
            let seconds = if is_ours { cache.prefetch_age(ttl) } else { ttl };
            // The age is rounded up, so the last second would show a TTL of 0.
            let seconds = seconds.min(ttl.saturating_sub(1));
            (life.ttl, life.lasts) = (Some(ttl), Duration::from_secs(seconds.into()));
            Summary { written, plugin: plugin_named("cache"), cached: Some(kind) }
        };
        let mut entry = KernelEntry::new(query, message, life).filter(|_| !life.lasts.is_zero())?;
        entry.header.is_reported =
            observe::is_logged(&plan.route, query, &origin.arrival(time_ns), &summary);
        self.change_entries(|entries, count| entries.insert(origin.owner(), entry, summary, count));
        Some(())
    }

    pub fn note_replay(&mut self, event: &Event, reply: &Datagram<'_>) -> Option<()> {
        self.replies += 1;
        let held = self.entries.hit(event.slot, event.pod)?;
        // The slot may have gone to another entry meanwhile.
        let question = Query::parse(&held.query)?.question_bytes();
        if reply.payload.get(crate::wire::HEADER_SIZE..)?.starts_with(question) {
            observe::replayed(&self.views, held, reply.to.address, reply.payload);
        }
        Some(())
    }

    pub fn forget_lost_queries(&mut self) {
        let now_ns = monotonic_ns();
        let is_lost = |it: &Pending| {
            between(it.origin.time_ns, now_ns)
                > if it.purpose.is_own() { MAX_OWN_WAIT } else { MAX_WAIT }
        };
        let lost =
            self.pods.values_mut().flat_map(|pod| pod.pending.extract_if(|_, it| is_lost(it)));
        for (flow, Pending { origin, query, purpose, .. }) in lost.collect::<Vec<_>>() {
            if purpose.is_own() {
                self.end_own_query(&origin, &flow);
            } else if self.views.get(origin.view).is_some_and(|view| view.is_intercepted)
                && let Some(query) = Query::parse(&query)
            {
                observe::unanswered_by_cluster(&query, &origin.arrival(now_ns));
            }
        }
    }

    pub fn end_own_query(&mut self, origin: &Origin, flow: &Flow) {
        let _ = self.own_queries.remove(&transmute!(flow.own_query(origin.pod)));
    }
}

/// A reply does not say whether all of it is from our own data, so the pipeline is asked. `None` if that says
/// something else, as after a change, or when the query fell back to the cluster's DNS.
pub fn author_of(
    view: &View,
    plan: &RoutePlan,
    query: &Query<'_>,
    arrival: &Arrival,
    answer: Answer<'_>,
) -> Option<Author> {
    let rehearsal = DryRun::default();
    let driver =
        Driver::new(&view.router.routes, &plan.route, arrival).without_cache().dry(&rehearsal);
    let content = |answer: Answer<'_>| {
        let records = Sections::decode(query.name(), answer)?.answer;
        Some((answer.rcode, BTreeSet::from_iter(records.into_iter().map(|it| it.data))))
    };
    match driver.next(&Lookup::of(query)) {
        Step::Reply(own) => {
            (content(own.answer()) == content(answer)).then_some(Author::Local(own.plugin))
        }
        Step::Wait(_) => Some(Author::Relayed),
        Step::Drop => None,
    }
}
