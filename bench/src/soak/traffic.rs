//! The mixed load. No query is ever sent twice, so nothing hides a loss.

use std::collections::HashMap;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use testbed::dns::{self, Message, RecordType, ResponseCode};

use super::model::{Asked, Source, Truth};
use super::{World, upstreams};

/// Well past the time that a forward may take.
const LOST_AFTER: Duration = Duration::from_secs(10);
/// On a busy machine the load slows down, where it would else overflow the server's socket or
/// outrun its forwarder. The kinds count apart, so that an outage does not stop local queries.
const MOST_IN_FLIGHT: usize = 32;

/// Queries that await their replies, by ID.
struct Pending<'a> {
    world: &'a World,
    rng: Rng,
    next_id: u16,
    asked: HashMap<u16, Asked>,
}

impl<'a> Pending<'a> {
    fn new(world: &'a World, rng: Rng) -> Self {
        Self { world, rng, next_id: 0, asked: HashMap::new() }
    }

    /// Two local queries and one to forward, as far as there is room.
    fn next_queries(&mut self) -> Vec<Vec<u8>> {
        let local = self.asked.values().filter(|one| matches!(one.truth, Truth::Local(_))).count();
        if local >= MOST_IN_FLIGHT {
            return Vec::new();
        }
        let source = Source::ALL[self.rng.usize(..Source::ALL.len())];
        let mut questions = Vec::from([Source::Hosts, source].map(|source| {
            let name = self.rng.choice(self.world.model().latest(source).keys()).cloned();
            (name.expect("a source has names"), Truth::Local(source))
        }));
        if self.asked.len() - local < MOST_IN_FLIGHT {
            let (name, addresses) = upstreams::some_name(&mut self.rng);
            questions.insert(1, (name, Truth::Remote(addresses)));
        }
        questions.into_iter().map(|(name, truth)| self.ask(name, truth)).collect()
    }

    fn ask(&mut self, name: String, truth: Truth) -> Vec<u8> {
        let record_type = if self.rng.u8(..4) == 0 { RecordType::AAAA } else { RecordType::A };
        let mut query = dns::query(&name, record_type);
        let has_edns = self.rng.bool();
        let dnssec_ok = has_edns && self.rng.bool();
        if has_edns {
            query = dns::with_edns(query, 1232, dnssec_ok);
        }
        while self.asked.contains_key(&self.next_id) {
            self.next_id = self.next_id.wrapping_add(1);
        }
        query.metadata.id = self.next_id;
        self.asked.insert(
            self.next_id,
            Asked { name, record_type, dnssec_ok, truth, sent: Instant::now() },
        );
        self.next_id = self.next_id.wrapping_add(1);
        dns::encode(&query)
    }

    fn receive(&mut self, packet: &[u8]) {
        let journal = &self.world.journal;
        let Ok(reply) = Message::from_vec(packet) else {
            return journal.violation(&format!("a malformed reply: {packet:02x?}"));
        };
        let Some(asked) = self.asked.remove(&reply.metadata.id) else {
            return journal.violation(&format!("a reply that nobody awaits: {:?}", reply.queries));
        };
        let model = self.world.model();
        match (model.judge(&asked, &reply), &asked.truth) {
            (Err(fault), _) => journal.violation(&fault),
            (_, Truth::Local(_)) => journal.count("replies: local, right"),
            _ if reply.metadata.response_code == ResponseCode::ServFail => {
                journal.count("replies: forwarded, failed in an outage");
            }
            _ => journal.count("replies: forwarded, right"),
        }
    }

    /// Writes off what has waited this long.
    fn expire(&mut self, age: Duration, how: &str) {
        for (_, asked) in self.asked.extract_if(|_, asked| asked.sent.elapsed() >= age) {
            if self.world.model().excuses(&asked) {
                self.world.journal.count("replies: forwarded, lost in an outage");
            } else {
                let (name, waited) = (asked.name, asked.sent.elapsed());
                self.world.journal.violation(&format!("no reply for {name} in {waited:?} {how}"));
            }
        }
    }
}

pub fn udp(world: &World, rng: Rng, is_over: &AtomicBool) {
    let socket = dns::udp_socket(world.server.site.dns, LOST_AFTER).expect("open a socket");
    socket.set_nonblocking(true).expect("stop a socket from blocking");
    crate::load::enlarge_queue(&socket);
    let (mut pending, mut buffer) = (Pending::new(world, rng), [0; 4096]);
    loop {
        if is_over.load(Ordering::Relaxed) {
            if pending.asked.is_empty() {
                return;
            }
        } else {
            for query in pending.next_queries() {
                socket.send(&query).expect("send to a server that is still there");
            }
        }
        sleep(Duration::from_millis(1));
        while let Ok(length) = socket.recv(&mut buffer) {
            pending.receive(&buffer[..length]);
        }
        pending.expire(LOST_AFTER, "over UDP");
    }
}

/// Pipelined bursts, on connections that live long enough to meet a reload.
pub fn tcp(world: &World, rng: Rng, is_over: &AtomicBool) {
    let mut pending = Pending::new(world, rng);
    while !is_over.load(Ordering::Relaxed) {
        let mut stream = dns::connect(world.server.site.dns);
        for _ in 0..pending.rng.u32(1..40) {
            let burst = [pending.next_queries(), pending.next_queries()].concat();
            let frames: Vec<u8> = burst.iter().flat_map(|query| dns::frame(query)).collect();
            let exchange = stream.write_all(&frames).and_then(|()| {
                (0..burst.len()).try_for_each(|_| {
                    dns::read_frame(&mut stream).map(|reply| pending.receive(&reply))
                })
            });
            if let Err(error) = exchange {
                pending.expire(Duration::ZERO, &format!("over TCP: {error}"));
                break;
            }
            sleep(Duration::from_millis(10));
        }
    }
}
