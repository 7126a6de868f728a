//! Passes over all entries. A pass goes in short steps between reports, so that no query waits for one.
//!
//! Each pass counts the kernel's hits, removes what has ended, and publishes a snapshot.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::job::{HeldEntry, Holders, Job, Pass};
use super::observe;
use super::state::PodDriver;
use crate::cache::{Held, Kind};
use crate::pods::core::{EntryRecord, Event, Expiry};
use crate::pods::kernel::Time;
use crate::pods::status::PodAddresses;
use crate::wire::Query;

const INTERVAL: Duration = Duration::from_secs(1);
/// Slots for each step. Removing this many entries takes under a millisecond.
const STEP: usize = 256;

impl PodDriver {
    pub(super) fn start_job(&mut self, job: Job) {
        match &job {
            Job::Changed(subjects) => self.on(Event::SweepParents(&|_, it| it.meet(subjects))),
            // All pods share the denials of parents.
            Job::Flush { zone, holders: Holders::All, .. } => {
                self.on(Event::SweepParents(&|parent, _| {
                    let (parent, zone) = (parent.name.view(), zone.view());
                    parent.is_within(zone) || zone.is_within(parent)
                }));
            }
            Job::Refresh(_) | Job::Find { .. } | Job::Flush { .. } => {}
        }
        self.sweeps.queued.push((Time::now(), job));
    }

    /// Takes one step, and gives whether there is more to do.
    pub(super) fn sweep(&mut self) -> bool {
        let Some(mut pass) = self.sweeps.pass.take().or_else(|| self.start_pass()) else {
            return !self.sweeps.queued.is_empty();
        };
        let (now, count) = (Time::now(), self.core.entries().slot_count());
        let slots = pass.next_slot..count.min(pass.next_slot + STEP);
        for slot in slots.clone().map(|it| it as u16) {
            if self.count_hits(slot, None) {
                self.on(Event::Used(slot));
            }
            self.visit(slot, &mut pass, now);
        }
        pass.next_slot = slots.end;
        let is_outdated = &|record: &EntryRecord| pass.jobs.iter().any(|job| job.removes(record));
        self.on(Event::Sweep { slots, is_outdated });
        if pass.next_slot < count {
            self.sweeps.pass = Some(pass);
            return true;
        }
        self.figures.live_entries = pass.live;
        self.tell_caches(&pass);
        self.publish();
        pass.jobs.into_iter().for_each(Job::finish);
        !self.sweeps.queued.is_empty()
    }

    fn start_pass(&mut self) -> Option<Pass> {
        let (sweeps, now) = (&mut self.sweeps, Time::now());
        let due = sweeps.queued.extract_if(.., |(time, _)| *time <= self.seen_until);
        let jobs: Vec<_> = due.map(|(_, job)| job).collect();
        if jobs.is_empty() && now.since(sweeps.last_start) < INTERVAL {
            return None;
        }
        sweeps.last_start = now;
        self.on(Event::OwnDataChanged(self.kernel.shared().generation.load(Relaxed)));
        Some(Pass { jobs, next_slot: 0, live: 0, held: Default::default() })
    }

    fn visit(&self, slot: u16, pass: &mut Pass, now: Time) {
        let entries = self.core.entries();
        let Some(record) = entries.get(slot) else { return };
        let is_live = match entries.expiry(record, now) {
            Expiry::Live => true,
            Expiry::Expired if self.figures.is_outage => false,
            Expiry::Expired | Expiry::Ended => return,
        };
        let mut is_removed = false;
        for job in &mut pass.jobs {
            let removes = job.removes(record);
            is_removed |= removes;
            match job {
                Job::Flush { removed, .. } => *removed += usize::from(removes),
                Job::Find { name, record_type, found, .. } => {
                    let is_asked =
                        |it: &Query<'_>| it.name() == name.view() && it.record_type == *record_type;
                    let query = Query::parse(&record.query).filter(is_asked);
                    found.extend(query.and_then(|query| self.describe(record, &query, !is_live)));
                }
                Job::Refresh(_) | Job::Changed(_) => {}
            }
        }
        if is_live && !is_removed {
            pass.count_live(record);
        }
    }

    /// Tells each `cache` how many entries pods hold for it. Its metrics count the kernel's hits, so they count those
    /// entries too.
    fn tell_caches(&self, pass: &Pass) {
        for cache in self.views.pipeline.caches() {
            let is_its = |&(view, plan): &(_, _)| {
                let plan = self.views.get(view).and_then(|it| it.plan(plan));
                plan.and_then(|it| it.cache.as_ref()).is_some_and(|it| Arc::ptr_eq(it, cache))
            };
            let of_kind = |kind: Kind| {
                let all = pass.held.iter().filter(|it| is_its(it.0));
                all.fold(Held::default(), |sum, (_, held)| sum + held[kind as usize])
            };
            *cache.held_for_pods.lock() = Kind::ALL.map(of_kind);
        }
    }

    fn describe(
        &self,
        record: &EntryRecord,
        query: &Query<'_>,
        is_expired: bool,
    ) -> Option<HeldEntry> {
        let entry = self.kernel.entry(&record.key(), record.size)?;
        Some(HeldEntry {
            owner: record.owner,
            answer: observe::parse(query, entry.reply())?,
            age: Time::now().since(entry.header.starts),
            counts_down: entry.header.ttl_count > 0,
            is_expired,
        })
    }

    pub(super) fn find_pod(&self, wanted: PodAddresses) -> Option<Holders> {
        let attached = || self.interfaces.iter().filter(|it| !it.1.is_empty()).map(|it| *it.0);
        let name = |pod: &_| self.identities.get(pod).map(|it| it.pod.to_string());
        let named = Vec::from_iter(attached().filter(|it| name(it).as_ref() == Some(&wanted.name)));
        if !named.is_empty() {
            return Some(Holders::Pods(named));
        }
        let may_be_unnamed = (!wanted.is_noted || self.identities.is_empty())
            && attached().any(|it| !self.identities.contains_key(&it));
        may_be_unnamed.then_some(Holders::Addresses(wanted.addresses))
    }

    /// Adds a slot's hits to the counters that they would have touched, and gives whether there were any. `removed` is
    /// the record that the slot has just lost.
    pub(super) fn count_hits(&mut self, slot: u16, removed: Option<&EntryRecord>) -> bool {
        let hits = &self.kernel.shared().hits[usize::from(slot)];
        if hits.load(Relaxed) == 0 {
            return false;
        }
        let times = hits.swap(0, Relaxed).into();
        self.figures.replays += times;
        if let Some(record) = removed.or_else(|| self.core.entries().get(slot)) {
            observe::replayed_in_bulk(&self.views, record, times);
        }
        true
    }
}
