//! The parent names, such as `com.svc.cluster.local`, below which the program denies a pod's search-list names.
//!
//! The node asks for a parent when a pod has had NXDOMAIN below it, and again before each TTL ends while it is in use.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::bucket::Bucket;
use super::entries::MAX_STALE;
use super::event::Action;
use crate::cache::Subjects;
use crate::pods::kernel::layout::{Denial, MAX_PARENTS, ViewId};
use crate::pods::kernel::{Change, Time};
use crate::wire::{Name, Question, RecordType};

/// Bounds the queries for parents that nobody uses again, as under a flood of random names.
const BUCKET: Bucket = Bucket::full(100.0, Duration::from_secs(2));
/// For the new denial to be there before the old one ends.
const REFRESH_AHEAD: Duration = Duration::from_millis(300);
/// CoreDNS's cache counts a TTL down, so to ask again at once would gain nothing.
const PAUSE_FOR_DENIED: Duration = Duration::from_secs(1);
const PAUSE_FOR_EXISTING: Duration = Duration::from_secs(60);
const PAUSE_FOR_UNKNOWN: Duration = Duration::from_secs(5);
/// So that removing many does not hold up a query.
const REMOVALS_PER_TICK: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Parent {
    pub view: ViewId,
    pub name: Name,
}

impl Parent {
    pub fn question(&self) -> Question {
        Question::probe(self.name.clone(), RecordType::A, true)
    }
}

pub enum ParentReply {
    Denied(Box<Denial>, Subjects),
    Exists,
    /// It is denied, but the Corefile or a recent change forbids keeping that.
    NotKept,
    Failed,
}

struct Denied {
    /// After this, it is given only in an outage.
    expires: Time,
    generation: u32,
    subjects: Subjects,
    is_used: bool,
}

#[derive(Default)]
struct State {
    denied: Option<Denied>,
    is_asking: bool,
    ask_from: Time,
}

impl State {
    fn may_ask(&self, now: Time) -> bool {
        !self.is_asking && now >= self.ask_from
    }

    fn is_live(&self, generation: u32, now: Time) -> bool {
        self.denied.as_ref().is_some_and(|it| now < it.expires && it.generation >= generation)
    }
}

pub struct Parents {
    all: IndexMap<Parent, State, RandomState>,
    bucket: Bucket,
    generation: u32,
    services_since: Time,
}

impl Default for Parents {
    fn default() -> Self {
        Self { all: IndexMap::default(), bucket: BUCKET, generation: 0, services_since: Time(0) }
    }
}

impl Parents {
    pub fn set_generation(&mut self, generation: u32) {
        self.generation = generation;
    }

    pub fn denied(&self, now: Time) -> usize {
        self.all.values().filter(|it| it.is_live(self.generation, now)).count()
    }

    pub fn want(
        &mut self,
        parents: Vec<Parent>,
        server: SocketAddr,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        for parent in parents {
            let may_ask = match self.all.get(&parent) {
                Some(state) if state.is_live(self.generation, now) => return,
                Some(state) => state.may_ask(now),
                None => self.all.len() < MAX_PARENTS,
            };
            if may_ask && self.bucket.tokens(now) >= 1.0 {
                self.bucket.add(-1.0, now);
                self.all.entry(parent.clone()).or_default().is_asking = true;
                out.push(Action::AskParent(server, parent));
            }
        }
    }

    /// Each use has spared the cluster's DNS a query, so it pays for one of ours.
    pub fn note_use(&mut self, parents: &[Parent], now: Time) {
        self.bucket.add(1.0, now);
        for parent in parents.iter().rev() {
            if let Some(State { denied: Some(denied), .. }) = self.all.get_mut(parent) {
                denied.is_used = true;
                return;
            }
        }
    }

    pub fn note_reply(
        &mut self,
        parent: Parent,
        reply: ParentReply,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        let Some(state) = self.all.get_mut(&parent) else { return };
        let Parent { view, name } = parent;
        state.is_asking = false;
        state.ask_from = now
            + match reply {
                ParentReply::Denied(..) => PAUSE_FOR_DENIED,
                ParentReply::Exists => PAUSE_FOR_EXISTING,
                ParentReply::NotKept | ParentReply::Failed => PAUSE_FOR_UNKNOWN,
            };
        match reply {
            ParentReply::Denied(denial, subjects) => {
                let Denial { starts, ttl, generation, .. } = *denial;
                // The age is rounded up, so the last second would show a TTL of 0.
                let lasts = if starts < self.services_since { 0 } else { ttl.saturating_sub(1) };
                let expires = starts + Duration::from_secs(lasts.into());
                state.denied = Some(Denied { expires, generation, subjects, is_used: false });
                out.push(Action::Kernel(Change::StoreDenial(view, name, denial)));
            }
            ParentReply::Failed => state.denied.iter_mut().for_each(|it| it.is_used = false),
            ParentReply::Exists | ParentReply::NotKept => {
                if state.denied.take().is_some() {
                    out.push(Action::Kernel(Change::RemoveDenial(view, name)));
                }
            }
        }
    }

    /// The program does the same by [`Change::ServicesSince`].
    pub fn expire_all(&mut self, now: Time) {
        self.services_since = now;
        for denied in self.all.values_mut().filter_map(|it| it.denied.as_mut()) {
            denied.expires = denied.expires.min(now);
        }
    }

    pub fn remove_where(
        &mut self,
        is_outdated: impl Fn(&Parent, Subjects) -> bool,
        out: &mut Vec<Action>,
    ) {
        for (parent, state) in &mut self.all {
            if state.denied.take_if(|it| is_outdated(parent, it.subjects)).is_some() {
                out.push(Action::Kernel(Change::RemoveDenial(parent.view, parent.name.clone())));
            }
        }
    }

    pub fn tick(&mut self, server: SocketAddr, now: Time, out: &mut Vec<Action>) {
        // An expired denial stays for an outage, but only in room that is to spare.
        let stale_life = if self.all.len() < MAX_PARENTS / 2 { MAX_STALE } else { Duration::ZERO };
        let mut removals = 0;
        self.all.retain(|parent, state| {
            let may_ask = state.may_ask(now);
            let Some(denied) = &state.denied else { return !may_ask };
            let has_ended =
                denied.generation < self.generation || now >= denied.expires + stale_life;
            if has_ended && removals < REMOVALS_PER_TICK {
                (state.denied, removals) = (None, removals + 1);
                out.push(Action::Kernel(Change::RemoveDenial(parent.view, parent.name.clone())));
            } else if may_ask && denied.is_used && now + REFRESH_AHEAD >= denied.expires {
                state.is_asking = true;
                out.push(Action::AskParent(server, parent.clone()));
            }
            true
        });
    }
}
