//! A pod that tries each query once, and notes every reply that it ever gets.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use testbed::dns::{self, Message, RecordType};
use testbed::node::network::{SERVICE_NAME, dns_address};
use testbed::node::pod::Pod;
use testbed::node::{CLUSTER_DNS, POD_PATIENCE};
use testbed::wait::wait_for;

/// The mean. Each pause is random, so that neither of two clients is always first.
const INTERVAL: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(2);
/// Each keeps its socket, in case a second reply comes.
const MAX_QUERIES: usize = 8000;

#[derive(Clone, Copy)]
pub enum Kind {
    Repeated,
    NewInCluster,
    NewOutside,
}

impl Kind {
    /// A name and its address. No new name is given twice, so CoreDNS's cache favours nobody.
    fn question(self) -> (String, String) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let [_, a, b, c] = COUNT.fetch_add(1, Relaxed).to_be_bytes();
        match self {
            Self::Repeated => (SERVICE_NAME.into(), CLUSTER_DNS.into()),
            Self::NewInCluster => {
                (format!("10-{a}-{b}-{c}.default.pod.cluster.local"), format!("10.{a}.{b}.{c}"))
            }
            Self::NewOutside => (format!("n{a}-{b}-{c}.www.example.com"), "192.0.2.80".into()),
        }
    }
}

#[derive(Debug, Default)]
pub struct Tally {
    pub asked: usize,
    /// Without the right answer in time.
    pub failed: usize,
    /// Replies with another address, or to another query.
    pub wrong: usize,
    pub second_replies: usize,
    /// Once kube-proxy has cleared a replica's conntrack entries, its late replies come from its own address, with us
    /// or without. A resolver ignores them.
    pub strays: usize,
}

impl Tally {
    pub fn failure_rate(&self) -> f64 {
        self.failed as f64 / self.asked as f64
    }
}

struct Lookup {
    socket: UdpSocket,
    query: Message,
    address: String,
    sent: Instant,
    replies: Vec<Message>,
    strays: usize,
    is_answered: bool,
    is_open: bool,
}

impl Lookup {
    fn send(kind: Kind) -> Self {
        let (name, address) = kind.question();
        let query = dns::query(&name, RecordType::A);
        // Not connected, as musl's is not, so an ICMP error does not end the wait.
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.send_to(&dns::encode(&query), dns_address(CLUSTER_DNS)).unwrap();
        let (sent, replies) = (Instant::now(), Vec::new());
        Self { socket, query, address, sent, replies, strays: 0, is_answered: false, is_open: true }
    }

    fn read(&mut self) {
        // Before the read, so that a stall of this thread cannot lose a reply.
        let is_late = self.sent.elapsed() > TIMEOUT;
        let mut buffer = [0; 512];
        while let Ok((size, source)) = self.socket.recv_from(&mut buffer) {
            if source == dns_address(CLUSTER_DNS) {
                self.replies.push(dns::decode(&buffer[..size]));
            } else {
                self.strays += 1;
            }
        }
        if self.is_open {
            self.is_answered = self.replies.first().is_some_and(|it| !it.answers.is_empty());
            self.is_open = self.replies.is_empty() && !is_late;
        }
    }

    fn is_wrong(&self, reply: &Message) -> bool {
        (reply.metadata.id, &reply.queries) != (self.query.metadata.id, &self.query.queries)
            || dns::answers(reply).iter().any(|it| *it != self.address)
    }
}

#[derive(Default)]
struct Progress {
    asked: AtomicUsize,
    is_stopping: AtomicBool,
}

pub struct Client {
    progress: Arc<Progress>,
    thread: JoinHandle<Vec<Lookup>>,
}

impl Client {
    /// Asks for the kinds of names in turn.
    pub fn start(pod: &Pod, kinds: &'static [Kind]) -> Self {
        let progress = Arc::<Progress>::default();
        let shared = progress.clone();
        let thread = pod.spawn(move || {
            let mut lookups = Vec::<Lookup>::new();
            loop {
                if !shared.is_stopping.load(Relaxed) && lookups.len() < MAX_QUERIES {
                    lookups.push(Lookup::send(kinds[lookups.len() % kinds.len()]));
                    shared.asked.store(lookups.len(), Relaxed);
                } else if lookups.iter().all(|it| !it.is_open) {
                    return lookups;
                }
                sleep(INTERVAL.mul_f64(2.0 * fastrand::f64()));
                lookups.iter_mut().filter(|it| it.is_open).for_each(Lookup::read);
            }
        });
        Self { progress, thread }
    }

    fn asked(&self) -> usize {
        self.progress.asked.load(Relaxed)
    }

    #[track_caller]
    pub fn wait_for_queries(&self, count: usize) {
        let goal = MAX_QUERIES.min(self.asked() + count);
        wait_for("more queries", POD_PATIENCE, || (self.asked() >= goal).then_some(()));
    }

    pub fn stop(&self) {
        self.progress.is_stopping.store(true, Relaxed);
    }

    /// Waits for the queries that are under way.
    pub fn finish(self) -> Tally {
        self.stop();
        let mut tally = Tally::default();
        for mut lookup in self.thread.join().expect("a client") {
            lookup.read();
            tally.asked += 1;
            tally.failed += usize::from(!lookup.is_answered);
            tally.wrong += lookup.replies.iter().filter(|it| lookup.is_wrong(it)).count();
            tally.strays += lookup.strays;
            tally.second_replies += lookup.replies.len().saturating_sub(1);
        }
        tally
    }
}
