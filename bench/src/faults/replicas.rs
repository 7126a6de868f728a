//! A replica that hangs, a CoreDNS that is busy, and names that are slow.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use testbed::node::pod::Pod;
use testbed::process::Signal;

use super::client::{self, PODS, Query, TIMEOUT, Target};
use super::queue::{CAPACITY, Queue};
use crate::cluster::outside::Shape;
use crate::cluster::{Cache, Cluster, Node};
use crate::report::{Findings, Measure, Table};
use crate::samples::Samples;

const OUTSIDE: Target = Target::Outside(Shape::Plain);
const SLOW: Target = Target::Outside(Shape::Slow);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    HungReplica,
    LimitedCapacity,
}

struct Outcome {
    waits: Vec<Option<Duration>>,
    queries_at_coredns: f64,
}

pub fn hung_replica(cluster: &mut Cluster, seconds: u32) -> Findings {
    eprintln!("One replica of two hangs");
    cluster.set_replicas(2);
    let queries = client::arrivals(CAPACITY, seconds, [Target::Cluster, OUTSIDE]);
    let caches = [Cache::None, Cache::Ours];
    let outcomes =
        side_by_side(caches.map(|it| Node::start(cluster, it)), Fault::HungReplica, &queries);
    cluster.set_replicas(1);

    let figures = outcomes.map(|Outcome { waits, .. }| {
        let [inside, outside] = [Target::Cluster, OUTSIDE].map(|target| {
            let chosen = queries.iter().zip(&waits).filter(|(query, _)| query.target == target);
            Samples::from_iter(chosen.map(|(_, wait)| wait.unwrap_or(TIMEOUT))).milliseconds(0.99)
        });
        [answered_percent(&waits), inside, outside]
    });
    let columns = ["Answered, %", "The cluster's domain, p99, ms", "Outside names, p99, ms"];
    let mut table = Table::new(&["One replica of two hangs"], &columns);
    for (cache, figures) in caches.iter().zip(figures) {
        table.add(&[cache.name()], figures);
    }
    let [_, [answered, inside, outside]] = figures;
    let measures = vec![
        Measure::new("A hung replica: answered, %", "≥99", answered),
        Measure::new("A hung replica: p99 in the cluster's domain, ms", "<200", inside),
        Measure::new("A hung replica: p99 of outside names, ms", "<600", outside),
    ];
    Findings { tables: table.to_string(), measures }
}

/// Two of the three nodes have no cache. Their difference is the run's noise.
pub fn load(cluster: &Cluster, seconds: u32) -> Findings {
    let columns = [
        "Queries, no cache",
        "Queries, sidecar-dns",
        "Answered %, no cache",
        "Answered %, sidecar-dns",
        "p90 ms, no cache",
        "p90 ms, second node with no cache",
        "p90 ms, sidecar-dns",
    ];
    let mut table = Table::new(&["CoreDNS"], &columns);
    let (mut most_queries, mut worst_tail, mut noise) = (0_f64, 0_f64, 0_f64);
    let cases = [
        ("At 90% of capacity", Fault::LimitedCapacity, 90, OUTSIDE),
        ("At 130% of capacity", Fault::LimitedCapacity, 130, OUTSIDE),
        ("Half the names slow", Fault::None, 90, SLOW),
        ("At 90%, half the names slow", Fault::LimitedCapacity, 90, SLOW),
        ("At 130%, half the names slow", Fault::LimitedCapacity, 130, SLOW),
    ];
    let nodes =
        cases.map(|_| [Cache::None, Cache::None, Cache::Ours].map(|it| Node::start(cluster, it)));
    for ((title, fault, percent, other_half), nodes) in cases.into_iter().zip(nodes) {
        eprintln!("{title}");
        let rate = CAPACITY * percent / 100;
        let queries = client::arrivals(rate, seconds, [Target::Cluster, other_half]);
        let outcomes = side_by_side(nodes, fault, &queries);
        let [plain_queries, _, our_queries] = outcomes.each_ref().map(|it| it.queries_at_coredns);
        let [plain_share, _, our_share] = outcomes.each_ref().map(|it| answered_percent(&it.waits));
        let [plain, twin, ours] =
            outcomes.map(|it| Samples::from_iter(it.waits.into_iter().flatten()).milliseconds(0.9));
        table
            .add(&[title], [plain_queries, our_queries, plain_share, our_share, plain, twin, ours]);
        most_queries = most_queries.max(our_queries / plain_queries);
        worst_tail = worst_tail.max(ours / plain);
        noise = noise.max(twin.max(plain) / twin.min(plain));
    }
    let measures = vec![
        Measure::new(
            "Busy or slow: queries at CoreDNS ÷ no cache, worst case",
            "≤1.1",
            most_queries,
        ),
        Measure::new("Busy or slow: p90 ÷ no cache, worst case", "≤ the noise", worst_tail),
        Measure::new("Busy or slow: the noise, as the ratio of two p90s with no cache", "", noise),
    ];
    Findings { tables: table.to_string(), measures }
}

fn answered_percent(waits: &[Option<Duration>]) -> f64 {
    100.0 * waits.iter().flatten().count() as f64 / waits.len() as f64
}

/// Each case has nodes of its own, so that the server starts with its whole budget for retries.
fn side_by_side<const N: usize>(nodes: [Node; N], fault: Fault, queries: &[Query]) -> [Outcome; N] {
    nodes.iter().for_each(Node::wait_for_shortcut);
    let namespaces = nodes.each_ref().map(|node| node.add_pods(["default"; PODS]));
    let start = Instant::now() + Duration::from_secs(1);
    scope(|scope| {
        let runs: [_; N] = std::array::from_fn(|index| {
            let pods = Vec::from_iter(namespaces[index].iter().map(|it| &it.inside));
            // Or the nodes would send each query at the same instant, and wait for each other's CPU.
            let (node, start) = (&nodes[index], start + Duration::from_millis(333) * index as u32);
            scope.spawn(move || suffer(node, &pods, fault, queries, start))
        });
        runs.map(|it| it.join().expect("a node's run"))
    })
}

fn suffer(node: &Node, pods: &[&Pod], fault: Fault, queries: &[Query], start: Instant) -> Outcome {
    // The server helps only a pod that CoreDNS has answered.
    let first = (0..PODS).map(|pod| Query::new(Duration::ZERO, pod, Target::Cluster, pod));
    let waits = client::send(&Vec::from_iter(first), pods, Instant::now());
    assert!(waits.iter().all(Option::is_some), "a pod has no DNS before the fault");

    let replica = &node.replicas[0];
    let queue = (fault == Fault::LimitedCapacity).then(|| Queue::before(&replica.namespace.inside));
    let count = || queue.as_ref().map_or_else(|| node.queries_at_coredns(), Queue::arrivals);
    let before = count();
    if fault == Fault::HungReplica {
        sleep(start - Instant::now());
        replica.process.signal(Signal::STOP);
    }
    let waits = client::send(queries, pods, start);
    replica.process.signal(Signal::CONT);
    Outcome { waits, queries_at_coredns: count() - before }
}
