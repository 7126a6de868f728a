//! A pod that asks at a steady rate, sends no query twice, and notes each one that fails.

use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use crate::dns::{self, RecordType, ResponseCode};
use crate::node::pod::Pod;
use crate::wait::wait_until;

const UDP_INTERVAL: Duration = Duration::from_millis(1);
const TCP_INTERVAL: Duration = Duration::from_millis(50);
/// As long as glibc waits.
const TIMEOUT: Duration = Duration::from_secs(5);
/// CoreDNS's socket holds about 250 queries. Three clients must not overflow it while it waits for a CPU.
const MAX_PENDING: usize = 64;
/// No test runs this long.
const TIME_LIMIT: Duration = Duration::from_secs(900);

#[derive(Debug)]
pub struct Failure {
    /// Taken just before the query left.
    pub sent: Instant,
    pub server: SocketAddr,
    pub cause: String,
}

#[derive(Debug)]
pub struct Report {
    pub answered: usize,
    pub failures: Vec<Failure>,
}

struct Work {
    servers: Vec<SocketAddr>,
    query: Vec<u8>,
    started: Instant,
    is_stopping: AtomicBool,
    answered: AtomicUsize,
}

/// 1,000 queries a second over UDP, and 20 over TCP with a connection each, to the servers in turn.
pub struct SteadyClient {
    work: Arc<Work>,
    threads: [JoinHandle<Vec<Failure>>; 2],
}

impl SteadyClient {
    /// Any reply without an address for `name` is a failure.
    pub fn start(pod: &Pod, servers: &[SocketAddr], name: &str) -> Self {
        let work = Arc::new(Work {
            servers: servers.into(),
            query: dns::encode(&dns::query(name, RecordType::A)),
            started: Instant::now(),
            is_stopping: false.into(),
            answered: 0.into(),
        });
        let threads = [Work::ask_over_udp, Work::ask_over_tcp].map(|ask| {
            let work = work.clone();
            pod.spawn(move || ask(&work))
        });
        let client = Self { work, threads };
        client.wait_for_answers(100);
        client
    }

    /// Returns once this many more queries have been answered.
    #[track_caller]
    pub fn wait_for_answers(&self, count: usize) {
        let answered = || self.work.answered.load(Ordering::Relaxed);
        let goal = answered() + count;
        wait_until("more queries to be answered", || answered() >= goal);
    }

    /// Waits for the queries that are under way.
    pub fn finish(self) -> Report {
        self.work.is_stopping.store(true, Ordering::Relaxed);
        let failures = self.threads.into_iter().flat_map(|each| each.join().expect("a client"));
        let failures = failures.collect();
        Report { answered: self.work.answered.load(Ordering::Relaxed), failures }
    }

    #[track_caller]
    pub fn assert_no_failure(self, during: &str) -> usize {
        self.wait_for_answers(100);
        let Report { answered, failures } = self.finish();
        let first = &failures[..failures.len().min(10)];
        assert!(failures.is_empty(), "{} failed during {during}: {first:#?}", failures.len());
        answered
    }
}

#[track_caller]
pub fn assert_no_failure(clients: [SteadyClient; 2], during: &str) {
    let answered = clients.map(|client| client.assert_no_failure(during));
    println!("{during}: {answered:?} answered, none failed");
}

/// Each kill lasts from the signal to the process's end. Gives the figures.
#[track_caller]
pub fn assert_only_kills_failed(clients: [SteadyClient; 2], kills: &[Range<Instant>]) -> String {
    // How long a query may have waited in the server on a loaded machine.
    const IN_FLIGHT: Duration = Duration::from_millis(250);
    let was_in_flight =
        |sent| kills.iter().any(|kill| (kill.start - IN_FLIGHT..kill.end).contains(&sent));
    let figures = clients.map(SteadyClient::finish).map(|mut report| {
        let (answered, lost) = (report.answered, report.failures.len());
        report.failures.retain(|failure| !was_in_flight(failure.sent));
        assert!(report.failures.is_empty(), "{report:#?} beside {kills:#?}");
        format!("{} kills: {answered} queries answered, {lost} lost\n", kills.len())
    });
    figures.concat()
}

struct Pending {
    socket: UdpSocket,
    server: SocketAddr,
    sent: Instant,
}

impl Work {
    fn is_running(&self) -> bool {
        !self.is_stopping.load(Ordering::Relaxed) && self.started.elapsed() < TIME_LIMIT
    }

    /// Every other round takes new sockets, as glibc does. The rest use a socket again, as some
    /// resolvers do, and so meet the conntrack entries of earlier queries.
    fn ask_over_udp(&self) -> Vec<Failure> {
        let (mut pending, mut idle) = (Vec::<Pending>::new(), Vec::<Pending>::new());
        let (mut failures, mut count) = (Vec::new(), 0);
        while self.is_running() || !pending.is_empty() {
            let due = (self.started.elapsed().as_micros() / UDP_INTERVAL.as_micros()) as usize;
            while self.is_running() && count < due && pending.len() < MAX_PENDING {
                let server = self.servers[count % self.servers.len()];
                let reuses = (count / self.servers.len()).is_multiple_of(2);
                let socket = match idle.iter().position(|each| reuses && each.server == server) {
                    Some(index) => idle.remove(index).socket,
                    None => dns::udp_socket(server, TIMEOUT).expect("a socket"),
                };
                socket.set_nonblocking(true).expect("a non-blocking socket");
                let sent = Instant::now();
                socket.send(&self.query).expect("send a query");
                pending.push(Pending { socket, server, sent });
                count += 1;
            }
            sleep(UDP_INTERVAL);
            for query in std::mem::take(&mut pending) {
                let mut buffer = [0; 512];
                let is_late = query.sent.elapsed() > TIMEOUT;
                match query.socket.recv(&mut buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock && !is_late => {
                        pending.push(query);
                    }
                    result => match self.judge(result.map(|length| buffer[..length].into())) {
                        Ok(()) if idle.iter().any(|each| each.server == query.server) => {}
                        Ok(()) => idle.push(query),
                        Err(cause) => {
                            let cause = format!("UDP: {cause}");
                            failures.push(Failure {
                                sent: query.sent,
                                server: query.server,
                                cause,
                            });
                        }
                    },
                }
            }
        }
        failures
    }

    fn ask_over_tcp(&self) -> Vec<Failure> {
        let mut failures = Vec::new();
        for &server in self.servers.iter().cycle().take_while(|_| self.is_running()) {
            let sent = Instant::now();
            let reply = TcpStream::connect_timeout(&server, TIMEOUT).and_then(|mut stream| {
                stream.set_read_timeout(Some(TIMEOUT))?;
                stream.write_all(&dns::frame(&self.query))?;
                dns::read_frame(&mut stream)
            });
            if let Err(cause) = self.judge(reply) {
                failures.push(Failure { sent, server, cause: format!("TCP: {cause}") });
            }
            sleep(TCP_INTERVAL);
        }
        failures
    }

    fn judge(&self, reply: io::Result<Vec<u8>>) -> Result<(), String> {
        let reply = dns::decode(&reply.map_err(|error| error.to_string())?);
        if reply.metadata.response_code != ResponseCode::NoError || reply.answers.is_empty() {
            return Err(format!("{} without an address", reply.metadata.response_code));
        }
        self.answered.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}
