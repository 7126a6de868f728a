//! Queries that the program has taken from a pod. Each is answered, or sent on as the pod's own.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::PodCache;
use super::layout::monotonic_ns;
use super::learn::{Answered, author_of};
use super::pod::{Origin, Purpose};
use super::state::State;
use super::trust::Permission;
use super::view::{RoutePlan, View};
use crate::chain::{Driver, DryRun, Reply, Step};
use crate::cluster::cluster_domain;
use crate::traffic::{self, Event};
use crate::wire::{Lookup, NameRef, Query, Rcode, Sections};

/// How long a query waits for our upstreams, before it goes to the cluster's DNS as well.
const MAX_HOLD: Duration = Duration::from_millis(200);

/// A query that waits in the server.
struct Waiting {
    cache: Arc<PodCache>,
    view: Arc<View>,
    origin: Origin,
    packet: Box<[u8]>,
    _place: OwnedSemaphorePermit,
}

impl State {
    pub fn serve(&mut self, cache: &Arc<PodCache>, origin: Origin, packet: &[u8]) {
        let view = self.views.get(origin.view).filter(|view| view.is_intercepted).cloned();
        let purpose = match view.zip(Query::parse(packet)) {
            Some((view, query)) => self.take(cache, &view, origin, &query).err(),
            None => Some(Purpose::Keep),
        };
        purpose.inspect(|&purpose| self.send_on(origin, packet, purpose));
    }

    /// The error says that the query is to be sent on, and what to do with the reply.
    fn take(
        &mut self,
        cache: &Arc<PodCache>,
        view: &Arc<View>,
        origin: Origin,
        query: &Query<'_>,
    ) -> Result<(), Purpose> {
        let (lookup, arrival) = (Lookup::of(query), origin.arrival(monotonic_ns()));
        let plan = view.plan_for(&lookup).ok_or(Purpose::Observe)?;
        let driver = Driver::new(&view.router.routes, &plan.route, &arrival);
        let does_more = plan.does_more(lookup.name);
        let mut verdict = does_more.then(|| self.check_trust(cache, &origin));
        if !matches!(verdict, Some(Permission::Trusted)) {
            // Any pod gets our own names, since they leave no node.
            let run = DryRun { is_counted: true, ..DryRun::default() };
            match driver.without_cache().dry(&run).next(&lookup) {
                Step::Wait(_) if does_more => {}
                Step::Wait(_) if run.follows_alias.get() => {
                    verdict = Some(self.check_trust(cache, &origin))
                }
                Step::Wait(_) => return Err(Purpose::Keep),
                step => return self.finish(view, &origin, query, step),
            }
        }
        let place =
            self.pods.get(&origin.pod).and_then(|pod| pod.waiting.clone().try_acquire_owned().ok());
        let (cache, packet, _place) =
            (cache.clone(), query.packet.into(), place.ok_or(Purpose::Observe)?);
        let waiting = Waiting { cache, view: view.clone(), origin, packet, _place };
        match verdict {
            Some(Permission::Trusted) => self.resolve(waiting),
            Some(Permission::Pending(verdict)) => waiting.spawn(|waiting| async move {
                let is_trusted = verdict.await;
                let cache = waiting.cache.clone();
                let mut state = cache.state.lock();
                match is_trusted {
                    true => state.resolve(waiting),
                    false => state.send_on(waiting.origin, &waiting.packet, Purpose::Observe),
                }
            }),
            _ => return Err(Purpose::Observe),
        }
        Ok(())
    }

