//! What `status`, `explain`, `flush`, `top` and `tail` ask of the transparent cache. Each waits for the driver, so none
//! may be called on a runtime's own thread.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use super::driver::{Command, HeldEntry, Holders, Job, Totals};
use super::handle::{DRIVER_PATIENCE, PodCache};
use super::kernel::layout::ViewId;
use super::routing::View;
use super::status::{HeldAnswer, KernelCacheStatus, PodAddresses, PodEntry, UNSEEN};
use crate::node::DNS_PORT;
use crate::pipeline::Router;
use crate::traffic;
use crate::wire::{Lookup, Name, Query, RecordType, Sections};
use crate::zone::file::record_text;

const NO_ANSWER: &str = "the kernel cache has not answered in time; try again";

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
        let known = self.intercepted.trouble().or_else(unbound);
        KernelCacheStatus {
            trouble: known.or_else(|| snapshot.status.trouble.clone()),
            policy_trouble: routing.policies.as_ref().and_then(|(_, watch)| watch.trouble()),
            ..snapshot.status.clone()
        }
    }

    /// The totals since the start, by the label of each namespace.
    pub fn totals(&self) -> BTreeMap<String, Totals> {
        self.snapshot.load().totals.clone()
    }

    /// Removes the entries of `zone` and all below it, and gives their number.
    pub fn flush(&self, zone: Name, pod: Option<&PodAddresses>) -> Result<usize, String> {
        let holders = match pod {
            Some(pod) => self.find_pod(pod)?.ok_or_else(|| self.not_served(pod))?,
            None => Holders::All,
        };
        let flush = |reply| Command::Sweep(Job::Flush { zone, holders, removed: 0, reply });
        Ok(self.ask(flush).ok_or(NO_ANSWER)?)
    }

    fn find_pod(&self, pod: &PodAddresses) -> Result<Option<Holders>, String> {
        Ok(self.ask(|reply| Command::FindPod(pod.clone(), reply)).ok_or(NO_ANSWER)?)
    }

    fn not_served(&self, pod: &PodAddresses) -> String {
        let cause = self.status().trouble.unwrap_or_else(|| "it is left out, or has ended".into());
        format!("the kernel cache does not serve the pod `{}`: {cause}", pod.name)
    }

    /// Fails if the server can see none of this pod's queries.
    pub fn check_visible(&self, pod: &PodAddresses) -> Result<(), String> {
        let has_socket =
            self.routing.lock().addresses.servers.values().any(|it| !it.is_intercepted);
        if has_socket || self.find_pod(pod)?.is_some() { Ok(()) } else { Err(self.not_served(pod)) }
    }

    /// What pods hold for this query's name and type.
    pub fn holdings(&self, query: &Query<'_>) -> Result<Holdings, String> {
        let (name, record_type) = (query.name().to_name(), query.record_type);
        let find = |reply| {
            Command::Sweep(Job::Find { name: name.clone(), record_type, found: Vec::new(), reply })
        };
        let (entries, routing) = (self.ask(find).ok_or(NO_ANSWER)?, self.routing.lock());
        let ids = BTreeSet::from_iter(routing.addresses.servers.values().map(|it| it.id));
        let view = |id| Some((id, routing.views.as_ref()?.get(id)?.clone()));
        // Under `--observe-only`, entries feed only the forecast, and no pod gets them.
        let only_observes = self.only_observes();
        let entries = if only_observes { Vec::new() } else { entries };
        Ok(Holdings {
            name,
            entries,
            only_observes,
            views: ids.into_iter().filter_map(view).collect(),
        })
    }

    /// What happens when `pod` sends this query to `nameserver`, or else to the cluster's DNS. `None` if the program
    /// does not know that server.
    pub fn follow(
        &self,
        pod: &PodAddresses,
        nameserver: Option<IpAddr>,
        query: &Query<'_>,
    ) -> Result<Option<PodQuestion>, String> {
        let Some((id, view)) = self.view_at(nameserver) else { return Ok(None) };
        let entries = match self.find_pod(pod)? {
            Some(holders) => self.holdings(query)?.entries_where(|it| {
                holders.include(&it.owner) && (nameserver.is_none() || it.owner.view == id)
            }),
            None if view.is_intercepted => return Err(self.not_served(pod)),
            None => Vec::new(),
        };
        let name = query.name();
        let destination = match view.plan_for(&Lookup::of(query)) {
            _ if !view.is_intercepted => Destination::Server,
            _ if self.only_observes() => Destination::Cluster,
            Some(plan) if plan.does_more(name) => Destination::Server,
            Some(plan) if plan.may_answer(name) => Destination::OwnData,
            Some(plan) if matches!(query.record_type, RecordType::A | RecordType::AAAA) => {
                let find = |reply| Command::FindDenial(plan.parents(id, name), reply);
                let denial = self.ask(find).ok_or(NO_ANSWER)?;
                denial.map_or(Destination::Cluster, |(parent, left)| Destination::Denied {
                    parent,
                    left,
                })
            }
            _ => Destination::Cluster,
        };
        Ok(Some(PodQuestion { router: view.router.clone(), entries, destination }))
    }

    fn only_observes(&self) -> bool {
        self.shared.only_observes.load(Relaxed) != 0
    }

    fn view_at(&self, nameserver: Option<IpAddr>) -> Option<(ViewId, Arc<View>)> {
        let routing = self.routing.lock();
        let servers = routing.addresses.servers.iter();
        let (_, server) = servers
            .filter(|(at, _)| nameserver.is_none_or(|it| at.ip() == it))
            .min_by_key(|(at, it)| (!it.is_intercepted, at.port() != DNS_PORT))?;
        Some((server.id, routing.views.as_ref()?.get(server.id)?.clone()))
    }

    pub fn watch(self: &Arc<Self>) -> KernelWatch {
        // Handle the earlier reports first, so that the new watcher does not see them.
        self.ask(Command::CatchUp);
        self.shared.reports_hits.fetch_add(1, Relaxed);
        KernelWatch { cache: self.clone(), unreported: self.shared.unreported.load(Relaxed).into() }
    }
}

