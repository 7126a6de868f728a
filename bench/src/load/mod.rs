//! The load generator.

mod blocking;
mod flood;
mod tcp;
mod udp;

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

pub use blocking::getaddrinfo;
pub use flood::Flood;
pub use tcp::Connections;
pub use udp::Pace;

use crate::question::{A, AAAA, Domain, Expected, Question};

/// A query that has waited this long is lost.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The address of a client that misbehaves.
pub const NOISY: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 66);

/// An endless sequence of questions.
#[derive(Clone, Copy, Debug)]
pub enum Mix {
    /// Each of this many local names in turn, in a scattered order.
    Local(u32),
    Absent(u32),
    Remote(u32),
    /// AAAA for this many remote names, to a server with `dns64`.
    Translated(u32),
    /// A pod's lookups of this many names: A and AAAA under three search domains, then as given.
    Search(u32),
    /// Remote names that never repeat.
    Unique,
    /// Names that never repeat, and that the upstream never answers.
    Dead,
}

impl Mix {
    fn question(self, sequence: u32) -> Question {
        const PRIME: u64 = 2_654_435_761;
        let among = |names: u32| (u64::from(sequence) * PRIME % u64::from(names)) as u32;
        let (index, domain, record_type) = match self {
            Self::Local(names) => (among(names), Domain::Local, A),
            Self::Absent(names) => (among(names), Domain::Absent, A),
            Self::Remote(names) => (among(names), Domain::Remote, A),
            Self::Translated(names) => (among(names), Domain::Translated, AAAA),
            Self::Unique => (sequence % 100_000_000, Domain::Remote, A),
            Self::Dead => (sequence % 100_000_000, Domain::Dead, A),
            Self::Search(names) => {
                let step = sequence as usize % 8;
                let domain = if step < 6 { Domain::Searched(step / 2) } else { Domain::Local };
                (sequence / 8 % names, domain, [A, AAAA][step % 2])
            }
        };
        Question { index, domain, record_type }
    }
}

/// Asks one server. The sequence of questions goes on from one round to the next.
pub struct Client {
    server: SocketAddr,
    mix: Mix,
    expected: Expected,
    sequence: u32,
}

impl Client {
    pub fn new(server: SocketAddr, mix: Mix, expected: Expected) -> Self {
        Self { server, mix, expected, sequence: 0 }
    }

    fn next_question(&mut self) -> Question {
        self.sequence = self.sequence.wrapping_add(1);
        self.mix.question(self.sequence)
    }
}

/// Ends a round after `length`.
pub fn lasting(length: Duration) -> impl Fn(u64) -> bool {
    let end = Instant::now() + length;
    move |_sent| Instant::now() >= end
}

#[derive(Default)]
pub struct Outcome {
    pub sent: u64,
    pub wrong: u64,
    pub first_fault: Option<String>,
    /// From the first query to the last reply.
    pub elapsed: Duration,
    /// One for each right reply.
    latencies: Vec<Duration>,
}

impl Outcome {
    pub fn answered(&self) -> u64 {
        self.latencies.len() as u64
    }

    pub fn lost(&self) -> u64 {
        self.sent.saturating_sub(self.answered() + self.wrong)
    }

    /// The latency in microseconds that this share of the queries met. A query without a right
    /// reply counts as having waited for the whole timeout.
    pub fn percentile(&mut self, share: f64) -> f64 {
        let rank = ((self.sent as f64 * share).ceil() as usize).saturating_sub(1);
        let is_answered = rank < self.latencies.len();
        let latency =
            if is_answered { *self.latencies.select_nth_unstable(rank).1 } else { TIMEOUT };
        latency.as_secs_f64() * 1e6
    }

    /// Consecutive stretches of the round. A round with a query unanswered stays whole.
    pub fn split(self, parts: usize) -> Vec<Self> {
        if self.answered() < self.sent.max(1) {
            return vec![self];
        }
        let stretches = self.latencies.chunks(self.latencies.len().div_ceil(parts));
        stretches
            .map(|it| Self { sent: it.len() as u64, latencies: it.to_vec(), ..Self::default() })
            .collect()
    }

    fn count(&mut self, verdict: Result<(), String>, latency: Duration) {
        match verdict {
            Ok(()) => self.latencies.push(latency),
            Err(fault) => {
                self.wrong += 1;
                self.first_fault.get_or_insert(fault);
            }
        }
    }
}

/// So that what is lost was lost by the server, and not by the harness.
pub fn enlarge_queue(socket: &UdpSocket) {
    rustix::net::sockopt::set_socket_recv_buffer_size(socket, 4 << 20).expect("size a queue");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::question::NXDOMAIN;
    use crate::responder::Upstream;

    const EXPECTED: Expected =
        Expected { addresses_a_name: 3, constant: false, local_denial: NXDOMAIN };

    #[test]
    fn replies_are_counted_as_right_or_wrong() {
        let upstream = Upstream::start();
        let run = |mix| {
            let mut client = Client::new(upstream.address, mix, EXPECTED);
            let outcome = client.udp(Pace::InFlight(128), |sent| sent >= 640);
            (outcome.answered(), outcome.wrong, outcome.lost())
        };
        assert_eq!(run(Mix::Unique), (640, 0, 0));
        assert_eq!(run(Mix::Search(10)), (640, 0, 0));
        assert_eq!(run(Mix::Absent(10)), (0, 640, 0), "the upstream does not deny these");
        assert_eq!(run(Mix::Dead), (0, 0, 128));
    }

    #[test]
    fn a_fixed_rate_does_not_wait_for_a_silent_server() {
        let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
        let mut client = Client::new(silent.local_addr().unwrap(), Mix::Unique, EXPECTED);
        let mut outcome = client.udp(Pace::PerSecond(10_000), |sent| sent >= 500);
        assert!(outcome.lost() >= 500);
        assert_eq!(outcome.percentile(0.5), TIMEOUT.as_secs_f64() * 1e6);
    }
}
