//! The queries that await a reply on one socket or connection.

use std::collections::hash_map;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{AttemptError, AttemptResult, Request};
use crate::metrics::Dropped;
use crate::wire::{Question, ReplyError, parse_reply, read_u16};

/// Keeps the search for a free ID short, and most IDs unused.
const MAX_WAITERS: usize = 8192;

#[derive(Default)]
pub(super) struct Waiters(Mutex<State>);

#[derive(Default)]
struct State {
    waiters: HashMap<u16, Waiter>,
    closed: Option<AttemptError>,
    sent: u64,
    /// The highest `Waiter::number` that has been answered, or zero.
    newest_answered: u64,
    has_reordered: bool,
}

/// Stays until its [`PendingReply`] is dropped, so that its ID is not given out again before that.
struct Waiter {
    /// Its place in the order of sending, from one.
    number: u64,
    question: Arc<Question>,
    used_edns: bool,
    sender: Option<oneshot::Sender<AttemptResult>>,
    /// Held until a large reply has been taken.
    room: Option<OwnedSemaphorePermit>,
}

pub(super) struct PendingReply<'a> {
    waiters: &'a Waiters,
    id: u16,
    receiver: oneshot::Receiver<AttemptResult>,
}

impl Waiters {
    /// Gives the packet to send, with an ID that cannot be predicted (RFC 5452 section 9.2).
    pub fn register(
        &self,
        request: Request<'_>,
    ) -> Result<(PendingReply<'_>, Vec<u8>), AttemptError> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.0.lock();
        if let Some(fault) = &state.closed {
            return Err(fault.clone());
        }
        if state.waiters.len() >= MAX_WAITERS {
            return Err(AttemptError::Busy);
        }
        state.sent += 1;
        let (Request { question, form, .. }, number) = (request, state.sent);
        let id = loop {
            let id = rand::random();
            if let hash_map::Entry::Vacant(slot) = state.waiters.entry(id) {
                slot.insert(Waiter {
                    question: question.clone(),
                    number,
                    used_edns: form.edns_size.is_some(),
                    sender: Some(sender),
                    room: None,
                });
                break id;
            }
        };
        drop(state);
        Ok((PendingReply { waiters: self, id, receiver }, question.encode(id, form)))
    }

    /// A packet that is not the reply to a waiting query changes nothing (RFC 5452 section 9.1).
    pub fn deliver(&self, packet: &[u8], room: Option<OwnedSemaphorePermit>) {
        let mut state = self.0.lock();
        let Some(waiter) = read_u16(packet, 0).and_then(|id| state.waiters.get_mut(&id)) else {
            return Dropped::UnexpectedReply.count();
        };
        match parse_reply(packet, &waiter.question, waiter.used_edns) {
            Err(ReplyError::Mismatch) => Dropped::UnexpectedReply.count(),
            outcome => {
                waiter.finish(outcome.map_err(AttemptError::from));
                waiter.room = room;
                let number = waiter.number;
                state.has_reordered |= number < state.newest_answered;
                state.newest_answered = state.newest_answered.max(number);
            }
        }
    }

    /// Fails every waiting query, and all that come later.
    pub fn close(&self, fault: AttemptError) {
        let mut state = self.0.lock();
        state.waiters.values_mut().for_each(|waiter| waiter.finish(Err(fault.clone())));
        state.closed = Some(fault);
    }

    pub fn close_if_idle(&self) -> bool {
        let mut state = self.0.lock();
        if state.waiters.is_empty() {
            state.closed = Some(AttemptError::Closed);
        }
        state.closed.is_some()
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().closed.is_some()
    }

    pub fn has_answered(&self) -> bool {
        self.0.lock().newest_answered > 0
    }

    /// Whether replies have come out of order, which shows that the peer handles queries concurrently.
    pub fn has_reordered(&self) -> bool {
        self.0.lock().has_reordered
    }
}

impl Waiter {
    fn finish(&mut self, outcome: AttemptResult) {
        if let Some(sender) = self.sender.take() {
            // The asker may have had its answer from another upstream.
            let _ = sender.send(outcome);
        }
    }
}

impl PendingReply<'_> {
    pub async fn reply(mut self) -> AttemptResult {
        (&mut self.receiver).await.unwrap_or(Err(AttemptError::Closed))
    }
}

impl Drop for PendingReply<'_> {
    fn drop(&mut self) {
        self.waiters.0.lock().waiters.remove(&self.id);
    }
}
