//! Random upstreams and clients, beside a model of CoreDNS's `forward`.
//!
//! `SEED=N` runs one schedule, and `SCHEDULES=N` that many in each test.

mod invariants;
mod model;
mod schedule;

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use schedule::{Ask, Schedule};

use super::*;

/// What happened in one schedule.
struct Run {
    schedule: Schedule,
    peers: Vec<Arc<Peer>>,
    /// One for each of the schedule's queries.
    endings: Vec<Ending>,
    left_in_flight: usize,
}

#[derive(Debug, Clone, Copy)]
struct Ending {
    outcome: Outcome,
    at: u64,
}

async fn run(schedule: Schedule) -> Run {
    let scripted =
        schedule.servers.iter().cloned().map(|it| Peer::start(move |asked| it.act(asked)));
    let peers: Vec<_> = scripted.collect();
    let block = Block::new(&peers.iter().collect::<Vec<_>>(), &schedule.options());
    let (block, start) =
        (Arc::new(if schedule.has_cache { block.with_cache() } else { block }), Instant::now());
    let clients = schedule.asks.iter().cloned().map(|Ask { at, label, sender }| {
        let block = block.clone();
        tokio::spawn(async move {
            pause(at).await;
            let outcome = block.outcome(&label, sender).await;
            Ending { outcome, at: start.elapsed().as_millis() as u64 }
        })
    });
    let endings = join_all(clients).await.into_iter().map(Result::unwrap).collect();
    // A flight may outlast the client that began it.
    sleep(GIVE_UP_AFTER).await;
    Run { left_in_flight: block.forwarder().in_flight(), schedule, peers, endings }
}

impl Run {
    fn events(&self) -> String {
        let mut events = Vec::new();
        for (Ask { at, label, sender }, ending) in self.schedule.asks.iter().zip(&self.endings) {
            events.push((*at, format!("{label}: asked by {sender:?}")));
            events
                .push((ending.at, format!("{label}: {:?}, for the query of {at}", ending.outcome)));
        }
        for (index, (peer, server)) in self.peers.iter().zip(&self.schedule.servers).enumerate() {
            let describe =
                |it: Asked| (it.at, format!("    upstream {index}: {it:?}: {:?}", server.act(&it)));
            events.extend(peer.all_asked().into_iter().map(describe));
        }
        events.sort_by_key(|(at, _)| *at);
        events.iter().map(|(at, event)| format!("{at:6} {event}\n")).collect()
    }
}

fn simulate(schedules: u64, make: fn(u64) -> Schedule) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds =
        setting("SEED").map_or(0..setting("SCHEDULES").unwrap_or(schedules), |it| it..it + 1);
    for seed in seeds {
        // `policy random` draws from this.
        fastrand::seed(seed);
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let run = runtime.unwrap().block_on(AssertUnwindSafe(run(make(seed))).catch_unwind());
        let run = run.unwrap_or_else(|_| panic!("SEED={seed} panicked: {:?}", make(seed)));
        if let Err(fault) = invariants::check(&run) {
            let Schedule { servers, .. } = &run.schedule;
            panic!(
                "SEED={seed}: {fault}\n{:?}\n{servers:?}\n{}",
                run.schedule.options(),
                run.events()
            );
        }
    }
}

#[test]
fn quiet_clients() {
    simulate(3000, Schedule::quiet);
}

#[test]
fn clients_at_max_concurrent() {
    simulate(500, Schedule::crowded);
}

#[test]
fn a_flood_beside_quiet_clients() {
    simulate(10, Schedule::flooded);
}
