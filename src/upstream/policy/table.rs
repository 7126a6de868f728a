//! The one table of what an upstream is sent next.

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
    /// At once and for free, since the way that we chose may be to blame.
    FollowUp(Way),
    /// The upstream has failed. A new round begins after this pause.
    Retry(Duration),
    /// It has nothing more to say.
    Stop,
}

/// What the table knows of one query at one upstream.
#[derive(Default)]
pub struct Round {
    /// From one; zero until the upstream is asked.
    pub number: usize,
    pub first_sent: Option<Instant>,
    pub tried: SmallVec<[Way; 4]>,
    pub is_tcp_only: bool,
    /// Whether a reply has been too long for UDP.
    pub was_cut: bool,
}

impl Round {
    /// `doubts_additions` is called only if its answer matters.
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
        // The client's own datagram may be larger than ours.
        let as_sent = Some(Way { level: AsSent, ..by_udp.unwrap_or(way) });
        // A TCP client has no use for a part.
        let after_cut = if client.protocol == Udp { Next::Stop } else { Next::Retry(SLOW) };

        // The ways to try at once, unless they have been, and what happens otherwise.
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
            // It may have been longer than we said that we take.
            Err(AttemptError::Reply(_)) => ([by_tcp, plainer], Next::Retry(RESENDS[0])),
            Err(AttemptError::Closed) => ([plainer, by_udp], Next::Retry(pause)),
            // A TLS handshake has failed, which is dear and will not soon change.
            Err(AttemptError::Io(cause)) if cause.kind() == InvalidData => {
                ([None, None], Next::Retry(RESENDS[0]))
            }
            Err(AttemptError::Io(_) | AttemptError::Busy) => ([by_udp, None], Next::Retry(pause)),
            Err(AttemptError::Timeout) => ([None, None], Next::Retry(Duration::ZERO)),
        };
        // A resend may have gone that way, but a reply to our additions is never the last word.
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
