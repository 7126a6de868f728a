//! The parent names, such as `com.svc.cluster.local`, below which the program denies a pod's search-list names.
//!
//! The node asks for a parent when a pod has had NXDOMAIN below it, and again before each TTL ends while it is in use.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::action::Action;
use super::bucket::Bucket;
use super::record::{MAX_STALE, Parent, ParentReply};
use crate::cache::Subjects;
use crate::pods::kernel::layout::{Denial, MAX_PARENTS};
use crate::pods::kernel::{Change, Time};

/// Bounds the queries for parents that nobody uses again, as under a flood of random names.
const BUCKET: Bucket = Bucket::full(100.0, Duration::from_secs(2));
/// How long before a denial expires it is refreshed, so that there is no gap.
const REFRESH_AHEAD: Duration = Duration::from_millis(300);
/// CoreDNS's cache counts a TTL down, so asking again at once would gain nothing.
const PAUSE_FOR_DENIED: Duration = Duration::from_secs(1);
const PAUSE_FOR_EXISTING: Duration = Duration::from_secs(60);
const PAUSE_FOR_UNKNOWN: Duration = Duration::from_secs(5);
/// So that removing many does not hold up a query.
const REMOVALS_PER_TICK: usize = 64;

struct Denied {
    /// After this time, the denial is served only in an outage.
    expires: Time,
    generation: u32,
    subjects: Subjects,
    is_used: bool,
    is_remainder: bool,
}

#[derive(Default)]
struct State {
    denied: Option<Denied>,
    /// The address that the node is asking about this parent, while a query is in flight.
    asking: Option<SocketAddr>,
    ask_from: Time,
    exists: bool,
    /// The parents to ask for next, if this one exists.
    below: Vec<Parent>,
}

