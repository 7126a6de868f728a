//! What a cache keeps, and for how long.

use std::time::Duration;

use crate::corefile::Zones;

#[derive(Debug, Clone, PartialEq)]
pub struct CacheSettings {
    pub zones: Zones,
    pub success: StoreSettings,
    pub denial: StoreSettings,
    pub prefetch: Option<Prefetch>,
    pub serve_stale: Option<ServeStale>,
    /// Whether a positive answer that can still be served is kept in place of a new negative one.
    pub prefer_positive: bool,
    pub servfail: Duration,
    pub keep_ttl: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StoreSettings {
    pub capacity: usize,
    pub max_ttl: u32,
    pub min_ttl: u32,
    pub disabled: Zones,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Prefetch {
    /// This many queries, with no pause as long as `gap`, make an entry popular.
    pub amount: u32,
    pub gap: Duration,
    /// The share of its TTL that is left when a popular entry is fetched again.
    pub percent: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ServeStale {
    pub window: Duration,
    pub refresh: Refresh,
    /// The TTL of a stale answer.
    pub ttl: u32,
    /// How long after a failed refresh no other is tried.
    pub recheck: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Refresh {
    /// Serve the stale answer, and ask the upstream afterwards.
    Immediate,
    /// Ask the upstream first. Without a timeout, wait until it has answered or failed.
    Verify { timeout: Option<Duration> },
}

impl Prefetch {
    /// The age, in seconds, from which a popular entry with this TTL is prefetched.
    pub fn age(self, ttl: u32) -> u32 {
        ttl - (u64::from(ttl) * u64::from(self.percent)).div_ceil(100) as u32
    }
}
