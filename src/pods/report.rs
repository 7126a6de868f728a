//! What `status`, `explain`, `top` and `tail` learn of the kernel cache.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::entries::Moment;
use super::state::State;
use super::{PodCache, observe};
use crate::pipeline::Router;
use crate::traffic;
use crate::wire::{Lookup, Query};

/// One stray query, such as from a pod with its own resolver, shows nothing.
const MIN_QUERIES_ELSEWHERE: u32 = 10;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct KernelCacheStatus {
    pub interfaces: Vec<String>,
    /// Those that the program is attached in.
    pub pods: usize,
    /// Those that it could not be attached in.
    pub skipped_pods: usize,
    pub entries: usize,
    pub replies: u64,
    /// Copies of pods' queries that seemed lost.
    pub retries: u64,
    /// Queries whose answer came by such a copy.
    pub saved: u64,
    /// Whether the cluster's DNS answers no pod.
    pub outage: bool,
    /// Why it is off, or does not serve every pod.
    pub trouble: Option<String>,
}

/// One answer that the kernel holds for a name.
#[derive(Debug, Serialize, Deserialize)]
pub struct HeldAnswer {
    pub pods: usize,
    pub rcode: String,
    /// Each record's type and data, sorted.
    pub answer: Vec<String>,
}

/// The program reports each of its replies for as long as one of these exists.
pub struct KernelWatch {
    cache: Arc<PodCache>,
    /// The program's count of events that found no room, as last read.
    unreported: AtomicU32,
}

impl KernelWatch {
    /// Gives the queries since the last call to all watchers.
    pub fn publish(&self) {
        drop(self.cache.current());
        let now = self.cache.shared.unreported.load(Relaxed);
        traffic::note_dropped(now.wrapping_sub(self.unreported.swap(now, Relaxed)).into());
    }
}

impl Drop for KernelWatch {
    fn drop(&mut self) {
        self.cache.shared.reports_hits.fetch_sub(1, Relaxed);
    }
}

impl PodCache {
    pub fn watch(self: &Arc<Self>) -> KernelWatch {
        // What came before is not for the new watcher.
        drop(self.current());
        self.shared.reports_hits.fetch_add(1, Relaxed);
        KernelWatch { cache: self.clone(), unreported: self.shared.unreported.load(Relaxed).into() }
    }

    /// Adds the kernel's replies to the counters that they would have touched.
    pub fn count_hits(self: &Arc<Self>) {
        self.current().change_entries(|entries, count| entries.count_hits(count));
    }

    /// Also brings the `coredns_*` counters up to date.
    pub fn status(self: &Arc<Self>) -> KernelCacheStatus {
        self.count_hits();
        let state = self.state.lock();
        let now = Moment::now(self.shared);
        let mut interfaces: Vec<_> =
            state.pods.values().flat_map(|it| it.interfaces.clone()).collect();
        interfaces.sort();
        KernelCacheStatus {
            interfaces,
            pods: state.pods.values().filter(|pod| !pod.interfaces.is_empty()).count(),
            skipped_pods: state.scan.as_ref().map_or(0, |scan| scan.skipped),
            entries: state.entries.iter().filter(|it| it.is_live(now)).count(),
            replies: state.replies,
            retries: state.losses.tries,
            saved: state.losses.saved,
            outage: state.outage.is_on(),
            trouble: self.trouble(&state),
        }
    }

    fn trouble(&self, state: &State) -> Option<String> {
        let (scan, intercepted) = (state.scan.as_ref(), &state.views.intercepted);
        let unbound = || {
            let is_served = state.views.in_use().any(|(_, view)| view.is_intercepted);
            let address = *intercepted.addresses().first().filter(|_| !is_served)?;
            Some(format!("no block binds {address}, so all queries to it pass"))
        };
        let unseen = || {
            let elsewhere = self.shared.queries_elsewhere.load(Relaxed);
            let is_blind = intercepted.service.is_none() && !state.has_seen_query;
            let address = intercepted
                .given
                .first()
                .filter(|_| is_blind && elsewhere >= MIN_QUERIES_ELSEWHERE)?;
            Some(format!(
                "pods have sent {elsewhere} queries, and none to {address}; under socket load balancing, \
                 such as Cilium's, use --intercept NAMESPACE/SERVICE"
            ))
        };
        let known =
            scan.and_then(|scan| scan.trouble.clone()).or_else(|| state.views.trouble.clone());
        known.or_else(|| intercepted.trouble()).or_else(unbound).or_else(unseen)
    }

    /// The different answers that pods hold for this name and type.
    pub fn held_answers(self: &Arc<Self>, query: &Query<'_>) -> Vec<HeldAnswer> {
        let (state, now, mut pods) =
            (self.current(), Moment::now(self.shared), BTreeMap::<_, BTreeSet<_>>::new());
        for held in state.entries.iter().filter(|it| it.is_live(now)) {
            if let Some(asked) = Query::parse(&held.query)
                .filter(|it| it.name() == query.name() && it.record_type == query.record_type)
                && let Some(reply) = state.entries.reply(held, &held.query)
                && let Some(answer) = observe::parse(&asked, &reply)
            {
                let mut records = traffic::short_records(query.name(), answer.view());
                records.sort();
                pods.entry((answer.view().rcode.to_string(), records))
                    .or_default()
                    .insert(held.pod);
            }
        }
        pods.into_iter()
            .map(|((rcode, answer), pods)| HeldAnswer { pods: pods.len(), rcode, answer })
            .collect()
    }

    /// What happens to this query when a pod sends it to `router`'s address.
    pub fn explain(self: &Arc<Self>, router: &Arc<Router>, query: &Query<'_>) -> Vec<String> {
        let (state, lookup) = (self.current(), Lookup::of(query));
        let now = Moment::now(self.shared);
        let mut notes = Vec::new();
        for (id, view) in state.views.in_use().filter(|(_, view)| Arc::ptr_eq(&view.router, router))
        {
            let plan = view.plan_for(&lookup).filter(|_| view.is_intercepted);
            notes.extend(plan.map(|plan| match plan {
                _ if plan.does_more(lookup.name) => {
                    "the server answers pods that can reach the cluster's DNS, and others only from its own data"
                }
                _ if plan.may_answer(lookup.name) => {
                    "the server answers pods from its own data, or else sends their query on to the cluster's DNS"
                }
                _ => "a pod's query passes to the cluster's DNS, and not by this block's `forward`",
            }.to_owned()));
            let is_asked =
                |it: Query<'_>| it.name() == lookup.name && it.record_type == lookup.record_type;
            let live = state.entries.iter().filter(|it| it.view == id && it.is_live(now));
            let holders = live.filter(|it| Query::parse(&it.query).is_some_and(is_asked));
            notes.push(match holders.map(|it| it.pod).collect::<BTreeSet<_>>().len() {
                0 => "the kernel cache holds it for no pod".into(),
                1 => "the kernel cache holds it for 1 pod".into(),
                pods => format!("the kernel cache holds it for {pods} pods"),
            });
        }
        notes
    }
}
