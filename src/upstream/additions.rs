//! Whether an upstream copes with what we add to a client's query: EDNS, and the AD flag.
//!
//! With them one answer suits every client, and more answers fit in a datagram.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::wire::{Answer, Flags, Form};

const LEFT_OFF_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Additions {
    /// Whether they have worked since a query last had to do without.
    have_worked: AtomicBool,
    /// An upstream that sets AD knows the flag, so it is never left off for that one.
    sets_ad: AtomicBool,
    left_off_until: Mutex<Option<Instant>>,
}

impl Additions {
    pub fn are_wanted(&self, now: Instant) -> bool {
        self.have_worked.load(Relaxed) || self.left_off_until.lock().is_none_or(|end| end <= now)
    }

    /// The form in which to send a client's query without them.
    pub fn left_off(&self, client: Form) -> Form {
        Form { asks_ad: client.asks_ad || self.sets_ad.load(Relaxed), ..client }
    }

    pub fn note_worked(&self, answer: Answer<'_>) {
        if !self.have_worked.load(Relaxed) {
            self.have_worked.store(true, Relaxed);
        }
        if answer.flags.has(Flags::AD) && !self.sets_ad.load(Relaxed) {
            self.sets_ad.store(true, Relaxed);
        }
    }

    /// A health check, which has none, was answered after a query was not.
    pub fn note_check_worked(&self, now: Instant) {
        if !self.have_worked.load(Relaxed) {
            self.note_failed(now);
        }
    }

    /// A query was answered only without them. Once may be a lost packet, if they have worked before.
    pub fn note_failed(&self, now: Instant) {
        if !self.have_worked.swap(false, Relaxed) {
            *self.left_off_until.lock() = Some(now + LEFT_OFF_FOR);
        }
    }
}
