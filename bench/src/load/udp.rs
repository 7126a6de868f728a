//! Load over UDP. The generator never sleeps, so a server does not pay to wake it.

use std::net::UdpSocket;
use std::thread::yield_now;
use std::time::{Duration, Instant};

use super::{Client, Outcome, TIMEOUT, enlarge_queue};
use crate::question::Question;
use crate::sys::{BATCH, Batch};

const SOURCE_PORTS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// Sends more as replies come.
    InFlight(usize),
    /// Sends on a schedule, whatever the server does. Latency runs from when a query was due, so
    /// a stall counts against every query that it held up.
    PerSecond(u32),
}

#[derive(Clone, Copy)]
struct Pending {
    question: Question,
    due: Instant,
}

/// A source port, with its own space of IDs.
struct Port {
    socket: UdpSocket,
    pending: Vec<Option<Pending>>,
    next_id: u16,
    in_flight: usize,
}

impl Port {
    fn open(client: &Client) -> Self {
        let socket = testbed::dns::udp_socket(client.server, TIMEOUT).expect("open a socket");
        socket.set_nonblocking(true).expect("stop a socket from blocking");
        enlarge_queue(&socket);
        Self { socket, pending: Vec::new(), next_id: 0, in_flight: 0 }
    }

    /// A query that is still unanswered when its ID comes round again stays lost.
    fn register(&mut self, pending: Pending) -> u16 {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        if self.pending.len() == usize::from(id) {
            self.pending.push(None);
        }
        self.in_flight += usize::from(self.pending[usize::from(id)].replace(pending).is_none());
        id
    }

    fn claim(&mut self, reply: &[u8]) -> Option<Pending> {
        let id = u16::from_be_bytes(*reply.first_chunk()?);
        let pending = self.pending.get_mut(usize::from(id))?.take()?;
        self.in_flight -= 1;
        Some(pending)
    }
}

impl Client {
    /// Sends until `is_over`, which is given the number sent, then waits for the last replies.
    pub fn udp(&mut self, pace: Pace, is_over: impl Fn(u64) -> bool) -> Outcome {
        let mut ports: [Port; SOURCE_PORTS] = std::array::from_fn(|_| Port::open(self));
        let (mut batch, mut outcome) = (Batch::new(), Outcome::default());
        let (mut turn, mut sending) = (0, true);
        let start = Instant::now();
        let mut last_activity = start;
        loop {
            let now = Instant::now();
            let in_flight: usize = ports.iter().map(|port| port.in_flight).sum();
            let is_stuck = in_flight > 0 && now - last_activity > TIMEOUT;
            sending = sending && !is_over(outcome.sent);
            if is_stuck || (!sending && in_flight == 0) {
                return outcome;
            }

            let count = if sending { pace.due(now - start, outcome.sent, in_flight) } else { 0 };
            if count > 0 {
                turn += 1;
                let port = &mut ports[turn % SOURCE_PORTS];
                batch.fill(count, |buffer| {
                    let due = pace.schedule(outcome.sent).map_or(now, |offset| start + offset);
                    let question = self.next_question();
                    outcome.sent += 1;
                    question.write(port.register(Pending { question, due }), buffer)
                });
                // Sending fails only when the server's port is closed, which then shows as loss.
                let _ = batch.send(&port.socket);
                last_activity = now;
            }

            let mut is_idle = count == 0;
            for port in ports.iter_mut().filter(|port| port.in_flight > 0) {
                if batch.receive(&port.socket).is_err() {
                    continue;
                }
                (is_idle, last_activity) = (false, Instant::now());
                outcome.elapsed = last_activity - start;
                for reply in batch.packets() {
                    match port.claim(reply) {
                        Some(Pending { question, due }) => {
                            outcome.count(question.check(reply, self.expected), last_activity - due)
                        }
                        None => outcome.count(Err(format!("a stray ID: {reply:02x?}")), TIMEOUT),
                    }
                }
            }
            if is_idle {
                // The upstream shares this core.
                yield_now();
            }
        }
    }
}

impl Pace {
    /// How many queries to send now.
    fn due(self, elapsed: Duration, sent: u64, in_flight: usize) -> usize {
        match self {
            Self::InFlight(window) => {
                let batch = window.min(BATCH);
                if in_flight + batch <= window { batch } else { 0 }
            }
            Self::PerSecond(rate) => {
                let due = (elapsed.as_secs_f64() * f64::from(rate)) as u64 + 1;
                (due.saturating_sub(sent) as usize).min(BATCH)
            }
        }
    }

    fn schedule(self, sequence: u64) -> Option<Duration> {
        match self {
            Self::InFlight(_) => None,
            Self::PerSecond(rate) => Some(Duration::from_secs(sequence) / rate),
        }
    }
}
