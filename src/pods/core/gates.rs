//! The gates in pods' stubs, which keep a pod from getting a reply that it has not asked for.
//!
//! A reply gets through a gate only by taking the gate's ticket. The gate of a pod's query has one ticket, so the pod
//! gets the first reply and no other. The gate of a retry or a probe has none.

use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::action::Action;
use super::origin::Origin;
use super::quota::Quota;
use crate::pods::kernel::layout::{FIRST_OWN_PORT, Flow, ID_SIZE, MAX_GATES, Signature};
use crate::pods::kernel::{Change, Time};

/// How long a gate lasts. By then conntrack has forgotten an unanswered query, so no reply can come back from the
/// Service's address.
const LIFE: Duration = Duration::from_secs(30);
const AFTER_ANSWER: Duration = Duration::from_secs(5);
/// The time allowed for a packet from the server to reach the stub before its gate ends.
const MARGIN: Duration = Duration::from_secs(1);
/// So that removing many does not hold up a query.
const REMOVALS_PER_TICK: usize = 256;

#[derive(Clone, Copy)]
pub enum Purpose {
    /// A pod's query. `is_rescued` is set once the pod has been given a retry's answer.
    Query { is_answered_by_us: bool, is_rescued: bool },
    /// A retry of the query `original`, or without one, a probe that the server sends from the pod's address.
    Ours { sent: Origin, original: Option<Flow> },
    /// A retry or a probe that has had its reply.
    Answered,
}

struct Gate {
    since: Time,
    until: Time,
    purpose: Box<Purpose>,
    /// Set for a retry or a probe. Once kube-proxy has dropped a replica, a late reply comes from the replica's own
    /// address.
    is_for_any_server: bool,
}

impl Gate {
    fn key(&self, flow: Flow) -> Flow {
        if self.is_for_any_server { flow.without_server() } else { flow }
    }
}

pub struct Gates {
    all: IndexMap<Flow, Gate, RandomState>,
    quota: Quota,
}

impl Default for Gates {
    fn default() -> Self {
        Self { all: IndexMap::default(), quota: Quota::new(MAX_GATES, MAX_GATES) }
    }
}

impl Gates {
    pub fn purpose(&mut self, flow: &Flow) -> Option<&mut Purpose> {
        self.all.get_mut(flow).map(|gate| &mut *gate.purpose)
    }

    /// Whether the gate has been in place since `time`, and will still be there for a reply that is sent now.
    pub fn guards(&self, flow: &Flow, time: Time, now: Time) -> bool {
        self.all.get(flow).is_some_and(|gate| gate.since <= time && now + MARGIN < gate.until)
    }

    /// The server is about to answer a query that has left, so the gate must stay to drop the reply from the network.
    pub fn keep_after_reply(&mut self, flow: &Flow, is_rescued: bool) {
        if let Some(purpose) = self.purpose(flow) {
            *purpose = Purpose::Query { is_answered_by_us: true, is_rescued };
        }
    }

    /// A retry or a probe has had its reply. The gate stays briefly, to drop a duplicate or a reply from an older
    /// server.
    pub fn note_answered(&mut self, flow: &Flow, now: Time) {
        if let Some(gate) = self.all.get_mut(flow) {
            (*gate.purpose, gate.until) = (Purpose::Answered, gate.until.min(now + AFTER_ANSWER));
        }
    }

    /// Adds or extends a gate so that the pod's query, which left at `sent`, gets only one reply. Returns whether there
    /// was room.
    pub fn guard_query(
        &mut self,
        flow: Flow,
        sent: Time,
        now: Time,
        out: &mut Vec<Action>,
    ) -> bool {
        let until = now + LIFE;
        let adds_ticket = match self.all.get_mut(&flow) {
            // The stub has put a ticket there, or an earlier call has.
            Some(gate) if sent < gate.until => {
                gate.until = until;
                false
            }
            _ => {
                self.remove(&flow, out);
                let purpose = Purpose::Query { is_answered_by_us: false, is_rescued: false };
                if !self.insert(flow, purpose, now) {
                    return false;
                }
                true
            }
        };
        let flow = self.all[&flow].key(flow);
        out.push(Action::Kernel(Change::AddGate { flow, until, adds_ticket }));
        true
    }

    /// Sends a retry or a probe with a new ID, from the pod's address and the port in `sent`. Returns whether there was
    /// room.
    pub fn send_ours(
        &mut self,
        sent: Origin,
        query: &[u8],
        original: Option<Flow>,
        id: [u8; ID_SIZE],
        out: &mut Vec<Action>,
    ) -> bool {
        debug_assert!(sent.client.address.port() >= FIRST_OWN_PORT);
        let query = [&id, &query[ID_SIZE..]].concat();
        let flow = sent.flow(&query);
        let is_taken = self.all.contains_key(&flow);
        if is_taken || !self.insert(flow, Purpose::Ours { sent, original }, sent.time) {
            return false;
        }
        let until = sent.time + LIFE;
        let flow = self.all[&flow].key(flow);
        out.push(Action::Kernel(Change::AddGate { flow, until, adds_ticket: false }));
        out.push(Action::Kernel(Change::Send(sent.query(Some(Signature::Retry), query))));
        true
    }

    fn insert(&mut self, flow: Flow, purpose: Purpose, now: Time) -> bool {
        let has_room = self.quota.take(flow.pod);
        if has_room {
            let is_for_any_server = matches!(purpose, Purpose::Ours { .. });
            let (until, purpose) = (now + LIFE, purpose.into());
            self.all.insert(flow, Gate { since: now, until, purpose, is_for_any_server });
        }
        has_room
    }

    pub fn remove(&mut self, flow: &Flow, out: &mut Vec<Action>) {
        if let Some(gate) = self.all.swap_remove(flow) {
            let flow = gate.key(*flow);
            let is_pod_s_last = self.quota.give_back(flow.pod) == 0;
            out.push(Action::Kernel(Change::RemoveGate { flow, is_pod_s_last }));
        }
    }

    pub fn remove_ended(&mut self, now: Time, out: &mut Vec<Action>) {
        let ended = self.all.iter().filter(|(_, gate)| gate.until <= now).map(|(flow, _)| *flow);
        for flow in Vec::from_iter(ended.take(REMOVALS_PER_TICK)) {
            self.remove(&flow, out);
        }
    }
}
