//! A pod's resolver: one query at a time, and asleep until the reply.

use std::net::{SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use testbed::dns::{self, RecordType};
use testbed::node::pod::Pod;

const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Client(pub UdpSocket);

/// A name that CoreDNS answers, as long as a Service's.
pub fn service(index: u32) -> Vec<u8> {
    query(&format!("s{index:08}.default.svc.cluster.local"))
}

pub fn query(name: &str) -> Vec<u8> {
    dns::encode(&dns::query(name, RecordType::A))
}

impl Client {
    pub fn new(pod: &Pod, server: SocketAddr) -> Self {
        Self(pod.run(|| dns::udp_socket(server, TIMEOUT)).expect("open a socket"))
    }

    /// How long an answer with an address took, if one came.
    pub fn try_ask(&self, query: &[u8]) -> Option<Duration> {
        let (mut reply, sent) = ([0; 512], Instant::now());
        let length = self.0.send(query).and_then(|_| self.0.recv(&mut reply)).ok()?;
        let latency = sent.elapsed();
        let is_answer =
            reply[..2] == query[..2] && !dns::decode(&reply[..length]).answers.is_empty();
        is_answer.then_some(latency)
    }

    pub fn ask(&self, query: &[u8]) -> Duration {
        self.try_ask(query).unwrap_or_else(|| panic!("no answer from {:?}", self.0.peer_addr()))
    }
}

/// Runs `step` for each index below `count`, on a schedule.
pub fn paced(rate: u32, count: u32, mut step: impl FnMut(u32)) {
    let start = Instant::now();
    for index in 0..count {
        sleep((start + Duration::from_secs(index.into()) / rate) - Instant::now());
        step(index);
    }
}
