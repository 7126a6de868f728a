//! A token bucket that refills with time.

use std::time::Duration;

use crate::pods::kernel::Time;

#[derive(Clone, Copy)]
pub struct Bucket {
    capacity: f32,
    time_per_token: Duration,
    /// Negative if a refunded token is charged again while the bucket is empty.
    tokens: f32,
    updated: Time,
}

impl Bucket {
    pub const fn full(capacity: f32, time_per_token: Duration) -> Self {
        Self { capacity, time_per_token, tokens: capacity, updated: Time(0) }
    }

    pub fn tokens(&self, now: Time) -> f32 {
        let refill = now.since(self.updated).div_duration_f32(self.time_per_token);
        self.capacity.min(self.tokens + refill)
    }

    pub fn add(&mut self, tokens: f32, now: Time) {
        self.tokens = (self.tokens(now) + tokens).clamp(-self.capacity, self.capacity);
        self.updated = now;
    }

    pub fn limit_to(&mut self, most: f32, now: Time) {
        (self.tokens, self.updated) = (self.tokens(now).min(most), now);
    }
}
