//! Every decision of the pods' cache, with no I/O, clock or lock. [`Core::on`] takes an event and the time, and gives
//! actions. Each part below owns its data, and this file only passes news between them.

mod access;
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
mod retries;

use std::time::Duration;

pub use access::Access;
use access::AccessChecks;
pub use cluster::ClusterDns;
pub use entries::{Entries, Freshness, Learned, Record, Summary};
pub use event::{Action, Answered, Arrived, Event, SendOn, Tick};
use foldhash::fast::RandomState;
use gates::Gates;
use indexmap::IndexMap;
pub use origin::{Origin, Owner};
use outage::Outage;
use parents::Parents;
pub use parents::{Parent, ParentReply};
use pending::PendingQueries;
pub use quota::Quota;
use rand::rngs::StdRng;
use retries::Retries;

use super::kernel::entry::KernelEntry;
use super::kernel::layout::{Flow, ON_POLICIES, ON_SERVICES, PodSerial};
use super::kernel::{Change, Time};
use crate::cache::Subjects;
use crate::cluster::PolicyChange;
use crate::wire::{Flags, Name, Query, Rcode, with_compression};

/// For this long after a heartbeat, the program hands queries to a server that may have hung.
pub const HEARTBEAT_LIFE: Duration = Duration::from_millis(200);
/// After a pause, for the watches to deliver what has changed meanwhile.
const CATCH_UP: Duration = Duration::from_secs(1);
/// For a network plugin to put a new policy into force.
const POLICY_SETTLES: Duration = Duration::from_secs(5);
/// For [`Event::AskAsPods`]. A policy may deny some.
const MAX_ASKERS: usize = 4;

pub struct Settings {
    pub cluster_domain: Name,
    pub retries: bool,
}

#[derive(Default)]
struct Pod {
    namespace: Option<String>,
    missed_replies: u32,
    /// Shows how to send a query in its name.
    last_query: Option<Origin>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Starting,
    Running { heartbeat_until: Time, watched_from: Time },
    Stopping,
}

/// Figures for `status`, the metrics and the prober.
#[derive(Debug, Default, Clone, Copy)]
pub struct Counts {
    pub retries: u64,
    pub rescued: u64,
    pub last_rescue: Option<Time>,
    /// When a pod's query was last overdue, or got an error.
    pub last_failure: Option<Time>,
    pub is_outage: bool,
}

pub struct Core {
    settings: Settings,
    phase: Phase,
    /// Ports and IDs must not be guessable.
    random: StdRng,
    cluster: ClusterDns,
    watches_policies: bool,
    last_failure: Option<Time>,
    pods: IndexMap<PodSerial, Pod, RandomState>,
    entries: Entries,
    pending: PendingQueries,
    gates: Gates,
    retries: Retries,
    outage: Outage,
    access: AccessChecks,
    parents: Parents,
}

