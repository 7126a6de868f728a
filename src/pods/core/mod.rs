//! Every decision of the transparent cache, with no I/O, clock or lock. [`Core::on`] takes an event and the time, and
//! gives actions. Each part below owns its data, and this file only passes news between them.

mod access;
mod action;
mod bucket;
mod cluster;
mod entries;
mod event;
mod gates;
mod origin;
mod outage;
mod parents;
mod pending;
mod queries;
mod quota;
mod record;
mod retries;

use std::collections::BTreeMap;
use std::time::Duration;

pub use access::Access;
pub use action::{Action, Answered};
pub use cluster::ClusterDns;
pub use entries::{Entries, Expiry};
pub use event::{Arrived, Event, SendOn, Tick};
pub use origin::{Origin, Owner};
use parents::Parents;
pub use queries::{CoreSettings, Counts, Help, Queries};
pub use quota::Quota;
use rand::rngs::StdRng;
pub use record::{EntryRecord, Learned, Parent, ParentReply, ReplySummary};

use super::kernel::layout::PodSerial;
use super::kernel::{Change, Time};
use crate::cluster::PolicyChange;

/// For this long after a heartbeat, the program hands queries to a server that may have hung.
const HEARTBEAT_LIFE: Duration = Duration::from_millis(200);
/// After the server was paused, how long its watches get to deliver what changed meanwhile.
const CATCH_UP: Duration = Duration::from_secs(1);
/// How long a network plugin may take to enforce a new policy.
const POLICY_SETTLES: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Starting,
    Running { heartbeat_until: Time, watched_from: Time },
    Stopping,
}

pub struct Core {
    phase: Phase,
    /// Each pod's Kubernetes namespace, if it is known.
    namespaces: BTreeMap<PodSerial, Option<String>>,
    /// Changes of policies, each with the time by which it is in force.
    unsettled: Vec<(PolicyChange, Time)>,
    entries: Entries,
    parents: Parents,
    queries: Queries,
}

/// Whether a change of policy may affect this namespace. An unknown namespace counts as affected.
fn bears_on(change: &PolicyChange, namespace: Option<&String>) -> bool {
    match (change, namespace) {
        (PolicyChange::Namespace(changed), Some(known)) => changed == known,
        _ => true,
    }
}

