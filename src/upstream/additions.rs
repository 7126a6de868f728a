//! Whether an upstream copes with what we add to a client's query: EDNS, and the AD flag.
//!
//! With them one answer suits every client, and more answers fit in a datagram.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::HEDGE_AFTER;
use crate::wire::{Answer, Flags, Form, Rcode};

const LEFT_OFF_FOR: Duration = Duration::from_secs(60);
/// The least time between two queries that only test whether they are to blame.
const TEST_INTERVAL: Duration = Duration::from_secs(1);
const MAX_ERRORS_EITHER_WAY: u32 = 3;

#[derive(Default)]
pub(super) struct Additions {
    /// Whether they have worked since a query last had to do without.
    have_worked: AtomicBool,
    /// An upstream that sets AD knows the flag, so it is never left off for that one.
    sets_ad: AtomicBool,
    left_off_until: Mutex<Option<Instant>>,
    /// Queries in a row that failed without them too. Past a few, only the client's form is sent.
    errors_either_way: AtomicU32,
    last_test_without: Mutex<Option<Instant>>,
    last_test_with: Mutex<Option<Instant>>,
}

fn claim(last: &Mutex<Option<Instant>>, interval: Duration) -> bool {
    let (now, mut last) = (Instant::now(), last.lock());
    let is_due = last.is_none_or(|last| now - last >= interval);
    if is_due {
        *last = Some(now);
    }
    is_due
}

impl Additions {
    pub fn are_wanted(&self, now: Instant) -> bool {
        self.have_worked.load(Relaxed)
            || self.errors_either_way.load(Relaxed) < MAX_ERRORS_EITHER_WAY
                && self.left_off_until.lock().is_none_or(|end| end <= now)
    }

    /// Whether an error is worth a try without them. Once they have worked, SERVFAIL and REFUSED are
    /// nearly always about the name, so those are only sampled, and slow ones seldom.
    pub fn may_have_caused(&self, error: Rcode, took: Duration) -> bool {
        let interval = if took < HEDGE_AFTER { TEST_INTERVAL } else { LEFT_OFF_FOR };
        !matches!(error, Rcode::SERVFAIL | Rcode::REFUSED)
            || !self.have_worked.load(Relaxed)
            || claim(&self.last_test_without, interval)
    }

    /// Whether to repeat with them a query that met silence and was then answered without.
    pub fn claim_test(&self) -> bool {
        !self.have_worked.load(Relaxed) && claim(&self.last_test_with, TEST_INTERVAL)
    }

    pub fn note_error_either_way(&self) {
        if !self.have_worked.load(Relaxed) {
            self.errors_either_way.fetch_add(1, Relaxed);
        }
    }

    pub fn note_answer_without(&self) {
        self.errors_either_way.store(0, Relaxed);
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

    /// A health check, which has none, was answered after a query was not. Gives the time until which
    /// they are left off for that, if they are.
    pub fn suspect(&self, now: Instant) -> Option<Instant> {
        let is_news = !self.have_worked.load(Relaxed) && self.are_wanted(now);
        is_news.then(|| *self.left_off_until.lock().insert(now + LEFT_OFF_FOR))
    }

    /// Undoes [`Self::suspect`], unless a query has shown more since.
    pub fn clear_suspicion(&self, until: Instant) {
        self.left_off_until.lock().take_if(|end| *end == until);
    }

    /// A query was answered only without them. Once may be a lost packet, if they have worked before.
    pub fn note_failed(&self, now: Instant) {
        if !self.have_worked.swap(false, Relaxed) {
            *self.left_off_until.lock() = Some(now + LEFT_OFF_FOR);
        }
    }
}
