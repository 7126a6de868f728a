//! Whether an upstream answers. Only a client's query can make it suspect, and any reply makes it healthy.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Client;
use crate::upstream::AttemptError;
use crate::wire::Protocol;

/// An outage that is shorter than this, such as a restart, only delays queries.
pub const DOWN_AFTER: Duration = Duration::from_secs(2);

/// An upstream's health, ordered from best to worst.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HealthState {
    #[default]
    Healthy,
    /// A query failed or is slow, and nothing has been answered since it was sent.
    Suspect,
    /// It has been suspect for [`DOWN_AFTER`], and health checks have failed too.
    Down,
    /// It sends queries back to this server, so it gets no client's query.
    Looping,
}

#[derive(Default)]
pub struct UpstreamHealth {
    pub is_looping: bool,
    pub last_reply: Option<Instant>,
    outage: Option<Outage>,
}

struct Outage {
    since: Instant,
    /// The name hash of the query that began the outage.
    name_hash: u64,
    protocol: Protocol,
    failed_checks: u32,
    /// Set once the upstream is down.
    next_trial: Option<Instant>,
    /// Whether `sequential` skips the upstream for all names, indexed by the client's protocol. Some upstreams ignore
    /// health checks and a name or two, so this is set only once a query for another name has failed, or an I/O error
    /// has occurred, while the upstream was down.
    is_gone: [bool; 2],
}

impl UpstreamHealth {
    pub fn state(&self) -> HealthState {
        match &self.outage {
            _ if self.is_looping => HealthState::Looping,
            Some(Outage { next_trial: Some(_), .. }) => HealthState::Down,
            Some(_) => HealthState::Suspect,
            None => HealthState::Healthy,
        }
    }

    pub fn is_gone_for(&self, client: &Client) -> bool {
        let is_gone = |it: &Outage| {
            it.is_gone[client.protocol as usize]
                || it.next_trial.is_some()
                    && (it.name_hash, it.protocol) == (client.name_hash, client.protocol)
        };
        self.is_looping || self.outage.as_ref().is_some_and(is_gone)
    }

    pub fn has_replied_since(&self, time: Instant) -> bool {
        self.last_reply > Some(time)
    }

    pub fn note_reply(&mut self, now: Instant) {
        (self.last_reply, self.outage) = (Some(now), None);
    }

    /// Notes a query that has had no reply. `fault` is `None` if the query has not failed yet and is only slow.
    pub fn note_silence(&mut self, client: &Client, sent: Instant, fault: Option<&AttemptError>) {
        if self.has_replied_since(sent) {
            return;
        }
        let Client { name_hash, protocol, .. } = *client;
        let new = Outage {
            since: sent,
            name_hash,
            protocol,
            failed_checks: 0,
            next_trial: None,
            is_gone: [false; 2],
        };
        let outage = self.outage.get_or_insert(new);
        let is_telling = fault
            .is_some_and(|it| outage.name_hash != name_hash || matches!(it, AttemptError::Io(_)));
        outage.is_gone[client.protocol as usize] |=
            is_telling && outage.next_trial.is_some() && sent >= outage.since + DOWN_AFTER;
    }

    pub fn note_failed_check(&mut self, max_fails: u32, now: Instant) {
        let Some(outage) = &mut self.outage else { return };
        outage.failed_checks += 1;
        // The failed queries count as one failure, since many are in flight at once.
        if 1 + outage.failed_checks >= max_fails && now - outage.since >= DOWN_AFTER {
            outage.next_trial.get_or_insert(now);
        }
    }

    /// Whether a trial is due. A down upstream may just ignore health checks, so it also gets one client's query in
    /// each `interval`.
    pub(super) fn claim_trial(&mut self, interval: Duration, now: Instant) -> bool {
        let next = self.outage.as_mut().and_then(|outage| outage.next_trial.as_mut());
        !self.is_looping && next.is_some_and(|next| super::claim(next, interval, now))
    }
}
