//! What to send for a query, and when it is over. There is no I/O, clock or lock in here.
//!
//! A query may always have one attempt under way, as in CoreDNS. Any that runs beside it is paid for from its
//! upstream's [`budget`], so under pressure a query behaves as it would there.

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
pub(super) use query::{Query, Step};
pub(super) use standing::{HasStanding, Standing};
use tokio::time::Instant;

use crate::wire::{Form, Protocol};

/// A reply that takes longer is slow: its upstream is suspect, and the next one is asked as well. It is short
/// enough to get past two silent upstreams in a second.
pub(super) const SLOW: Duration = Duration::from_millis(400);

/// What bears on how a question is sent.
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
    /// Our additions, EDNS and the AD flag, so that one answer suits every client.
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
    /// A query has one of these at a time.
    Free,
    /// To another upstream, while the free one waits.
    Hedge,
    /// To an upstream that has been asked and is quiet, in case a packet was lost.
    Resend,
    /// No client waits for it. It shows whether the upstream is back, or takes our additions by now.
    Trial,
}

/// One message to one upstream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Attempt {
    /// Its place in the query's order.
    pub upstream: usize,
    pub way: Way,
    pub form: Form,
    pub kind: Kind,
    pub sent: Instant,
    /// What silenced or closed one connection may have struck them all.
    pub wants_new_connection: bool,
}

/// True once in each interval.
fn claim(next: &mut Instant, interval: Duration, now: Instant) -> bool {
    let is_due = *next <= now;
    if is_due {
        *next = now + interval;
    }
    is_due
}
