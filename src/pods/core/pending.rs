//! Pods' queries that have left and have no reply yet.

use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::origin::Origin;
use super::quota::Quota;
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::Flow;

const FOR_POD: usize = 256;
const FOR_NODE: usize = 16384;
/// When a query in the cluster's domain is overdue. That is soon, since CoreDNS answers such names from memory.
const WAIT_IN_CLUSTER: Duration = Duration::from_millis(100);
const WAIT_OUTSIDE: Duration = Duration::from_millis(400);
/// glibc's default timeout. After it, the client no longer waits for the reply.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// A retry that used the port and address of an earlier one that was answered.
#[derive(Clone, Copy)]
pub struct KnownPathRetry {
    pub path_worked: Time,
    pub sent: Time,
}

pub struct Pending {
    pub origin: Origin,
    pub query: Box<[u8]>,
    pub is_in_cluster: bool,
    pub may_keep_reply: bool,
    /// Whether the client has sent it again, so that a reply may be to either.
    pub is_resent: bool,
    pub retries_left: u8,
    /// Its first retry on a known path. If a later one is answered before it, it counts as dropped.
    pub known_path_retry: Option<KnownPathRetry>,
    /// Whether the program may yet be asked for an expired answer to it.
    pub may_get_expired: bool,
    /// When the query, or its latest retry, left.
    pub last_sent: Time,
}

impl Pending {
    fn wait(&self) -> Duration {
        if self.is_in_cluster { WAIT_IN_CLUSTER } else { WAIT_OUTSIDE }
    }

    pub fn is_overdue(&self, time: Time) -> bool {
        time.since(self.origin.time) >= self.wait()
    }

    /// Whether a reply at `time` has waited in a queue. An outside name may be slow by itself.
    pub fn shows_slowness(&self, time: Time) -> bool {
        let is_from_memory = self.is_in_cluster && self.origin.view.is_intercepted;
        is_from_memory && !self.is_resent && self.is_overdue(time)
    }

    pub fn needs_retry(&self, time: Time) -> bool {
        self.retries_left > 0 && time.since(self.last_sent) >= self.wait()
    }

    pub fn is_abandoned(&self, time: Time) -> bool {
        time.since(self.origin.time) >= MAX_WAIT
    }
}

pub struct PendingQueries {
    all: IndexMap<Flow, Pending, RandomState>,
    quota: Quota,
}

impl Default for PendingQueries {
    fn default() -> Self {
        Self { all: IndexMap::default(), quota: Quota::new(FOR_POD, FOR_NODE) }
    }
}

impl PendingQueries {
    /// Past the quota, the query is not tracked, so it gets no retry and its reply is not cached.
    pub fn add(&mut self, flow: Flow, pending: Pending) {
        if let Some(first) = self.all.get_mut(&flow) {
            first.is_resent = true;
            first.may_keep_reply &= pending.may_keep_reply && first.query == pending.query;
        } else if self.quota.take(flow.pod) {
            self.all.insert(flow, pending);
        }
    }

    pub fn get_mut(&mut self, flow: &Flow) -> Option<&mut Pending> {
        self.all.get_mut(flow)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Flow, &Pending)> {
        self.all.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn remove(&mut self, flow: &Flow) -> Option<Pending> {
        self.all.swap_remove(flow).inspect(|_| _ = self.quota.give_back(flow.pod))
    }

    pub fn remove_where(&mut self, is_gone: impl Fn(&Pending) -> bool) -> Vec<Pending> {
        let gone = Vec::from_iter(self.iter().filter(|it| is_gone(it.1)).map(|it| *it.0));
        gone.iter().filter_map(|flow| self.remove(flow)).collect()
    }
}
