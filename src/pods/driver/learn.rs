//! Asks the Corefile what may be kept of a reply, and for how long.

use std::collections::BTreeSet;
use std::time::Duration;

use super::command::ParentQuery;
use super::observe;
use super::state::PodDriver;
use crate::cache::{Lifetime, Subjects};
use crate::chain::{self, Arrival, DryRun, Plugin, Step};
use crate::directive::plugin_named;
use crate::pods::core::{Answered, Event, Learned, Origin, Parent, ParentReply, ReplySummary};
use crate::pods::kernel::Time;
use crate::pods::kernel::entry::Life;
use crate::pods::kernel::layout::Denial;
use crate::pods::routing::{RoutePlan, View};
use crate::wire::{
    Answer, Flags, Form, Lookup, Query, Question, Rcode, RecordType, Sections, StoredAnswer,
    Written,
};

/// The life of an entry for a local name. It bounds how long the kernel answers for a hung server, and how long an
/// unused entry takes room.
const MAX_LOCAL_LIFE: Duration = Duration::from_secs(30);

/// Who made a reply.
#[derive(Clone, Copy)]
pub enum Author {
    /// The intercepted server.
    Cluster,
    /// This directive, from local data.
    Local(Plugin),
    /// The server's pipeline, from an upstream's answer.
    Relayed,
}

/// A reply on its way to a pod.
pub struct Candidate<'a> {
    pub origin: &'a Origin,
    pub query: &'a Query<'a>,
    pub message: &'a [u8],
    pub answer: Answer<'a>,
    pub author: Author,
    pub time: Time,
}

impl PodDriver {
    pub(super) fn note_answer(&mut self, answered: &Answered) {
        let Answered { origin, time, .. } = answered;
        let Some(view) = self.views.get(origin.view.id).cloned() else { return };
        let Some(query) = Query::parse(&answered.query) else { return };
        let Some(plan) = view.plan_for(&Lookup::of(&query)) else { return };
        let arrival = observe::arrival(origin, *time);
        if view.is_intercepted {
            observe::answered_by_cluster(&plan.route, &query, &arrival, answered);
        }
        let Some(answer) = answered.answer.as_ref().map(StoredAnswer::view) else { return };
        if origin.is_avoidable || !answer.rcode.is_conclusive() {
            return;
        }
        let entry = answered.message.as_deref().and_then(|message| {
            let author = match view.is_intercepted {
                true => Author::Cluster,
                false => author_of(&view, plan, &query, &arrival, answer)?,
            };
            Candidate { origin, query: &query, message, answer, author, time: *time }.judge(plan)
        });
        self.on(Event::Learned { origin: *origin, query: &query, entry });
        if view.is_intercepted
            && answer.rcode == Rcode::NXDOMAIN
            && matches!(query.record_type, RecordType::A | RecordType::AAAA)
        {
            self.on(Event::DeniedBelow(plan.parents(origin.view.id, query.name())));
        }
    }

    pub(super) fn judge_parent(
        &self,
        parent: &Parent,
        asked: ParentQuery,
        answer: Option<&StoredAnswer>,
    ) -> ParentReply {
        let (question, answer) = (parent.question(), answer.map(StoredAnswer::view));
        let denial = || {
            let packet = question.encode(0, Form::BARE);
            let query = Query::parse(&packet)?;
            let plan = self.views.get(parent.view)?.plan_for(&Lookup::of(&query))?;
            let cache = plan.cache.as_ref().filter(|_| plan.has_shortcut())?;
            let Lifetime { ttl, subjects, .. } = cache.lifetime_of_copy(&question, answer?)?;
            let denial = Denial::new(parent.name.view(), answer?, asked.sent, ttl)?;
            Some(ParentReply::Denied(
                Denial { generation: asked.generation, ..denial }.into(),
                subjects,
            ))
        };
        denial().unwrap_or(match answer.map(|it| it.rcode) {
            Some(Rcode::NOERROR) => ParentReply::Exists,
            Some(Rcode::NXDOMAIN) => ParentReply::NotKept,
            _ => ParentReply::Failed,
        })
    }
}

impl<'a> Candidate<'a> {
    /// Decides how the reply is cached. `None` if it may not be.
    pub fn judge(&self, plan: &RoutePlan) -> Option<Learned<'a>> {
        let Self { origin, query, message, answer, author, time } = *self;
        let (lookup, written) = (Lookup::of(query), Written::of(message)?);
        let is_ours = !matches!(author, Author::Cluster);
        // A reply with only some of the addresses is not cached, since the next one must have another subset.
        let is_subset = written.answers < answer.counts.answer && !written.flags.has(Flags::TC);
        if !answer.rcode.is_conclusive()
            || is_subset
            || !lookup.is_ordinary()
            || is_ours && !plan.is_repeatable(&lookup)
        {
            return None;
        }
        // The cluster's DNS most likely shuffles addresses, though one reply cannot show that.
        let mut life =
            Life { lasts: MAX_LOCAL_LIFE, ttl: None, rotates: !is_ours || plan.shuffles() };
        let (summary, subjects) = if let Author::Local(plugin) = author {
            (ReplySummary { written, plugin, cached: None, plan: plan.index }, Subjects::None)
        } else {
            let cache = plan.cache.as_ref()?;
            let Lifetime { kind, ttl, subjects } =
                cache.lifetime_of_copy(&Question::of(&lookup), answer).filter(|it| it.ttl > 0)?;
            // The shared cache must see a query in time to prefetch.
            let seconds = if is_ours { cache.prefetch_age(ttl) } else { ttl };
            (life.ttl, life.lasts) = (Some(ttl), Duration::from_secs(seconds.into()));
            (
                ReplySummary {
                    written,
                    plugin: plugin_named("cache"),
                    cached: Some(kind),
                    plan: plan.index,
                },
                subjects,
            )
        };
        Some(Learned {
            message,
            time,
            life,
            is_from_cluster: !is_ours,
            depends_on_our_data: is_ours || plan.may_answer(lookup.name),
            subjects,
            summary,
            is_logged: observe::is_logged(
                &plan.route,
                query,
                &observe::arrival(origin, time),
                &summary,
            ),
        })
    }
}

/// Finds out by a dry run whether a reply is all from local data. `None` if the run gives another answer, as after a
/// change, or when the query fell back to the cluster's DNS.
pub fn author_of(
    view: &View,
    plan: &RoutePlan,
    query: &Query<'_>,
    arrival: &Arrival,
    answer: Answer<'_>,
) -> Option<Author> {
    let rehearsal = DryRun::default();
    let chain = chain::Driver::new(&view.router.routes, &plan.route, arrival)
        .without_cache()
        .dry(&rehearsal);
    let content = |answer: Answer<'_>| {
        let records = Sections::decode(query.name(), answer)?.answer;
        Some((answer.rcode, BTreeSet::from_iter(records.into_iter().map(|it| it.data))))
    };
    match chain.next(&Lookup::of(query)) {
        Step::Reply(own) => {
            (content(own.answer()) == content(answer)).then_some(Author::Local(own.plugin))
        }
        Step::Wait(_) => Some(Author::Relayed),
        Step::Drop => None,
    }
}