impl Core {
    pub fn new(settings: Settings, random: StdRng) -> Self {
        Self {
            settings,
            phase: Phase::Starting,
            random,
            cluster: ClusterDns::default(),
            watches_policies: false,
            last_failure: None,
            pods: IndexMap::default(),
            entries: Entries::default(),
            pending: PendingQueries::default(),
            gates: Gates::default(),
            retries: Retries::default(),
            outage: Outage::default(),
            access: AccessChecks::default(),
            parents: Parents::default(),
        }
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    pub fn denied_parents(&self, now: Time) -> usize {
        self.parents.denied(now)
    }

    pub fn access(&self, owner: Owner, now: Time) -> Access {
        self.access.access(owner, now)
    }

    /// Whether the pod still waits for a query that was sent on with [`SendOn::Racing`].
    pub fn is_racing(&self, flow: &Flow, now: Time) -> bool {
        self.gates.guards(flow, now, now)
    }

    /// Whether there is anybody to ask as, for [`Event::AskAsPods`].
    pub fn has_seen_query(&self) -> bool {
        self.pods.values().any(|pod| pod.last_query.is_some())
    }

    /// Whether something may soon be overdue, so that ticks should come often.
    pub fn is_waiting(&self) -> bool {
        !self.pending.is_empty() || self.access.is_checking()
    }

    pub fn counts(&self) -> Counts {
        let Retries { sent, rescued, last_rescue, .. } = self.retries;
        let (last_failure, is_outage) = (self.last_failure, self.outage.is_on());
        Counts { retries: sent, rescued, last_rescue, last_failure, is_outage }
    }

    pub fn on(&mut self, event: Event<'_>, now: Time, out: &mut Vec<Action>) {
        match event {
            Event::Tick(tick) => self.tick(tick, now, out),
            Event::Stopping => {
                self.phase = Phase::Stopping;
                let never = Time::default();
                out.push(Action::Kernel(Change::Heartbeat { until: never, watched_from: never }));
            }

            Event::PodAdded { pod, missed_replies } => {
                self.pods.insert(pod, Pod { missed_replies, ..Pod::default() });
                self.entries.add_pod(pod);
            }
            Event::PodIdentified { pod, namespace } => {
                self.pods.entry(pod).and_modify(|it| it.namespace = Some(namespace));
            }
            Event::PodRemoved(pod) => self.remove_pod(pod, out),
            Event::RepliesMissed { pod, count } => _ = self.has_seen_all_replies(pod, count),

            Event::Passed { origin, query } => self.expect_reply(origin, query, true, origin.time),
            Event::SendOn { origin, query, reason } => {
                self.send_on(origin, query, reason, now, out)
            }
            Event::OwnReply { origin, reply, was_sent_on } => {
                self.send_own_reply(origin, reply, was_sent_on, now, out);
            }
            Event::Arrived(reply) => self.note_arrival(&reply, now, out),
            Event::GaveExpired { origin, query } => {
                if self.settings.retries && self.outage.takes_sample(now) {
                    self.ask_as(origin, query, now, out);
                }
            }

            Event::Learned { origin, query, entry } => _ = self.learn(&origin, query, entry, out),
            Event::Used(slot) => self.entries.mark_used(slot),
            Event::Sweep { slots, is_outdated } => self.entries.sweep(slots, is_outdated, now, out),

            Event::Reloaded { capacity, watches_policies } => {
                self.watches_policies = watches_policies;
                self.entries.set_capacity(capacity);
                self.pods.keys().for_each(|&pod| self.entries.end_before(pod, now, out));
            }
            Event::OwnDataChanged(generation) => {
                self.entries.set_generation(generation);
                self.parents.set_generation(generation);
            }
            Event::ClusterChanged(cluster) => self.change_cluster(cluster, now, out),
            Event::PolicyChanged(change) => self.change_policy(&change, now, out),
            Event::ServicesUnknown => {
                self.entries.expire_services(now, out);
                self.parents.expire_all(now);
            }

            Event::ProbeAnswered { sent } => self.outage.note_probe_answer(sent, now, out),
            Event::CheckAccess(origin) if !self.pods.contains_key(&origin.pod) => {}
            Event::CheckAccess(origin) => {
                self.note_query(origin);
                self.access.check_if_due(origin, now);
                self.check_access(now, out);
            }
            Event::AskAsPods => self.ask_as_latest_pods(now, out),

            Event::DeniedBelow(parents) => {
                if let Some(&server) = self.cluster.addresses.first() {
                    self.parents.want(parents, server, now, out);
                }
            }
            Event::ShortcutUsed(parents) => self.parents.note_use(&parents, now),
            Event::ParentAnswered(parent, reply) => {
                if !matches!(reply, ParentReply::Failed) {
                    self.outage.start_over(now, out);
                }
                self.parents.note_reply(parent, reply, now, out);
            }
            Event::SweepParents(is_outdated) => self.parents.remove_where(is_outdated, out),
        }
    }

    fn tick(&mut self, tick: Tick, now: Time, out: &mut Vec<Action>) {
        self.check_access(now, out);
        let watched_from = match self.phase {
            Phase::Stopping => return,
            Phase::Starting => now,
            Phase::Running { heartbeat_until, watched_from } if now < heartbeat_until => {
                watched_from
            }
            // We have been paused or starved, so our silence was no evidence and our watches are behind.
            Phase::Running { .. } => {
                self.outage.start_over(now, out);
                now + CATCH_UP
            }
        };
        self.outage.start_over(tick.answered, out);
        self.help_overdue_queries(tick.seen_until, now, out);
        self.outage.tick(&self.cluster, now, out);
        self.gates.remove_ended(now, out);
        if let Some(&server) = self.cluster.addresses.first() {
            self.parents.tick(server, now, out);
        }
        // Last, since it vouches for all that the program has been told.
        let until = now + HEARTBEAT_LIFE;
        self.phase = Phase::Running { heartbeat_until: until, watched_from };
        out.push(Action::Kernel(Change::Heartbeat { until, watched_from }));
    }

    fn remove_pod(&mut self, pod: PodSerial, out: &mut Vec<Action>) {
        self.pods.swap_remove(&pod);
        self.entries.remove_pod(pod);
        self.pending.remove_where(|it| it.origin.pod == pod);
        self.retries.remove_pod(pod);
        self.outage.remove_pod(pod);
        self.access.remove_pod(pod, out);
    }

    fn change_cluster(&mut self, cluster: ClusterDns, now: Time, out: &mut Vec<Action>) {
        if cluster.addresses != self.cluster.addresses {
            self.outage.start_over(now, out);
            self.outage.doubt_probe(now);
        }
        self.retries.forget_paths();
        self.cluster = cluster;
    }

    /// A policy may need to see a pod's next lookup, as Cilium's `toFQDNs` does.
    fn change_policy(&mut self, change: &PolicyChange, now: Time, out: &mut Vec<Action>) {
        let bears_on = |namespace: &Option<String>| match (change, namespace) {
            (PolicyChange::Namespace(changed), Some(known)) => changed == known,
            _ => true,
        };
        for (&serial, _) in self.pods.iter().filter(|(_, pod)| bears_on(&pod.namespace)) {
            self.entries.end_before(serial, now + POLICY_SETTLES, out);
            self.access.forget(serial);
        }
        if bears_on(&self.cluster.namespace) {
            self.outage.doubt_probe(now + POLICY_SETTLES);
        }
    }

    fn learn(
        &mut self,
        origin: &Origin,
        query: &Query<'_>,
        learned: Option<Learned<'_>>,
        out: &mut Vec<Action>,
    ) -> Option<()> {
        if let Some(older) = self.entries.find(origin.owner(), query) {
            self.entries.remove(older, out);
        }
        let Learned { message, time, life, is_from_cluster, subjects, mut summary, .. } =
            *learned.as_ref()?;
        // Compressed, it takes less room, and its records' names take each client's spelling from its question.
        let compressed = if is_from_cluster { Some(with_compression(message)?) } else { None };
        let mut entry =
            KernelEntry::new(query, compressed.as_deref().unwrap_or(message), time, life)?;
        let header = &mut entry.header;
        summary.written.size = header.size.into();
        header.is_reported = learned.as_ref()?.is_logged;
        header.generation = if learned?.depends_on_our_data { origin.generation } else { 0 };
        if subjects != Subjects::None {
            header.dependencies |= ON_SERVICES;
        }
        if self.watches_policies && summary.cached.is_some() {
            header.dependencies |= ON_POLICIES;
        }
        // An old NXDOMAIN for an outside name could hide the answer of the pod's next name server.
        let is_outside_denial = summary.written.rcode == Rcode::NXDOMAIN
            && !query.name().is_within(self.settings.cluster_domain.view());
        header.may_be_stale =
            is_from_cluster && !is_outside_denial && !summary.written.flags.has(Flags::TC);
        if header.lasts_ms > 0 || header.may_be_stale {
            self.entries.insert(
                origin.owner(),
                (query, origin.time),
                entry,
                (summary, subjects),
                out,
            );
        }
        Some(())
    }

    fn check_access(&mut self, now: Time, out: &mut Vec<Action>) {
        for origin in self.access.tick(self.outage.last_served(), now, out) {
            self.probe_as(origin, now, out);
        }
    }

    fn ask_as_latest_pods(&mut self, now: Time, out: &mut Vec<Action>) {
        let mut askers = Vec::from_iter(self.pods.values().filter_map(|pod| pod.last_query));
        askers.sort_by_key(|it| (self.access(it.owner(), now) == Access::Allowed, it.time));
        for mut origin in askers.into_iter().rev().take(MAX_ASKERS) {
            // The pod may have asked our own address, whose fallback is the Service's.
            let asked = origin.server.address;
            let service =
                self.cluster.address_like(asked).filter(|_| !self.cluster.is_replica(asked));
            origin.server.address = service.unwrap_or(asked);
            origin.view.is_intercepted = true;
            self.probe_as(origin, now, out);
        }
    }
}
