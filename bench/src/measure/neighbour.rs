//! What one client's flood costs another.

use std::cell::RefCell;

use super::{LONG, Lab};
use crate::figures::{Metric, Percentile};
use crate::load::{Flood, Mix, Outcome, Pace, lasting};
use crate::servers::Kind;

/// Each counts as a round, so that one stall of the machine does not set the p99 of a whole flood.
const STRETCHES: usize = 10;

/// Both clients ask one upstream for new names, and it answers only the quiet one's.
pub fn run(lab: &mut Lab, flood_rate: u32) {
    let (length, pace) = (lab.round * LONG, Pace::PerSecond(lab.work.offered_rate()));
    for _ in 0..lab.few_rounds() {
        for server in lab.start(&lab.setup(), |kind| matches!(kind, Kind::Sidecar | Kind::Coredns))
        {
            let mut quiet = server.client(Mix::Unique);
            let warm_up = quiet.udp(pace, lasting(lab.round));
            let calm = quiet.udp(pace, lasting(length));
            let flood = RefCell::new(Flood::start(server.address, flood_rate));
            let is_over = lasting(length);
            // The quiet client asks this on each turn of its loop.
            let flooded = quiet.udp(pace, |sent| {
                flood.borrow_mut().send_due();
                is_over(sent)
            });
            lab.verify(&server, &warm_up);
            lab.verify(&server, &calm);
            // A peer may fail the quiet client, which is what this measures.
            if server.kind == Kind::Sidecar {
                lab.verify(&server, &flooded);
            }
            lab.record(&server, Metric::Lost, (flooded.lost() + flooded.wrong) as f64);
            let mut record = |metric: fn(Percentile) -> Metric, outcome: Outcome| {
                for mut stretch in outcome.split(STRETCHES) {
                    for rank in [Percentile::P50, Percentile::P99] {
                        lab.record(&server, metric(rank), stretch.percentile(rank.share()));
                    }
                }
            };
            record(Metric::Calm, calm);
            record(Metric::Paced, flooded);
        }
    }
}
