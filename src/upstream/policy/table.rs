//! The retry table: given an attempt's result, what that upstream is sent next.

use std::io::ErrorKind::InvalidData;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::Level::{AsSent, Bare, Full};
use super::{Client, SLOW, Way};
use crate::upstream::{AttemptError, AttemptResult};
use crate::wire::Protocol::{Tcp, Udp};
use crate::wire::{Flags, Form, Rcode, ReplyError};

/// When a silent upstream is asked again, counted from the first time.
const RESENDS: [Duration; 3] =
    [Duration::from_millis(1200), Duration::from_millis(2700), Duration::from_millis(4500)];

pub enum Next {
    /// Retry at once and outside the budget, since the protocol or the additions may be to blame.
    FollowUp(Way),
    /// The upstream has failed. A new round begins after this pause.
    Retry(Duration),
    /// Do not ask this upstream again.
    Stop,
}

/// What the table knows of one query at one upstream.
#[derive(Default)]
pub struct Round {
    /// Counts rounds from one, and is zero until the upstream is asked.
    pub number: usize,
    pub first_sent: Option<Instant>,
    pub tried: SmallVec<[Way; 4]>,
    pub is_tcp_only: bool,
    /// Whether a reply has been too long for UDP.
    pub was_cut: bool,
}

impl Round {
    /// Decides what follows `result`. `doubts_additions` is called only if its answer matters.
    pub fn after(
        &self,
        result: &AttemptResult,
        way: Way,
        client: &Client,
        pause: Duration,
        doubts_additions: impl FnOnce(Rcode) -> bool,
    ) -> Next {
        let Form { edns_size, asks_ad } = client.form;
        let has_added = way.level == Full && (edns_size.is_none() || !asks_ad);
        let at = |level| Some(Way { level, ..way });
        let plainer = at(if way.level == Full { AsSent } else { plainest(client) });
        let by_tcp =
            self.tried.iter().all(|it| it.protocol == Udp).then_some(Way { protocol: Tcp, ..way });
        let by_udp = (!self.is_tcp_only).then_some(Way { protocol: Udp, ..way });
        // The client may advertise a larger UDP size than the forwarder does.
        let as_sent = Some(Way { level: AsSent, ..by_udp.unwrap_or(way) });
        // A truncated reply is of no use to a TCP client.
        let after_cut = if client.protocol == Udp { Next::Stop } else { Next::Retry(SLOW) };

        // The ways to try at once if they are still untried, and what to do otherwise.
        let (ways, otherwise) = match result.as_ref().map(|answer| answer.view()) {
            Ok(reply) if reply.flags.has(Flags::TC) && way.protocol == Udp => {
                ([by_tcp, as_sent], after_cut)
            }
            Ok(reply) if reply.flags.has(Flags::TC) => ([plainer, None], after_cut),
            Ok(reply) if reply.is_failure() && has_added && doubts_additions(reply.rcode) => {
                ([at(AsSent), None], Next::Stop)
            }
            Ok(_) => ([None, None], Next::Stop),
            Err(AttemptError::Expired) => return Next::FollowUp(way),
            Err(_) if self.was_cut && client.protocol == Udp => ([as_sent, None], Next::Stop),
            // RFC 6891 section 7.
            Err(AttemptError::Reply(ReplyError::NoEdns(_))) => {
                ([at(edns_size.map_or(AsSent, |_| Bare)), None], Next::Retry(RESENDS[0]))
            }
            // The unusable reply may have exceeded the advertised UDP size.
            Err(AttemptError::Reply(_)) => ([by_tcp, plainer], Next::Retry(RESENDS[0])),
            Err(AttemptError::Closed) => ([plainer, by_udp], Next::Retry(pause)),
            // A TLS handshake has failed. It is expensive, and unlikely to succeed soon.
            Err(AttemptError::Io(cause)) if cause.kind() == InvalidData => {
                ([None, None], Next::Retry(RESENDS[0]))
            }
            Err(AttemptError::Io(_) | AttemptError::Busy) => ([by_udp, None], Next::Retry(pause)),
            Err(AttemptError::Timeout) => ([None, None], Next::Retry(Duration::ZERO)),
        };
        // A failure with the additions is always retried without them, even if a resend has already gone that way.
        let is_new =
            |next: &Way| !self.tried.contains(next) || way.level == Full && next.level != Full;
        let untried = ways.into_iter().flatten().find(is_new);
        untried.map_or(otherwise, Next::FollowUp)
    }

    pub fn next_resend(&self, now: Instant) -> Option<Instant> {
        RESENDS.iter().map(|after| self.first_sent.unwrap_or(now) + *after).find(|at| *at > now)
    }

    pub fn resend(&self, client: &Client, now: Instant) -> Way {
        match now - self.first_sent.unwrap_or(now) {
            age if age < RESENDS[1] => {
                Way { protocol: if self.is_tcp_only { Tcp } else { Udp }, level: AsSent }
            }
            age if age < RESENDS[2] => Way { protocol: Tcp, level: plainest(client) },
            _ => Way { level: AsSent, ..self.tried[0] },
        }
    }
}

fn plainest(client: &Client) -> super::Level {
    if client.needs_edns || client.form == Form::BARE { AsSent } else { Bare }
}
