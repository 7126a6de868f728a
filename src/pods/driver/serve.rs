//! Queries that the program has handed over. Each is answered, or sent on as the pod's own.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::command::Command;
use super::learn::{Candidate, author_of};
use super::observe;
use super::state::PodDriver;
use super::waiting::Waiting;
use crate::chain::{self, DryRun, Reply, Step};
use crate::cluster::cluster_domain;
use crate::pods::core::{Access, Event, Origin, Owner, SendOn};
use crate::pods::kernel::Time;
use crate::pods::routing::{RoutePlan, View};
use crate::pods::status::{GiveUp, QueryCounts};
use crate::traffic;
use crate::wire::{Lookup, NameRef, Query, Rcode, Sections};

/// How long a query waits for the server's upstreams before it goes to the cluster's DNS as well.
const MAX_HOLD: Duration = Duration::from_millis(200);

impl PodDriver {
    pub(super) fn serve(&mut self, view: Option<Arc<View>>, origin: Origin, packet: &[u8]) {
        let result = match (view.filter(|it| it.is_intercepted), Query::parse(packet)) {
            (Some(view), Some(query)) => self.take(view, origin, &query),
            (None, _) => Err(GiveUp::NotFound),
            (_, None) => Err(GiveUp::Malformed),
        };
        result.unwrap_or_else(|reason| self.give_up(origin, packet, reason));
    }

    fn give_up(&mut self, origin: Origin, packet: &[u8], reason: GiveUp) {
        *self.figures.given_up.entry(reason).or_default() += 1;
        if let Some((view, query)) = self.views.get(origin.view.id).zip(Query::parse(packet)) {
            observe::passed(view, &origin, &query);
        }
        let reason = match reason {
            GiveUp::NotFound => SendOn::NotOurs,
            GiveUp::UpstreamSlow => SendOn::Racing,
            _ => SendOn::GivenUp,
        };
        self.on(Event::SendOn { origin, query: packet, reason });
    }

    fn take(&mut self, view: Arc<View>, origin: Origin, query: &Query<'_>) -> Result<(), GiveUp> {
        let (lookup, arrival) = (Lookup::of(query), observe::arrival(&origin, Time::now()));
        let plan = view.plan_for(&lookup).ok_or(GiveUp::NotFound)?;
        let does_more = plan.does_more(lookup.name);
        let mut access = does_more.then(|| self.check_access(origin));
        if access != Some(Access::Allowed) {
            // Any pod gets local names, since those queries never leave the node.
            let run = DryRun { is_counted: true, ..DryRun::default() };
            let chain = chain::Driver::new(&view.router.routes, &plan.route, &arrival);
            match chain.without_cache().dry(&run).next(&lookup) {
                Step::Wait(_) if does_more => {}
                Step::Wait(_) if run.follows_alias.get() => {
                    access = Some(self.check_access(origin))
                }
                Step::Wait(_) => return Err(GiveUp::NotFound),
                step => return self.finish(&view, origin, query, step, false),
            }
        }
        let waiting = Waiting { view, origin, packet: query.packet.into() };
        match access {
            Some(Access::Allowed) => self.resolve(waiting),
            Some(Access::Checking) if !self.handed_over.is_stopping => {
                self.take_place(&waiting)?;
                self.handed_over.parked.push(waiting);
                Ok(())
            }
            _ => Err(GiveUp::NotAllowed),
        }
    }

    fn check_access(&mut self, origin: Origin) -> Access {
        self.on(Event::CheckAccess(origin));
        self.core.queries().access(origin.owner(), Time::now())
    }

    fn take_place(&mut self, waiting: &Waiting) -> Result<(), GiveUp> {
        self.handed_over.quota.take(waiting.origin.pod).then_some(()).ok_or(GiveUp::TooManyWaiting)
    }

    /// Resumes the parked queries of the owners whose access checks have ended.
    pub(super) fn resume(&mut self, is_settled: impl Fn(Owner) -> bool) {
        let settled = self.handed_over.parked.extract_if(.., |it| is_settled(it.origin.owner()));
        for waiting in Vec::from_iter(settled) {
            let (origin, packet) = (waiting.origin, waiting.packet.clone());
            self.handed_over.quota.give_back(origin.pod);
            let result = match self.core.queries().access(origin.owner(), Time::now()) {
                Access::Allowed => self.resolve(waiting),
                _ => Err(GiveUp::NotAllowed),
            };
            result.unwrap_or_else(|reason| self.give_up(origin, &packet, reason));
        }
    }

