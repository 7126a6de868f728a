//! What directives say about giving a reply again without them, as the kernel cache does.

use std::time::{Duration, Instant};

use crate::cache::Hit;

/// Bounds how long the kernel answers for a server that hangs, and how long an unused entry takes room.
pub const MAX_REPLAY: Duration = Duration::from_secs(30);

/// Why a reply must be made anew for each query.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum NoReplay {
    #[error("a directive on its way depends on the client")]
    DependsOnClient,
    #[error("it is logged")]
    Logged,
    #[error("`loadbalance` orders it in a way that the kernel cannot")]
    Reordered,
    #[error("the cache must see its hits, for `prefetch` or because it is stale")]
    NeedsHits,
    #[error("it is not a local or cached answer or denial")]
    NotAnswered,
    #[error("it is too large")]
    TooLarge,
}

#[derive(Debug, Default)]
pub struct ReplayLimits {
    pub refusal: Option<NoReplay>,
    /// When the reply's TTLs last fell by a second, if it is from a cache.
    pub counts_down_from: Option<Instant>,
    pub until: Option<Instant>,
}

impl ReplayLimits {
    pub fn refuse(&mut self, reason: NoReplay) {
        self.refusal.get_or_insert(reason);
    }

    /// The reply is made from `hit`, and holds until that has the age `until`.
    pub fn depend_on(&mut self, hit: &Hit, until: u32) {
        if hit.age.as_secs() >= until.into() {
            return self.refuse(NoReplay::NeedsHits);
        }
        let until = until.min((hit.age + MAX_REPLAY).as_secs() as u32);
        hit.entry.mark_replayed(until);
        keep_earlier(&mut self.until, hit, until.into());
    }

    /// The reply's TTLs fall as `hit` ages.
    pub fn count_down_with(&mut self, hit: &Hit) {
        keep_earlier(&mut self.counts_down_from, hit, hit.age.as_secs());
    }
}

fn keep_earlier(known: &mut Option<Instant>, hit: &Hit, age: u64) {
    let time = hit.entry.stored + Duration::from_secs(age);
    *known = Some(known.map_or(time, |known| known.min(time)));
}

/// Is told how many more times a reply was given.
pub type ReplayCounter = Box<dyn Fn(u64) + Send>;
