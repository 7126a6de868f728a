//! What one client's flood costs another.

use std::cell::RefCell;

use super::{LONG, Lab};
use crate::figures::{Metric, Percentile};
use crate::load::{Flood, Mix, Pace, lasting};
use crate::servers::Kind;

/// Both clients ask one upstream for new names, and it answers only the quiet one's.
pub fn run(lab: &mut Lab, flood_rate: u32) {
    let (length, pace) = (lab.round * LONG, Pace::PerSecond(lab.work.offered_rate()));
    for _ in 0..lab.few_rounds() {
        for server in lab.start(&lab.setup(), |kind| matches!(kind, Kind::Sidecar | Kind::Coredns))
        {
            let mut quiet = server.client(Mix::Unique);
            let warm_up = quiet.udp(pace, lasting(lab.round));
            let mut calm = quiet.udp(pace, lasting(length));
            let flood = RefCell::new(Flood::start(server.address, flood_rate));
            let is_over = lasting(length);
            // The quiet client asks this on each turn of its loop.
            let mut flooded = quiet.udp(pace, |sent| {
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
            for percentile in [Percentile::P50, Percentile::P99] {
                let share = percentile.share();
                lab.record(&server, Metric::Calm(percentile), calm.percentile(share));
                lab.record(&server, Metric::Paced(percentile), flooded.percentile(share));
            }
        }
    }
}
