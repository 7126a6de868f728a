//! Pods that send each query once, from a new socket, whether or not earlier ones were answered.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use testbed::dns::{self, RecordType};
use testbed::node::pod::Pod;

use crate::cluster::KUBE_DNS;
use crate::cluster::outside::Shape;

/// As glibc waits.
pub const TIMEOUT: Duration = Duration::from_secs(5);
pub const PODS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    /// A pod's name, which CoreDNS answers from memory.
    Cluster,
    Outside(Shape),
}

pub struct Query {
    time: Duration,
    pod: usize,
    pub target: Target,
    packet: Vec<u8>,
}

impl Query {
    /// Each index gives another name.
    pub fn new(time: Duration, pod: usize, target: Target, index: usize) -> Self {
        let [_, high, middle, low] = (index as u32).to_be_bytes();
        let name = match target {
            Target::Cluster => format!("10-{high}-{middle}-{low}.default.pod.cluster.local"),
            Target::Outside(shape) => shape.name(index, "example.com"),
        };
        Self { time, pod, target, packet: dns::encode(&dns::query(&name, RecordType::A)) }
    }
}

/// New names for either target, at random times, and exactly `rate` a second over the whole run.
pub fn arrivals(rate: u32, seconds: u32, targets: [Target; 2]) -> Vec<Query> {
    let (mut random, length) = (Rng::with_seed(53), Duration::from_secs(seconds.into()));
    let mut queries = Vec::from_iter((0..(rate * seconds) as usize).map(|index| {
        let (time, pod) = (length.mul_f64(random.f64()), random.usize(..PODS));
        Query::new(time, pod, targets[index % 2], PODS + index)
    }));
    queries.sort_by_key(|it| it.time);
    queries
}

/// For each query, how long an answer with an address took, if one came.
pub fn send(queries: &[Query], pods: &[&Pod], start: Instant) -> Vec<Option<Duration>> {
    let mut waits = vec![None; queries.len()];
    scope(|scope| {
        for (query, wait) in queries.iter().zip(&mut waits) {
            sleep(start + query.time - Instant::now());
            scope.spawn(move || *wait = pods[query.pod].run(|| ask(&query.packet)));
        }
    });
    waits
}

fn ask(query: &[u8]) -> Option<Duration> {
    let socket = dns::udp_socket((KUBE_DNS, 53).into(), TIMEOUT).expect("open a socket");
    let (mut reply, sent) = ([0; 512], Instant::now());
    let length = socket.send(query).and_then(|_| socket.recv(&mut reply)).ok()?;
    let wait = sent.elapsed();
    (reply[..2] == query[..2] && !dns::decode(&reply[..length]).answers.is_empty()).then_some(wait)
}