/// One question of one pod.
pub struct PodQuestion {
    /// The router of the address that the pod asks.
    pub router: Arc<Router>,
    pub entries: Vec<PodEntry>,
    pub destination: Destination,
}

/// Where a pod's query goes when it finds no entry.
pub enum Destination {
    /// To the whole server block.
    Server,
    /// To the local names, and then on to the cluster's DNS.
    OwnData,
    /// The search shortcut denies it.
    Denied {
        parent: Name,
        left: Duration,
    },
    Cluster,
}

/// The entries that pods may get for one question.
pub struct Holdings {
    name: Name,
    entries: Vec<HeldEntry>,
    only_observes: bool,
    /// The views that some address leads to.
    views: Vec<(ViewId, Arc<View>)>,
}

impl Holdings {
    pub fn answers(&self) -> Vec<HeldAnswer> {
        let mut pods = BTreeMap::<_, BTreeSet<_>>::new();
        for HeldEntry { owner, answer, .. } in &self.entries {
            let mut records = traffic::short_records(self.name.view(), answer.view());
            records.sort();
            pods.entry((answer.view().rcode.to_string(), records)).or_default().insert(owner.pod);
        }
        let answers = pods.into_iter();
        answers
            .map(|((rcode, answer), pods)| HeldAnswer { pods: pods.len(), rcode, answer })
            .collect()
    }

    /// The entries of the pod at `client`, for its queries to `router`'s address.
    pub fn of_client(&self, client: IpAddr, router: &Arc<Router>) -> Vec<PodEntry> {
        let leads_there =
            |id| self.views.iter().any(|it| it.0 == id && Arc::ptr_eq(&it.1.router, router));
        self.entries_where(|it| it.owner.client == client && leads_there(it.owner.view))
    }

    /// The newest is first.
    fn entries_where(&self, is_wanted: impl Fn(&HeldEntry) -> bool) -> Vec<PodEntry> {
        let mut wanted = Vec::from_iter(self.entries.iter().filter(|it| is_wanted(it)));
        wanted.sort_by_key(|it| it.age);
        wanted.into_iter().map(|it| self.describe(it)).collect()
    }

    fn describe(&self, entry: &HeldEntry) -> PodEntry {
        let answer = entry.answer.view();
        // The program rounds the age up.
        let spent = match entry {
            HeldEntry { is_expired: true, .. } => u32::MAX,
            HeldEntry { counts_down: true, age, .. } => age.as_secs_f64().ceil() as u32,
            _ => 0,
        };
        let mut records = Sections::decode(self.name.view(), answer).unwrap_or_default().answer;
        records.iter_mut().for_each(|it| it.ttl = it.ttl.saturating_sub(spent));
        PodEntry {
            client: entry.owner.client,
            rcode: answer.rcode.to_string(),
            answer: records.iter().map(record_text).collect(),
            age_seconds: entry.age.as_secs(),
            ttl: answer.least_ttl().map(|ttl| ttl.saturating_sub(spent)),
            expired: entry.is_expired,
        }
    }

    /// What happens to the query when a pod sends it to `router`'s address.
    pub fn explain(&self, router: &Arc<Router>, query: &Query<'_>) -> Vec<String> {
        let (lookup, mut notes) = (Lookup::of(query), Vec::new());
        for (id, view) in self.views.iter().filter(|(_, view)| Arc::ptr_eq(&view.router, router)) {
            let plan = view.plan_for(&lookup).filter(|_| view.is_intercepted);
            notes.extend(plan.map(|plan| match plan {
                _ if self.only_observes => "the cache only observes, so a pod's query goes to the cluster's DNS",
                _ if plan.does_more(lookup.name) => {
                    "the server answers pods that can reach the cluster's DNS, and others only from its own data"
                }
                _ if plan.may_answer(lookup.name) => {
                    "the server answers pods from its own data, or else sends their query on to the cluster's DNS"
                }
                _ if !plan.parents(*id, lookup.name).is_empty() => {
                    "a pod's query goes on to the cluster's DNS, unless that has denied a parent of the name"
                }
                _ => "a pod's query goes on to the cluster's DNS, and not by this block's `forward`",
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
    /// Says which queries go uncounted. `None` without `--intercept`, when the server reports only on its own sockets,
    /// and sees all that comes to those.
    pub fn unseen(&self) -> Option<&'static str> {
        (!self.cache.intercepted.is_empty()).then_some(UNSEEN)
    }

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
