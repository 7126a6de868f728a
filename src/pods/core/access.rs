//! Whether a pod can reach the cluster's DNS. Only then may it use a block that forwards elsewhere, or edits queries.
//!
//! A reply from the cluster's DNS proves that it can. If the pod has had none lately, the server probes from the pod's
//! address.

use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::action::Action;
use super::origin::{Origin, Owner};
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::PodSerial;

/// Once a verdict is this old, the next query starts a new check.
const RECHECK_ALLOWED: Duration = Duration::from_secs(5);
const RECHECK_DENIED: Duration = Duration::from_secs(1);
/// Once a verdict is this old, the next query also waits for the check.
const MAX_AGE: Duration = Duration::from_secs(30);
/// Probes for one check. Each has its own source port, so that one dead replica does not look like a network policy.
const ATTEMPTS: u32 = 3;
const ATTEMPT_WAIT: Duration = Duration::from_millis(60);
/// Bounds the verdicts and checks for one pod, which can forge source addresses.
const MAX_ADDRESSES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    Allowed,
    Denied,
    /// [`Action::AccessSettled`] will follow.
    Checking,
}

#[derive(Clone, Copy)]
struct Verdict {
    is_allowed: bool,
    time: Time,
}

struct Check {
    origin: Origin,
    started: Time,
    attempts: u32,
}

#[derive(Default)]
pub struct AccessChecks {
    verdicts: HashMap<PodSerial, HashMap<IpAddr, Verdict>>,
    checks: IndexMap<Owner, Check, RandomState>,
}

impl AccessChecks {
    fn verdict(&self, owner: Owner) -> Option<Verdict> {
        self.verdicts.get(&owner.pod)?.get(&owner.client).copied()
    }

    /// What the last verdict says, however old it is.
    fn was_allowed(&self, owner: Owner) -> bool {
        self.verdict(owner).is_some_and(|it| it.is_allowed)
    }

    pub fn access(&self, owner: Owner, now: Time) -> Access {
        match self.verdict(owner).filter(|it| now.since(it.time) < MAX_AGE) {
            None if self.checks.contains_key(&owner) => Access::Checking,
            _ if self.was_allowed(owner) => Access::Allowed,
            _ => Access::Denied,
        }
    }

    pub fn is_checking(&self) -> bool {
        !self.checks.is_empty()
    }

    pub fn check_if_due(&mut self, origin: Origin, now: Time) {
        let owner = origin.owner();
        let is_fresh = self.verdict(owner).is_some_and(|Verdict { is_allowed, time }| {
            now.since(time) < if is_allowed { RECHECK_ALLOWED } else { RECHECK_DENIED }
        });
        let running = || self.checks.keys().filter(|it| it.pod == owner.pod).count();
        if !is_fresh && running() < MAX_ADDRESSES {
            self.checks.entry(owner).or_insert(Check { origin, started: now, attempts: 0 });
        }
    }

    pub fn settle(&mut self, owner: Owner, is_allowed: bool, now: Time, out: &mut Vec<Action>) {
        let all = self.verdicts.entry(owner.pod).or_default();
        if all.len() >= MAX_ADDRESSES {
            all.retain(|_, it| now.since(it.time) < MAX_AGE);
        }
        if all.len() < MAX_ADDRESSES || all.contains_key(&owner.client) {
            all.insert(owner.client, Verdict { is_allowed, time: now });
        }
        if self.checks.swap_remove(&owner).is_some() {
            out.push(Action::AccessSettled(owner));
        }
    }

    pub fn forget(&mut self, pod: PodSerial) {
        self.verdicts.remove(&pod);
    }

    pub fn remove_pod(&mut self, pod: PodSerial, out: &mut Vec<Action>) {
        self.forget(pod);
        let checks = self.checks.extract_if(.., |owner, _| owner.pod == pod);
        out.extend(checks.map(|(owner, _)| Action::AccessSettled(owner)));
    }

    /// Returns the origins to send a probe from. `last_served` is when the latest query that was answered left.
    pub fn tick(&mut self, last_served: Time, now: Time, out: &mut Vec<Action>) -> Vec<Origin> {
        let (mut askers, mut failed) = (Vec::new(), Vec::new());
        for (&owner, check) in &mut self.checks {
            if now < check.started + check.attempts * ATTEMPT_WAIT {
                continue;
            } else if check.attempts == ATTEMPTS {
                failed.push((owner, check.started));
                continue;
            }
            check.attempts += 1;
            askers.push(check.origin);
        }
        for origin in &askers {
            // A pod loses its access only if another client is answered meanwhile. All may be idle, so the node probes
            // too.
            if self.checks[&origin.owner()].attempts == 2 && self.was_allowed(origin.owner()) {
                out.push(Action::Probe(origin.server.address));
            }
        }
        for (owner, started) in failed {
            // Silence may be an outage and not a network policy, so it counts only if another client was answered.
            self.settle(owner, self.was_allowed(owner) && last_served < started, now, out);
        }
        askers
    }
}