    /// Runs the whole block, including the shared cache. Only a query that waits for an upstream counts against the
    /// quota.
    fn resolve(&mut self, waiting: Waiting) -> Result<(), GiveUp> {
        let Waiting { view, origin, .. } = &waiting;
        let (query, arrival) = (waiting.query(), observe::arrival(origin, Time::now()));
        let chain = chain::Driver::new(&view.router.routes, &waiting.plan().route, &arrival);
        let mut reply = match chain.next(&Lookup::of(&query)) {
            Step::Wait(reply) => reply,
            step => return self.finish(view, *origin, &query, step, false),
        };
        self.take_place(&waiting)?;
        let (deadline, commands) =
            (Instant::from_std(arrival.time + MAX_HOLD), self.commands.clone());
        let wait = async move {
            let (reply, was_sent_on) = match timeout_at(deadline, &mut reply).await {
                Ok(reply) => (reply, false),
                Err(_) if waiting.plan().is_worth_waiting_for(waiting.query().name()) => {
                    (reply.await, false)
                }
                Err(_) => {
                    let _ = commands.send(Command::Slow(waiting.clone()));
                    (reply.await, true)
                }
            };
            // It fails only once the driver has ended.
            let _ = commands.send(Command::Resolved { waiting, reply, was_sent_on });
        };
        self.environment.in_flight.spawn_on(wait, &self.environment.runtime);
        Ok(())
    }

    /// The pod gets whichever reply comes first.
    pub(super) fn race_with_cluster(&mut self, waiting: &Waiting) {
        self.give_up(waiting.origin, &waiting.packet, GiveUp::UpstreamSlow);
    }

    pub(super) fn finish_waiting(&mut self, waiting: &Waiting, reply: Reply, was_sent_on: bool) {
        let Waiting { view, origin, packet } = waiting;
        self.handed_over.quota.give_back(origin.pod);
        if was_sent_on && !self.core.queries().is_racing(&origin.flow(packet), Time::now()) {
            return;
        }
        match self.finish(view, *origin, &waiting.query(), Step::Reply(reply), was_sent_on) {
            Err(reason) if !was_sent_on => self.give_up(*origin, packet, reason),
            _ => {}
        }
    }

    fn finish(
        &mut self,
        view: &Arc<View>,
        origin: Origin,
        query: &Query<'_>,
        step: Step,
        was_sent_on: bool,
    ) -> Result<(), GiveUp> {
        let (time, plan) =
            (Time::now(), view.plan_for(&Lookup::of(query)).ok_or(GiveUp::NotFound)?);
        let (route, arrival) = (&plan.route, observe::arrival(&origin, time));
        let has_failed = |reply: &Reply| {
            matches!(reply.rcode, Rcode::SERVFAIL | Rcode::REFUSED)
                && !plan.means_errors_of(reply.plugin)
                || is_unfounded_denial(plan, query.name(), reply)
        };
        if matches!(&step, Step::Reply(reply) if has_failed(reply)) {
            return Err(GiveUp::Failed);
        }
        if !was_sent_on {
            route.chain.observers.iter().for_each(|it| it.received(route, query, &arrival));
        }
        let Step::Reply(reply) = step else {
            self.count(
                origin.pod,
                QueryCounts { server: (!was_sent_on).into(), ..Default::default() },
            );
            if traffic::is_watched() {
                traffic::publish(&traffic::Event::unanswered(query, &arrival), None);
            }
            return Ok(());
        };
        let mut message = Vec::new();
        view.router.send_uncut(route, query, &arrival, &reply, &mut message);
        let answer = reply.answer();
        // The entry is stored before the reply is sent, so that a pod that asks again at once finds it.
        if !reply.is_stale
            && self.views.get(origin.view.id).is_some_and(|now| Arc::ptr_eq(now, view))
            && let Some(author) = author_of(view, plan, query, &arrival, answer)
        {
            let candidate =
                Candidate { origin: &origin, query, message: &message, answer, author, time };
            self.on(Event::Learned { origin, query, entry: candidate.judge(plan) });
        }
        self.count_own_reply(&origin, was_sent_on);
        self.on(Event::OwnReply { origin, reply: message, was_sent_on });
        Ok(())
    }
}

/// Whether an NXDOMAIN comes from something that cannot know the cluster's names: an upstream that lacks the cluster's
/// domain, or a file whose zone is that domain or one above it.
fn is_unfounded_denial(plan: &RoutePlan, name: NameRef<'_>, reply: &Reply) -> bool {
    if reply.rcode != Rcode::NXDOMAIN {
        return false;
    }
    let cluster = cluster_domain();
    let sections = Sections::decode(name, reply.answer()).unwrap_or_default();
    let mut zones = sections.authority.iter().map(|record| record.owner.view());
    if reply.is_relayed {
        name.is_within(cluster.view())
            && sections.answer.is_empty()
            && !zones.any(|zone| zone.is_within(cluster.view()))
    } else {
        !plan.means_errors_of(reply.plugin) && zones.any(|zone| cluster.view().is_within(zone))
    }
}
