//! Whether the cluster's DNS is wholly down, and which pods then get their expired answers.
//!
//! Silence alone may be a network policy, a slow name, or a pause of the server. So an outage takes all of these, for
//! two seconds in which the server has been running:
//!
//! - Pods have asked, and none has had NOERROR or NXDOMAIN.
//! - The node's own probe has had none either.
//! - That probe was answered before, or the Service has no ready endpoint.

use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::action::Action;
use super::cluster::ClusterDns;
use super::origin::Origin;
use crate::pods::kernel::layout::PodSerial;
use crate::pods::kernel::{Change, Time};

const EVIDENCE: Duration = Duration::from_secs(2);
/// The time between probes, and also how long a silence lasts before the first probe.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// So that slow names, or a pod that is denied, do not keep the node probing.
const PAUSE_AFTER_ANSWER: Duration = Duration::from_secs(2);
/// The pause between probes until one is answered. It doubles each time.
const FIRST_BASELINE_PAUSE: Duration = Duration::from_secs(1);
const LAST_BASELINE_PAUSE: Duration = Duration::from_secs(64);
/// In an outage, how often a query that got an expired answer is still sent, to detect recovery.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// A pod counts as blocked by a network policy if a query that left this long after its unanswered one was answered.
const DENIED_AFTER: Duration = Duration::from_millis(400);

/// How the cluster's DNS has treated one pod.
#[derive(Default)]
struct Contact {
    last_reply: Time,
    /// Its first query since its last reply that became overdue.
    unanswered_since: Option<Time>,
    /// Its last query that became overdue or got an error.
    last_failure: Time,
    gets_expired: bool,
}

struct Silence {
    since: Time,
    first_probe: Option<Time>,
}

#[derive(Default)]
pub struct Outage {
    is_on: bool,
    silence: Option<Silence>,
    /// Only queries that left after this can begin a silence.
    evidence_from: Time,
    /// When the latest query that was answered left.
    last_served: Time,
    is_probe_answered: bool,
    /// Answers to earlier probes say nothing of the policies that hold now.
    probes_count_from: Time,
    next_probe: Time,
    baseline_pause: Duration,
    next_sample: Time,
    pods: IndexMap<PodSerial, Contact, RandomState>,
}

impl Outage {
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn last_served(&self) -> Time {
        self.last_served
    }

    /// Whether the pod may get expired answers. The program still gives none to a pod that has asked another name
    /// server.
    pub fn gives_expired(&self, pod: PodSerial) -> bool {
        self.pods.get(&pod).is_some_and(|it| it.gets_expired)
    }

    pub fn remove_pod(&mut self, pod: PodSerial) {
        self.pods.swap_remove(&pod);
    }

    pub fn note_overdue(&mut self, query: &Origin) {
        let contact = self.pods.entry(query.pod).or_default();
        if query.time > contact.last_reply {
            contact.unanswered_since.get_or_insert(query.time);
        }
        self.note_failure(query);
    }

    /// Cilium's proxy makes REFUSED and SERVFAIL itself, so an error is no sign of life.
    pub fn note_reply(
        &mut self,
        query: &Origin,
        is_conclusive: bool,
        now: Time,
        out: &mut Vec<Action>,
    ) {
        let contact = self.pods.entry(query.pod).or_default();
        (contact.last_reply, contact.unanswered_since) = (now, None);
        if is_conclusive {
            self.note_answer(query.time, now, out)
        } else {
            self.note_failure(query)
        }
    }

    fn note_failure(&mut self, query: &Origin) {
        let contact = self.pods.entry(query.pod).or_default();
        contact.last_failure = contact.last_failure.max(query.time);
        if query.time > self.evidence_from {
            self.silence.get_or_insert(Silence { since: query.time, first_probe: None });
        }
    }

    pub fn note_probe_answer(&mut self, sent: Time, now: Time, out: &mut Vec<Action>) {
        if sent >= self.probes_count_from {
            (self.is_probe_answered, self.next_probe) = (true, now + PAUSE_AFTER_ANSWER);
        }
        self.note_answer(sent, now, out);
    }

    fn note_answer(&mut self, sent: Time, time: Time, out: &mut Vec<Action>) {
        self.last_served = self.last_served.max(sent);
        self.start_over(time, out);
    }

    /// Forgets the evidence from before `time`.
    pub fn start_over(&mut self, time: Time, out: &mut Vec<Action>) {
        self.evidence_from = self.evidence_from.max(time);
        self.silence.take_if(|it| it.since <= time);
        if self.silence.is_none() && std::mem::take(&mut self.is_on) {
            for (&pod, contact) in self.pods.iter_mut().filter(|it| it.1.gets_expired) {
                contact.gets_expired = false;
                out.push(Action::Kernel(Change::OutageSince(pod, Time::default())));
            }
        }
    }

    /// Discards earlier probe results, since a new policy, in force by `settled`, may block the node from the cluster's
    /// DNS.
    pub fn doubt_probe(&mut self, settled: Time) {
        (self.is_probe_answered, self.baseline_pause) = (false, Duration::ZERO);
        (self.probes_count_from, self.next_probe) = (settled, settled);
    }

    /// Whether this query, which an expired entry has answered, is to be sent all the same.
    pub fn takes_sample(&mut self, now: Time) -> bool {
        let is_due = now >= self.next_sample;
        if is_due {
            self.next_sample = now + SAMPLE_INTERVAL;
        }
        is_due
    }

    pub fn tick(&mut self, cluster: &ClusterDns, now: Time, out: &mut Vec<Action>) {
        let Some(&server) = cluster.addresses.first() else { return };
        let can_tell = self.is_probe_answered || cluster.has_no_ready_endpoint;
        if !can_tell {
            self.start_over(now, out);
            if now >= self.next_probe {
                let pause = 2 * self.baseline_pause;
                self.baseline_pause = pause.clamp(FIRST_BASELINE_PAUSE, LAST_BASELINE_PAUSE);
                self.next_probe = now + self.baseline_pause;
                out.push(Action::Probe(server));
            }
        }
        let Some(Silence { since, first_probe }) = &mut self.silence else { return };
        let is_due = now >= self.next_probe || !self.is_probe_answered && first_probe.is_none();
        if is_due && now.since(*since) >= PROBE_INTERVAL {
            first_probe.get_or_insert(now);
            self.next_probe = now + PROBE_INTERVAL;
            out.push(Action::Probe(server));
        }
        self.is_on = first_probe.is_some_and(|it| now.since(it) >= EVIDENCE - PROBE_INTERVAL);
        if !self.is_on {
            return;
        }
        for (&pod, contact) in self.pods.iter_mut().filter(|it| !it.1.gets_expired) {
            let is_denied =
                contact.unanswered_since.is_some_and(|it| it + DENIED_AFTER <= self.last_served);
            // Unless the API server confirms the outage, one of the pod's own queries must have failed. So a policy
            // that blocks a neighbour cannot cost this pod a fresh answer.
            if !is_denied && (cluster.has_no_ready_endpoint || contact.last_failure >= *since) {
                contact.gets_expired = true;
                out.push(Action::Kernel(Change::OutageSince(pod, *since)));
            }
        }
    }
}
