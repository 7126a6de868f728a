//! Whether an upstream copes with the "additions" to a client's query: EDNS and the AD flag.

use std::time::Duration;

use tokio::time::Instant;

use super::SLOW;
use crate::wire::Rcode;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, Default, Clone, Copy)]
pub enum EdnsSupport {
    /// The additions are sent, and any failure turns them off.
    #[default]
    Untested,
    /// The additions work. Until `next_doubt`, SERVFAIL and REFUSED are blamed on the name and not on them.
    Works { last: Instant, next_doubt: Instant },
    /// Queries go as the client sent them. Now and then, one is also sent with the additions as a trial.
    Off { next_trial: Instant, pause: Duration },
}

impl EdnsSupport {
    pub fn works(self) -> bool {
        matches!(self, Self::Works { .. })
    }

    pub fn note_result_with(&mut self, is_answer: bool, now: Instant) {
        match (&mut *self, is_answer) {
            (Self::Works { last, .. }, true) => *last = now,
            (_, true) => *self = Self::Works { last: now, next_doubt: now },
            (Self::Untested, false) => *self = Self::Off { next_trial: now, pause: SHORTEST_PAUSE },
            (_, false) => {}
        }
    }

    /// Notes an answer to a query without the additions. `tried` is when the same query was sent with them. Returns
    /// whether to send a trial with them now, which also shows whether the earlier failure was only a lost packet.
    pub fn note_answer_without(&mut self, tried: Option<Instant>, now: Instant) -> bool {
        if matches!(*self, Self::Works { last, .. } if Some(last) <= tried) {
            *self = Self::Untested;
        }
        self.note_result_with(false, now);
        let Self::Off { next_trial, pause } = self else { return false };
        let is_due = super::claim(next_trial, *pause, now);
        *pause = LONGEST_PAUSE.min(*pause * if is_due { 4 } else { 1 });
        is_due
    }

    /// Whether to retry without the additions after an error. Once they are known to work, only a sample of SERVFAIL
    /// and REFUSED replies is retried, and a smaller one if the replies are slow.
    pub fn claim_doubt(&mut self, rcode: Rcode, took: Duration, now: Instant) -> bool {
        let (Self::Works { next_doubt, .. }, Rcode::SERVFAIL | Rcode::REFUSED) = (self, rcode)
        else {
            return true;
        };
        super::claim(next_doubt, if took < SLOW { SHORTEST_PAUSE } else { LONGEST_PAUSE }, now)
    }
}
