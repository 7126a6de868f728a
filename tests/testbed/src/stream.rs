//! Queries without pause in the background, to show that none is lost while something else happens.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_socket_linger;

use crate::dns::{self, Message, RecordType};
use crate::wait::wait_until;

const BURST: usize = 16;
const LOST_AFTER: Duration = Duration::from_secs(5);
const TIME_LIMIT: Duration = Duration::from_secs(120);

pub struct QueryStream {
    stopped: Arc<AtomicBool>,
    answered: Arc<AtomicUsize>,
    thread: Option<JoinHandle<()>>,
}

impl QueryStream {
    /// Asks for `name`'s IPv4 addresses from ever new ports, and has `check` assert on each reply.
    pub fn start(
        server: SocketAddr,
        name: &str,
        check: impl Fn(&Message) + Send + 'static,
    ) -> Self {
        let packet = dns::encode(&dns::query(name, RecordType::A));
        Self::repeat(move || {
            let socket = dns::udp_socket(server, LOST_AFTER).expect("open a socket");
            for _ in 0..BURST {
                socket.send(&packet).expect("send a query");
            }
            for _ in 0..BURST {
                check(&dns::decode(&dns::receive(&socket).expect("a query was lost")));
            }
        })
    }

    /// As [`Self::expecting`], with a new TCP connection for each query.
    pub fn over_tcp(server: SocketAddr, name: &str, addresses: &'static [&str]) -> Self {
        let query = dns::framed(name);
        Self::repeat(move || {
            for _ in 0..BURST {
                let mut stream = dns::connect(server);
                // Or else thousands of ports would stay in TIME_WAIT, which other tests need.
                set_socket_linger(&stream, Some(Duration::ZERO)).expect("set the linger time");
                stream.write_all(&query).expect("send a query");
                let reply = dns::read_frame(&mut stream).expect("a query was lost");
                assert_eq!(dns::answers(&dns::decode(&reply)), addresses);
            }
        })
    }

    fn repeat(burst: impl Fn() + Send + 'static) -> Self {
        let (stopped, answered) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
        let (stop, count) = (stopped.clone(), answered.clone());
        let thread = thread::spawn(move || {
            let start = Instant::now();
            while !stop.load(Ordering::Relaxed) {
                assert!(start.elapsed() < TIME_LIMIT, "the stream was never finished");
                burst();
                count.fetch_add(BURST, Ordering::Relaxed);
            }
        });
        let stream = Self { stopped, answered, thread: Some(thread) };
        stream.wait_for_more();
        stream
    }

    /// Expects exactly these addresses, sorted, every time.
    pub fn expecting(server: SocketAddr, name: &str, addresses: &'static [&str]) -> Self {
        Self::start(server, name, move |reply| {
            assert_eq!(dns::answers(reply), addresses, "{reply}")
        })
    }

    /// Waits until a whole burst that began after this call has been answered.
    pub fn wait_for_more(&self) {
        let target = self.answered.load(Ordering::Relaxed) + 2 * BURST;
        wait_until("the stream to go on", || {
            assert!(
                !self.thread.as_ref().is_some_and(JoinHandle::is_finished),
                "the stream failed"
            );
            self.answered.load(Ordering::Relaxed) >= target
        });
    }

    /// Panics if any query was lost or wrongly answered. Gives their number.
    pub fn finish(mut self) -> usize {
        self.wait_for_more();
        self.stopped.store(true, Ordering::Relaxed);
        assert!(
            self.thread.take().is_some_and(|thread| thread.join().is_ok()),
            "the stream failed"
        );
        self.answered.load(Ordering::Relaxed)
    }
}

impl Drop for QueryStream {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::Relaxed);
    }
}
