//! All that is remembered of an upstream from one query to the next.

use tokio::time::Instant;

use super::budget::Budget;
use super::edns::EdnsSupport;
use super::health::UpstreamHealth;
use super::pace::Pace;
use super::{Attempt, Client, Kind, Level};
use crate::upstream::{AttemptError, AttemptResult, Settings};
use crate::wire::Flags;

#[derive(Default)]
pub struct Standing {
    pub health: UpstreamHealth,
    pub(super) edns: EdnsSupport,
    /// Whether the upstream has ever set AD. If so it understands the flag, so even `AsSent` queries ask for it.
    pub(super) sets_ad: bool,
    pub(super) budget: Budget,
    pub(super) pace: Pace,
}

pub trait HasStanding {
    fn is_tcp_only(&self) -> bool;

    fn is_replica(&self) -> bool;

    fn standing<T>(&self, view: impl FnOnce(&mut Standing) -> T) -> T;
}

impl Standing {
    /// Records an attempt's result. It is called for every attempt, even one whose query is over.
    pub fn note(
        &mut self,
        client: &Client,
        attempt: &Attempt,
        result: &AttemptResult,
        settings: &Settings,
        now: Instant,
    ) {
        match result {
            Ok(_) | Err(AttemptError::Reply(_)) => self.health.note_reply(now),
            Err(AttemptError::Busy | AttemptError::Expired) => {}
            Err(_) if settings.max_fails == 0 || attempt.kind == Kind::Resend => {}
            Err(fault) => self.health.note_silence(client, attempt.sent, Some(fault)),
        }
        result.iter().for_each(|_| self.pace.note(now - attempt.sent));
        self.sets_ad |= result.as_ref().is_ok_and(|it| it.view().flags.has(Flags::AD));
        match result.as_ref().map(|answer| answer.view()) {
            _ if attempt.way.level != Level::Full => {}
            Ok(reply) if reply.flags.has(Flags::TC) => {}
            Err(AttemptError::Busy | AttemptError::Expired | AttemptError::Io(_)) => {}
            reply => self.edns.note_result_with(reply.is_ok_and(|it| !it.is_failure()), now),
        }
    }
}