    /// Runs the whole block, shared cache and all.
    fn resolve(&mut self, waiting: Waiting) {
        let query = Query::parse(&waiting.packet).expect("it parsed before");
        let (lookup, arrival) = (Lookup::of(&query), waiting.origin.arrival(monotonic_ns()));
        let plan = waiting.view.plan_for(&lookup).expect("it had one before");
        let reply =
            match Driver::new(&waiting.view.router.routes, &plan.route, &arrival).next(&lookup) {
                Step::Wait(reply) => reply,
                step => return waiting.finish(self, step),
            };
        let deadline = Instant::from_std(arrival.time + MAX_HOLD);
        waiting.spawn(|waiting| async move {
            let mut reply = reply;
            let reply = match timeout_at(deadline, &mut reply).await {
                Ok(reply) => reply,
                Err(_) if waiting.is_worth_it() => reply.await,
                Err(_) => {
                    waiting.cache.state.lock().send_on(
                        waiting.origin,
                        &waiting.packet,
                        Purpose::Observe,
                    );
                    // The pod takes the first reply.
                    let step = Step::Reply(reply.await);
                    let query = Query::parse(&waiting.packet).expect("it parsed before");
                    let _ = waiting.cache.state.lock().finish(
                        &waiting.view,
                        &waiting.origin,
                        &query,
                        step,
                    );
                    return;
                }
            };
            waiting.finish(&mut waiting.cache.state.lock(), Step::Reply(reply));
        });
    }

    fn finish(
        &mut self,
        view: &Arc<View>,
        origin: &Origin,
        query: &Query<'_>,
        step: Step,
    ) -> Result<(), Purpose> {
        let (now_ns, plan) =
            (monotonic_ns(), view.plan_for(&Lookup::of(query)).ok_or(Purpose::Observe)?);
        let (route, arrival) = (&plan.route, origin.arrival(now_ns));
        let has_failed = |reply: &Reply| {
            matches!(reply.rcode, Rcode::SERVFAIL | Rcode::REFUSED)
                && !plan.means_errors_of(reply.plugin)
                || is_unfounded_denial(plan, query.name(), reply)
        };
        if matches!(&step, Step::Reply(reply) if has_failed(reply)) {
            return Err(Purpose::Observe);
        }
        route.chain.observers.iter().for_each(|observer| observer.received(route, query, &arrival));
        let Step::Reply(reply) = step else {
            if traffic::is_watched() {
                traffic::publish(&Event::unanswered(query, &arrival), None);
            }
            return Ok(());
        };
        let mut message = Vec::new();
        view.router.send_uncut(route, query, &arrival, &reply, &mut message);
        let answer = reply.answer();
        // First, so that a pod that asks again at once finds the entry.
        if !reply.is_stale
            && self.views.get(origin.view).is_some_and(|now| Arc::ptr_eq(now, view))
            && let Some(author) = author_of(view, plan, query, &arrival, answer)
        {
            self.keep(
                plan,
                &Answered { origin, query, message: &message, answer, author, time_ns: now_ns },
            );
        }
        self.pods.get(&origin.pod).inspect(|pod| pod.send_reply(origin, &message));
        Ok(())
    }

    pub fn send_on(&mut self, origin: Origin, packet: &[u8], purpose: Purpose) {
        let is_wanted = match self.expect_reply(origin, packet, purpose) {
            Some(()) => purpose.is_own() || self.steer(&origin, packet).is_none(),
            None => !purpose.is_own(),
        };
        if let Some(pod) = self.pods.get(&origin.pod).filter(|_| is_wanted) {
            pod.send_query(&origin, packet);
        }
    }
}

/// Whether the denial comes from one who cannot know: an upstream that lacks the cluster's domain, or a file
/// that was given all of it, or the root.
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

impl Waiting {
    fn spawn<F: Future<Output = ()> + Send + 'static>(self, work: impl FnOnce(Self) -> F) {
        let environment = self.cache.environment.clone();
        environment.in_flight.spawn_on(work(self), &environment.runtime);
    }

    fn is_worth_it(&self) -> bool {
        let query = Query::parse(&self.packet).expect("it parsed before");
        self.view
            .plan_for(&Lookup::of(&query))
            .is_some_and(|plan| plan.is_worth_waiting_for(query.name()))
    }

    fn finish(&self, state: &mut State, step: Step) {
        let query = Query::parse(&self.packet).expect("it parsed before");
        if let Err(purpose) = state.finish(&self.view, &self.origin, &query, step) {
            state.send_on(self.origin, &self.packet, purpose);
        }
    }
}
