//! What an upstream did in the last minute. It is for operators: the choice of an upstream ignores it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::policy::SLOW;
use crate::metrics::milliseconds;
use crate::wire::Rcode;

const WINDOW: Duration = Duration::from_secs(60);
const SLOT: Duration = Duration::from_secs(1);
/// Fewer replies make an upstream neither failing nor slow.
const MIN_REPLIES: u64 = 3;
/// A burst of errors among good answers does not make it failing.
const MIN_TIME_WITHOUT_ANSWER: Duration = Duration::from_secs(2);

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LastMinute {
    /// A query that is sent again counts again. Health checks and probes do not count.
    pub queries: u64,
    /// By response code.
    pub replies: BTreeMap<String, u64>,
    pub timeouts: u64,
    /// Refused or closed connections, and replies that could not be used.
    pub other_failures: u64,
    pub mean_ms: Option<f64>,
    pub max_ms: Option<f64>,
}

#[derive(Default)]
pub(super) struct Recent(pub Mutex<History>);

#[derive(Default)]
pub(super) struct History {
    /// The oldest first.
    slots: VecDeque<(Instant, Period)>,
    pub errors_in_a_row: u64,
    last_answer: Option<Instant>,
    last_error: Option<Instant>,
    pub is_logged_as_failing: bool,
}

#[derive(Default)]
pub(super) struct Period {
    replies: [u32; Rcode::BUCKETS],
    pub timeouts: u32,
    pub other_failures: u32,
    total_time: Duration,
    longest: Duration,
}

impl History {
    pub fn slot(&mut self, now: Instant) -> &mut Period {
        if self.slots.back().is_none_or(|(start, _)| now - *start >= SLOT) {
            self.slots.retain(|(start, _)| now - *start < WINDOW);
            self.slots.push_back((now, Period::default()));
        }
        &mut self.slots.back_mut().expect("there is one now").1
    }

    pub fn add_reply(&mut self, rcode: Rcode, took: Duration, now: Instant) {
        let slot = self.slot(now);
        slot.replies[rcode.bucket()] += 1;
        slot.total_time += took;
        slot.longest = slot.longest.max(took);
        if rcode.is_conclusive() {
            (self.errors_in_a_row, self.last_answer) = (0, Some(now));
        } else {
            (self.errors_in_a_row, self.last_error) = (self.errors_in_a_row + 1, Some(now));
        }
    }

    pub fn is_failing(&self, now: Instant) -> bool {
        self.errors_in_a_row >= MIN_REPLIES
            && self.last_answer.is_none_or(|time| now - time >= MIN_TIME_WITHOUT_ANSWER)
            && self.last_error.is_some_and(|time| now - time < WINDOW)
    }

    pub fn last_minute(&self, now: Instant) -> LastMinute {
        let mut sum = LastMinute::default();
        let (mut total_time, mut longest) = (Duration::ZERO, Duration::ZERO);
        for (_, slot) in self.slots.iter().filter(|(start, _)| now - *start < WINDOW) {
            for (bucket, count) in slot.replies.iter().enumerate().filter(|(_, it)| **it > 0) {
                *sum.replies.entry(Rcode::bucket_name(bucket).into()).or_default() +=
                    u64::from(*count);
            }
            sum.timeouts += u64::from(slot.timeouts);
            sum.other_failures += u64::from(slot.other_failures);
            (total_time, longest) = (total_time + slot.total_time, longest.max(slot.longest));
        }
        let replies: u64 = sum.replies.values().sum();
        sum.queries = replies + sum.timeouts + sum.other_failures;
        if replies > 0 {
            sum.mean_ms = Some(milliseconds(total_time.div_f64(replies as f64)));
            sum.max_ms = Some(milliseconds(longest));
        }
        sum
    }
}

impl Recent {
    pub fn is_slow(&self) -> bool {
        let LastMinute { replies, mean_ms, .. } = self.0.lock().last_minute(Instant::now());
        replies.values().sum::<u64>() >= MIN_REPLIES && mean_ms >= Some(milliseconds(SLOW))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_minute_counts() {
        let (mut history, start) = (History::default(), Instant::now());
        for second in 0..200 {
            let took = Duration::from_millis(200 - u64::from(second));
            history.add_reply(Rcode::NOERROR, took, start + SLOT * second);
        }
        assert_eq!(history.slots.len(), 60);
        let minute = history.last_minute(start + SLOT * 199);
        assert_eq!((minute.queries, minute.mean_ms, minute.max_ms), (60, Some(30.5), Some(60.0)));
        assert_eq!(history.last_minute(start + SLOT * 260), LastMinute::default());
    }

    #[test]
    fn failing_takes_several_errors_and_a_time_without_an_answer() {
        let (mut history, start) = (History::default(), Instant::now());
        let mut reply = |rcode, second| {
            history.add_reply(rcode, Duration::ZERO, start + SLOT * second);
            history.is_failing(start + SLOT * second)
        };
        let errors = [Rcode::SERVFAIL, Rcode::REFUSED, Rcode::SERVFAIL];
        assert_eq!(errors.map(|rcode| reply(rcode, 0)), [false, false, true]);
        assert!(!reply(Rcode::NXDOMAIN, 1));
        assert_eq!(errors.map(|rcode| reply(rcode, 2)), [false; 3]);
        assert!(reply(Rcode::SERVFAIL, 3));
        assert!(!history.is_failing(start + SLOT * 63));
    }
}
