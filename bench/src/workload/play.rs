//! Plays one schedule on several nodes at once.

use std::ops::Range;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use super::client::{Client, Lookup, Programs};
use super::mix::{JOB_INTERVAL, Schedule, Script};
use crate::cluster::{Cache, Node};
use crate::samples::Samples;

/// From a Job's network being ready to its process starting. A runtime starts two containers meanwhile.
const CONTAINER_START: Duration = Duration::from_millis(200);

/// What happened on a node in the counted time.
pub struct Outcome {
    pub cache: Cache,
    pub queries_at_coredns: f64,
    /// How many of them an observing cache says that it would have saved.
    pub forecast: f64,
    pub steady: Samples,
    pub jobs: Samples,
    /// Lookups that failed or gave wrong addresses, in the whole run.
    pub wrong: usize,
    /// The longest that a lookup began after its time. A node that falls behind has too low a count.
    pub lag: Duration,
}

struct Timed {
    /// Its time in the schedule.
    due: Duration,
    lag: Duration,
    lookup: Lookup,
}

pub fn play(
    nodes: &[Node],
    programs: &Programs,
    schedule: &Schedule,
    counted: &Range<Duration>,
) -> Vec<Outcome> {
    let namespaces = || schedule.steady.iter().map(|it| &*it.namespace);
    let pods = Vec::from_iter(nodes.iter().map(|node| node.add_pods(namespaces())));
    let clients = Vec::from_iter(pods.iter().map(|pods| {
        let pairs = pods.iter().zip(&schedule.steady);
        Vec::from_iter(
            pairs.map(|(pod, it)| programs.start(it.library, &pod.inside, &it.namespace)),
        )
    }));
    let start = Instant::now() + Duration::from_secs(1);
    scope(|scope| {
        let players = nodes.iter().zip(clients).zip(0..).map(|((node, clients), index)| {
            // Or the nodes would do each lookup at the same instant, and wait for each other's CPU.
            let start = start + JOB_INTERVAL * index / nodes.len() as u32;
            let player = Player { node, programs, schedule, counted, start };
            scope.spawn(move || player.play(clients))
        });
        Vec::from_iter(players).into_iter().map(|it| it.join().expect("a node's run")).collect()
    })
}

struct Player<'a> {
    node: &'a Node,
    programs: &'a Programs,
    schedule: &'a Schedule,
    counted: &'a Range<Duration>,
    start: Instant,
}

impl Player<'_> {
    fn play(&self, mut clients: Vec<Client>) -> Outcome {
        scope(|scope| {
            let pairs = clients.iter_mut().zip(&self.schedule.steady);
            let steady = Vec::from_iter(
                pairs.map(|(client, it)| scope.spawn(|| self.follow(it, client, Duration::ZERO))),
            );
            let jobs = scope.spawn(|| self.run_jobs());
            let [before, after] = [self.counted.start, self.counted.end].map(|time| {
                self.sleep_until(time);
                [self.node.queries_at_coredns(), self.node.forecast()]
            });
            let steady = steady.into_iter().flat_map(|it| it.join().expect("a pod's lookups"));
            let (steady, jobs) = (Vec::from_iter(steady), jobs.join().expect("the Jobs' lookups"));
            Outcome {
                cache: self.node.cache,
                queries_at_coredns: after[0] - before[0],
                forecast: after[1] - before[1],
                steady: self.counted_times(&steady),
                jobs: self.counted_times(&jobs),
                wrong: steady.iter().chain(&jobs).filter(|it| !it.lookup.is_right).count(),
                lag: steady.iter().chain(&jobs).map(|it| it.lag).max().unwrap_or_default(),
            }
        })
    }

    fn run_jobs(&self) -> Vec<Timed> {
        let run = |(script, index): (&Script, u32)| {
            self.sleep_until(JOB_INTERVAL * index);
            let pod = self.node.add_pod(&script.namespace);
            sleep(CONTAINER_START);
            let mut client = self.programs.start(script.library, &pod.inside, &script.namespace);
            self.follow(script, &mut client, JOB_INTERVAL * index)
        };
        self.schedule.jobs.iter().zip(0..).flat_map(run).collect()
    }

    fn follow(&self, script: &Script, client: &mut Client, from: Duration) -> Vec<Timed> {
        let lookups = script.lookups.iter().map(|(time, name)| {
            let due = from + *time;
            self.sleep_until(due);
            Timed { due, lag: (self.start + due).elapsed(), lookup: client.look_up(name) }
        });
        lookups.collect()
    }

    fn sleep_until(&self, time: Duration) {
        sleep(self.start + time - Instant::now());
    }

    fn counted_times(&self, lookups: &[Timed]) -> Samples {
        let counted = lookups.iter().filter(|it| self.counted.contains(&it.due));
        counted.map(|it| it.lookup.time).collect()
    }
}
