//! What to send for a query, and when it is over. There is no I/O, clock or lock in here.
//!
//! A query may always have one attempt under way, as in CoreDNS. Each concurrent attempt costs a token from its
//! upstream's retry [`budget`], so under pressure a query behaves as it would in CoreDNS.

mod budget;
mod edns;
mod health;
mod pace;
mod query;
mod standing;
mod table;

use std::time::Duration;

pub(super) use health::DOWN_AFTER;
pub use health::HealthState;
pub(super) use query::{Decision, QueryState};
pub(super) use standing::{HasStanding, Standing};
use tokio::time::Instant;

use crate::wire::{Form, Protocol};

/// A reply that takes longer is slow: its upstream is suspect, and the next one is asked as well. It is short
/// enough to get past two silent upstreams in a second.
pub(super) const SLOW: Duration = Duration::from_millis(400);

/// The properties of a client's query that affect how it is sent upstream.
#[derive(Debug, Clone, Copy)]
pub(super) struct Client {
    pub protocol: Protocol,
    pub form: Form,
    /// Whether the question has DO or an option.
    pub needs_edns: bool,
    pub name_hash: u64,
}

/// What a message has besides its question.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    /// With the additions, EDNS and the AD flag, so that one answer suits every client.
    Full,
    AsSent,
    Bare,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Way {
    pub protocol: Protocol,
    pub level: Level,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Costs nothing from the retry budget. A query has one of these at a time.
    Free,
    /// Goes to another upstream while the free attempt is still waiting.
    Hedge,
    /// Goes to an upstream that was already asked and has not replied, in case a packet was lost.
    Resend,
    /// No client waits for it. It tests whether the upstream is back, or now accepts the additions.
    Trial,
}

/// One message to one upstream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Attempt {
    /// The upstream's index in the query's list of upstreams.
    pub upstream: usize,
    pub way: Way,
    pub form: Form,
    pub kind: Kind,
    pub sent: Instant,
    /// Set on a retry, since whatever silenced or closed one pooled connection may have hit them all.
    pub wants_new_connection: bool,
}

/// A rate limit: returns true at most once in each `interval`.
fn claim(next: &mut Instant, interval: Duration, now: Instant) -> bool {
    let is_due = *next <= now;
    if is_due {
        *next = now + interval;
    }
    is_due
}