impl State {
    fn may_ask(&self, now: Time) -> bool {
        self.asking.is_none() && now >= self.ask_from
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

    /// For how much longer the program denies the names below `parent`.
    pub fn denial_left(&self, parent: &Parent, now: Time) -> Option<Duration> {
        let state = self.all.get(parent).filter(|it| it.is_live(self.generation, now))?;
        Some(state.denied.as_ref()?.expires.since(now))
    }

    /// Asks from the top down, since below a denied parent no other is needed.
    pub fn want(
        &mut self,
        mut parents: Vec<Parent>,
        server: SocketAddr,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        let known = |parent| self.all.get(parent);
        if parents.iter().filter_map(known).any(|it| it.is_live(self.generation, now)) {
            return;
        }
        let Some(first) = parents.iter().position(|it| known(it).is_none_or(|it| !it.exists))
        else {
            return;
        };
        let may_ask =
            known(&parents[first]).map_or(self.all.len() < MAX_PARENTS, |it| it.may_ask(now));
        if may_ask && self.bucket.tokens(now) >= 1.0 {
            self.bucket.add(-1.0, now);
            let (below, parent) = (parents.split_off(first + 1), parents.remove(first));
            let state = self.all.entry(parent.clone()).or_default();
            (state.asking, state.below) = (Some(server), below);
            out.push(Action::AskParent(server, parent));
        }
    }

    /// Each use has spared the cluster's DNS a query, so it adds a token to the bucket.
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
        let (server, below) = (state.asking.take(), std::mem::take(&mut state.below));
        state.exists = matches!(reply, ParentReply::Exists);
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
                // CoreDNS's cache may have returned only the rest of the old TTL, too short to see a use in. So the
                // denial stays marked as used for one more refresh.
                let is_used = state.denied.as_ref().is_some_and(|old| {
                    old.is_used && !old.is_remainder && expires <= old.expires + PAUSE_FOR_DENIED
                });
                state.denied =
                    Some(Denied { expires, generation, subjects, is_used, is_remainder: is_used });
                out.push(Action::Kernel(Change::StoreDenial(view, name.clone(), denial)));
                // The program takes the longest match, even if that has expired.
                let is_below =
                    |it: &Parent| it.view == view && it.name.view().parent() == Some(name.view());
                self.remove_where(|it, _| is_below(it), out);
            }
            ParentReply::Failed => state.denied.iter_mut().for_each(|it| it.is_used = false),
            ParentReply::Exists | ParentReply::NotKept => {
                if state.denied.take().is_some() {
                    out.push(Action::Kernel(Change::RemoveDenial(view, name)));
                }
                if let Some(server) = server.filter(|_| state.exists) {
                    self.want(below, server, now, out);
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
        // An expired denial is kept in case of an outage, but only while there is spare room.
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
                state.asking = Some(server);
                out.push(Action::AskParent(server, parent.clone()));
            }
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pods::kernel::layout::{MAX_SOA, ViewId};
    use crate::testing::{address, name};

    struct Node(Parents, Vec<Action>);

    fn parent(text: &str) -> Parent {
        Parent { view: ViewId(1), name: name(text) }
    }

    fn at(ms: u64) -> Time {
        Time((1_000_000 + ms) * 1_000_000)
    }

    impl Node {
        fn want(&mut self, parents: &[&str], ms: u64) -> Vec<String> {
            let parents = parents.iter().copied().map(parent).collect();
            self.0.want(parents, address("192.0.2.10:53"), at(ms), &mut self.1);
            self.actions()
        }

        /// Without a TTL, the parent exists.
        fn answer(&mut self, text: &str, ttl: Option<u32>, ms: u64) -> Vec<String> {
            let denial = |ttl| Denial {
                starts: at(ms),
                ttl,
                generation: 0,
                flags: [0; 2],
                soa_size: 0,
                ttl_offset: 0,
                soa: [0; MAX_SOA],
            };
            let reply = ttl.map_or(ParentReply::Exists, |it| {
                ParentReply::Denied(denial(it).into(), Subjects::None)
            });
            self.0.note_reply(parent(text), reply, at(ms), &mut self.1);
            self.actions()
        }

        fn tick(&mut self, ms: u64) -> Vec<String> {
            self.0.tick(address("192.0.2.10:53"), at(ms), &mut self.1);
            self.actions()
        }

        fn actions(&mut self) -> Vec<String> {
            let describe = |action| match action {
                Action::AskParent(_, parent) => format!("ask {}", parent.name),
                Action::Kernel(Change::StoreDenial(_, name, _)) => format!("store {name}"),
                Action::Kernel(Change::RemoveDenial(_, name)) => format!("remove {name}"),
                _ => unreachable!("parents take no other action"),
            };
            self.1.drain(..).map(describe).collect()
        }
    }

    const NOTHING: [&str; 0] = [];

    #[test]
    fn it_asks_from_the_top_and_a_denial_replaces_those_below_it() {
        let (mut node, both) = (Node(Parents::default(), Vec::new()), ["shop.svc", "com.shop.svc"]);
        assert_eq!(node.want(&both, 0), ["ask shop.svc"]);
        assert_eq!(node.answer("shop.svc", None, 1), ["ask com.shop.svc"]);
        assert_eq!(node.answer("com.shop.svc", Some(30), 2), ["store com.shop.svc"]);
        assert_eq!(node.want(&both, 3), NOTHING);
        assert_eq!(node.tick(70_000), NOTHING, "nobody has used it");
        assert_eq!(node.want(&both, 70_001), ["ask shop.svc"]);
        assert_eq!(
            node.answer("shop.svc", Some(30), 70_002),
            ["store shop.svc", "remove com.shop.svc"]
        );
    }

    #[test]
    fn a_used_denial_is_renewed_also_when_coredns_gives_only_its_remainder() {
        let mut node = Node(Parents::default(), Vec::new());
        node.want(&["com.svc"], 0);
        node.answer("com.svc", Some(30), 0);
        node.0.note_use(&[parent("com.svc")], at(5000));
        assert_eq!([node.tick(28_000), node.tick(28_800)], [vec![], vec!["ask com.svc"]]);
        node.answer("com.svc", Some(1), 28_800);
        assert_eq!(node.tick(29_800), ["ask com.svc"]);
        node.answer("com.svc", Some(30), 29_800);
        assert_eq!(node.tick(60_000), NOTHING);
    }

    #[test]
    fn a_flood_of_new_parents_costs_the_cluster_s_dns_a_bounded_number_of_queries() {
        let mut node = Node(Parents::default(), Vec::new());
        let asked: usize =
            (0..10_000).map(|ms| node.want(&[&format!("p{ms}.svc")], ms).len()).sum();
        assert!((100..=105).contains(&asked), "{asked}");
    }
}
