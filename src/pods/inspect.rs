//! What `status`, `explain`, `flush`, `top` and `tail` ask of the pods' cache. Each waits for the driver, so none may
//! be called on a runtime's own thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};

use super::driver::{Command, HeldEntry, Job};
use super::handle::{DRIVER_PATIENCE, PodCache};
use super::kernel::layout::ViewId;
use super::routing::View;
use super::status::{HeldAnswer, KernelCacheStatus};
use crate::pipeline::Router;
use crate::traffic;
use crate::wire::{Lookup, Name, Query};

/// One stray query, such as from a pod with its own resolver, shows nothing.
const MIN_QUERIES_ELSEWHERE: u32 = 10;

impl PodCache {
    fn ask<T>(&self, command: impl FnOnce(SyncSender<T>) -> Command) -> Option<T> {
        let (sender, reply) = sync_channel(1);
        self.send(command(sender));
        reply.recv_timeout(DRIVER_PATIENCE).ok()
    }

    /// Returns once [`Self::status`] and the `coredns_*` counters show all that has happened up to now.
    pub fn refresh(&self) {
        self.ask(|done| Command::Sweep(Job::Refresh(done)));
    }

    /// From the last snapshot, so it does not wait.
    pub fn status(&self) -> KernelCacheStatus {
        let (snapshot, routing) = (self.snapshot.load(), self.routing.lock());
        let unbound = || {
            let is_served = routing.addresses.servers.values().any(|it| it.is_intercepted);
            let address = *self.intercepted.addresses().first().filter(|_| !is_served)?;
            Some(format!("no block binds {address}, so all queries to it go their own way"))
        };
        let unseen = || {
            let elsewhere = self.shared.queries_elsewhere.load(Relaxed);
            let is_blind = self.intercepted.service.is_none() && !snapshot.has_seen_query;
            let given = self.intercepted.given.first();
            let address = given.filter(|_| is_blind && elsewhere >= MIN_QUERIES_ELSEWHERE)?;
            Some(format!(
                "pods have sent {elsewhere} queries, and none to {address}; under socket load balancing, \
                 such as Cilium's, use --intercept NAMESPACE/SERVICE"
            ))
        };
        let known = snapshot.status.trouble.clone().or_else(|| self.intercepted.trouble());
        KernelCacheStatus {
            trouble: known.or_else(unbound).or_else(unseen),
            policy_trouble: routing.policies.as_ref().and_then(|(_, watch)| watch.trouble()),
            ..snapshot.status.clone()
        }
    }

    /// Removes the entries of `zone` and all below it, and gives their number.
    pub fn flush(&self, zone: Name) -> usize {
        self.ask(|reply| Command::Sweep(Job::Flush { zone, removed: 0, reply })).unwrap_or(0)
    }

    /// What pods hold for this query's name and type.
    pub fn holdings(&self, query: &Query<'_>) -> Holdings {
        let (name, record_type) = (query.name().to_name(), query.record_type);
        let find =
            |reply| Command::Sweep(Job::Find { name, record_type, found: Vec::new(), reply });
        let (entries, routing) = (self.ask(find).unwrap_or_default(), self.routing.lock());
        let ids = BTreeSet::from_iter(routing.addresses.servers.values().map(|it| it.id));
        let view = |id| Some((id, routing.views.as_ref()?.get(id)?.clone()));
        Holdings { entries, views: ids.into_iter().filter_map(view).collect() }
    }

    pub fn watch(self: &Arc<Self>) -> KernelWatch {
        // What came before is not for the new watcher.
        self.ask(Command::CatchUp);
        self.shared.reports_hits.fetch_add(1, Relaxed);
        KernelWatch { cache: self.clone(), unreported: self.shared.unreported.load(Relaxed).into() }
    }
}

/// The live entries for one question.
pub struct Holdings {
    entries: Vec<HeldEntry>,
    /// Those that some address leads to.
    views: Vec<(ViewId, Arc<View>)>,
}

impl Holdings {
    pub fn answers(&self) -> Vec<HeldAnswer> {
        let mut pods = BTreeMap::<_, BTreeSet<_>>::new();
        for HeldEntry { owner, rcode, records } in &self.entries {
            pods.entry((rcode.to_string(), records.clone())).or_default().insert(owner.pod);
        }
        let answers = pods.into_iter();
        answers
            .map(|((rcode, answer), pods)| HeldAnswer { pods: pods.len(), rcode, answer })
            .collect()
    }

    /// What happens to the query when a pod sends it to `router`'s address.
    pub fn explain(&self, router: &Arc<Router>, query: &Query<'_>) -> Vec<String> {
        let (lookup, mut notes) = (Lookup::of(query), Vec::new());
        for (id, view) in self.views.iter().filter(|(_, view)| Arc::ptr_eq(&view.router, router)) {
            let plan = view.plan_for(&lookup).filter(|_| view.is_intercepted);
            notes.extend(plan.map(|plan| match plan {
                _ if plan.does_more(lookup.name) => {
                    "the server answers pods that can reach the cluster's DNS, and others only from its own data"
                }
                _ if plan.may_answer(lookup.name) => {
                    "the server answers pods from its own data, or else sends their query on to the cluster's DNS"
                }
                _ if !plan.parents(*id, lookup.name).is_empty() => {
                    "a pod's query passes to the cluster's DNS, unless that has denied a parent of the name"
                }
                _ => "a pod's query passes to the cluster's DNS, and not by this block's `forward`",
            }.to_owned()));
            let holders = self.entries.iter().filter(|it| it.owner.view == *id);
            notes.push(match BTreeSet::from_iter(holders.map(|it| it.owner.pod)).len() {
                0 => "the kernel cache holds it for no pod".into(),
                1 => "the kernel cache holds it for 1 pod".into(),
                pods => format!("the kernel cache holds it for {pods} pods"),
            });
        }
        notes
    }
}

/// The program reports each of its replies for as long as one of these exists.
pub struct KernelWatch {
    cache: Arc<PodCache>,
    /// The program's count of reports that found no room, as last read.
    unreported: AtomicU32,
}

impl KernelWatch {
    /// Returns once all watchers have been given the queries up to now.
    pub fn publish(&self) {
        self.cache.ask(Command::CatchUp);
        let now = self.cache.shared.unreported.load(Relaxed);
        traffic::note_dropped(now.wrapping_sub(self.unreported.swap(now, Relaxed)).into());
    }
}

impl Drop for KernelWatch {
    fn drop(&mut self) {
        self.cache.shared.reports_hits.fetch_sub(1, Relaxed);
    }
}
