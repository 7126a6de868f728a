//! An upstream's retry budget: a token bucket for the hedges and resends that run beside a query's free attempt.

use tokio::time::Instant;

/// Covers the queries that meet a dead upstream before it is known to be dead.
const BURST: f32 = 512.0;
const PER_QUERY: f32 = 0.2;
const PER_SECOND: f32 = 20.0;

#[derive(Default)]
pub struct Budget {
    spent: f32,
    last_try: Option<Instant>,
}

impl Budget {
    pub fn earn(&mut self) {
        self.spent = (self.spent - PER_QUERY).max(0.0);
    }

    pub fn spend(&mut self, now: Instant) -> bool {
        let pause = self.last_try.replace(now).map_or(0.0, |last| (now - last).as_secs_f32());
        self.spent = (self.spent - pause * PER_SECOND).max(0.0);
        let can_afford = self.spent + 1.0 <= BURST;
        self.spent += f32::from(can_afford);
        can_afford
    }
}