impl Core {
    pub fn new(settings: CoreSettings, random: StdRng) -> Self {
        let (namespaces, unsettled, entries, parents) = Default::default();
        let queries = Queries::new(settings, random);
        Self { phase: Phase::Starting, namespaces, unsettled, entries, parents, queries }
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    pub fn queries(&self) -> &Queries {
        &self.queries
    }

    pub fn denied_parents(&self, now: Time) -> usize {
        self.parents.denied(now)
    }

    pub fn denial_left(&self, parent: &Parent, now: Time) -> Option<Duration> {
        self.parents.denial_left(parent, now)
    }

    pub fn on(&mut self, event: Event<'_>, now: Time, out: &mut Vec<Action>) {
        let Self { entries, parents, queries, .. } = self;
        match event {
            Event::Tick(tick) => self.tick(tick, now, out),
            Event::Stopping => {
                self.phase = Phase::Stopping;
                let never = Time::default();
                out.push(Action::Kernel(Change::Heartbeat { until: never, watched_from: never }));
            }

            Event::PodAdded { pod, missed_replies } => {
                self.namespaces.insert(pod, None);
                entries.add_pod(pod);
                queries.add_pod(pod, missed_replies);
            }
            Event::PodIdentified { pod, namespace } => {
                // A new pod often comes with its policy.
                for (_, settled) in
                    self.unsettled.iter().filter(|it| bears_on(&it.0, Some(&namespace)))
                {
                    entries.end_before(pod, *settled, out);
                }
                self.namespaces.entry(pod).and_modify(|it| *it = Some(namespace));
            }
            Event::PodRemoved(pod) => {
                self.namespaces.remove(&pod);
                entries.remove_pod(pod);
                queries.remove_pod(pod, out);
            }
            Event::RepliesMissed { pod, count } => _ = queries.has_seen_all_replies(pod, count),

            Event::Passed { origin, query } => {
                queries.expect_reply(origin, query, true, origin.time)
            }
            Event::SendOn { origin, query, reason } => {
                queries.send_on(origin, query, reason, now, out)
            }
            Event::OwnReply { origin, reply, was_sent_on } => {
                queries.send_own_reply(origin, reply, was_sent_on, now, out);
            }
            Event::Arrived(reply) => queries.note_arrival(&reply, now, out),
            // Once the heartbeat has ended, the reply to a probe would not be reported.
            Event::GaveExpired { .. } | Event::CheckAccess(_) | Event::AskAsPods
                if self.phase == Phase::Stopping || queries.help() == Help::Nothing => {}
            Event::GaveExpired { origin, query } => {
                queries.note_expired_answer(origin, query, now, out)
            }
            Event::CheckAccess(origin) => queries.check_access(origin, now, out),
            Event::AskAsPods => queries.ask_as_latest_pods(now, out),
            Event::ProbeAnswered { sent } => queries.outage.note_probe_answer(sent, now, out),

            Event::Learned { origin, query, entry } => {
                entries.forget(origin.owner(), query, out);
                let domain = queries.settings.cluster_domain.view();
                if let Some(entry) = entry {
                    entries.insert(&origin, query, &entry, domain, out);
                }
            }
            Event::Used(slot) => entries.mark_used(slot),
            Event::Sweep { slots, is_outdated } => entries.sweep(slots, is_outdated, now, out),

            Event::Reloaded { capacity, watches_policies } => {
                entries.reload(capacity, watches_policies, now, out)
            }
            Event::OwnDataChanged(generation) => {
                entries.set_generation(generation);
                parents.set_generation(generation);
            }
            Event::ClusterChanged(cluster) => queries.change_cluster(cluster, now, out),
            Event::PolicyChanged(change) => self.change_policy(change, now, out),
            Event::ServicesUnknown => {
                entries.expire_services(now, out);
                parents.expire_all(now);
            }

            Event::DeniedBelow(wanted) => {
                if let Some(&server) = queries.cluster.addresses.first() {
                    parents.want(wanted, server, now, out);
                }
            }
            Event::ShortcutUsed(used) => parents.note_use(&used, now),
            Event::ParentAnswered(parent, reply) => {
                if !matches!(reply, ParentReply::Failed) {
                    queries.outage.start_over(now, out);
                }
                parents.note_reply(parent, reply, now, out);
            }
            Event::SweepParents(is_outdated) => parents.remove_where(is_outdated, out),
        }
    }

    fn tick(&mut self, tick: Tick, now: Time, out: &mut Vec<Action>) {
        let watched_from = match self.phase {
            Phase::Stopping => return,
            Phase::Starting => now,
            Phase::Running { heartbeat_until, watched_from } if now < heartbeat_until => {
                watched_from
            }
            // The server was paused or starved, so the lack of replies proves no outage, and its watches are behind.
            Phase::Running { .. } => {
                self.queries.outage.start_over(now, out);
                now + CATCH_UP
            }
        };
        self.unsettled.retain(|(_, settled)| now < *settled);
        self.queries.tick(tick, now, out);
        if let Some(&server) = self.queries.cluster.addresses.first() {
            self.parents.tick(server, now, out);
        }
        // The heartbeat goes last, since it vouches for all earlier changes. It lapses if the driver falls behind with
        // the reports.
        let until = tick.seen_until + HEARTBEAT_LIFE;
        self.phase = Phase::Running { heartbeat_until: until, watched_from };
        out.push(Action::Kernel(Change::Heartbeat { until, watched_from }));
    }

    /// A policy may need to see a pod's next lookup, as Cilium's `toFQDNs` does.
    fn change_policy(&mut self, change: PolicyChange, now: Time, out: &mut Vec<Action>) {
        let settled = now + POLICY_SETTLES;
        for (&pod, _) in self.namespaces.iter().filter(|it| bears_on(&change, it.1.as_ref())) {
            self.entries.end_before(pod, settled, out);
            self.queries.access.forget(pod);
        }
        if bears_on(&change, self.queries.cluster.namespace.as_ref()) {
            self.queries.outage.doubt_probe(settled);
        }
        self.unsettled.push((change, settled));
    }
}
