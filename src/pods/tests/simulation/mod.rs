//! Runs random schedules on a virtual clock, with the cache and without it, and checks the cache's promise.
//!
//! `SEED=N` runs one schedule, and `SCHEDULES=N` that many in each test.

mod clients;
mod cluster;
mod history;
mod promise;
mod schedule;
mod server;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use history::{History, Origin};
use schedule::Schedule;

/// What the schedules of one test have exercised. A simulator in which the cache does nothing would prove nothing.
#[derive(Debug, Default)]
struct Coverage {
    replayed: usize,
    rescued: usize,
    expired: usize,
    denied: usize,
}

impl Coverage {
    fn add(&mut self, history: &History) {
        for reply in &history.replies {
            match reply.origin {
                Origin::Network | Origin::OwnData => {}
                Origin::Retry => self.rescued += 1,
                Origin::Kernel if reply.ttl == 0 => self.expired += 1,
                Origin::Kernel if reply.name.is_in_search_list() => self.denied += 1,
                Origin::Kernel => self.replayed += 1,
            }
        }
    }
}

fn simulate(default_count: u64, make: fn(u64) -> Schedule, is_covered: fn(&Coverage) -> bool) {
    let number = |variable| std::env::var(variable).ok().map(|it| it.parse::<u64>().unwrap());
    let seeds =
        number("SEED").map_or(0..number("SCHEDULES").unwrap_or(default_count), |it| it..it + 1);
    let mut coverage = Coverage::default();
    for seed in seeds.clone() {
        let schedule = make(seed);
        let run = catch_unwind(AssertUnwindSafe(|| world::run(&schedule, true)));
        let with = run.unwrap_or_else(|panic| {
            eprintln!("SEED={seed}\n{schedule}");
            resume_unwind(panic)
        });
        let without = world::run(&schedule, false);
        if let Err(fault) = promise::check(&schedule, &with, &without) {
            let events = |has_cache| world::trace(&schedule, has_cache);
            panic!(
                "{schedule}\nWith us:\n{}\nWithout us:\n{}\nSEED={seed}: {fault}",
                events(true),
                events(false)
            );
        }
        coverage.add(&with);
    }
    assert!(seeds.count() < 100 || is_covered(&coverage), "{coverage:?}");
}

#[test]
fn any_mix_of_faults() {
    simulate(1500, Schedule::mixed, |it| {
        [it.replayed, it.rescued, it.expired, it.denied].iter().all(|&it| it > 20)
    });
}

#[test]
fn outages_and_what_looks_like_one() {
    simulate(600, Schedule::around_an_outage, |it| it.expired > 100);
}

#[test]
fn a_slow_or_overloaded_cluster() {
    simulate(100, Schedule::under_load, |it| it.rescued > 20);
}

#[test]
fn an_overloaded_cluster_that_drops_queries_but_is_never_late() {
    simulate(100, Schedule::with_a_short_queue, |it| it.rescued > 20);
}

#[test]
fn a_troubled_neighbour() {
    simulate(200, Schedule::with_neighbours, |it| it.rescued > 20);
}
