//! A UDP worker: one thread that receives and answers batches of queries on one socket.

use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, UdpSocket};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;
use tracing::warn;

use super::misses::Misses;
use super::sockets::send;
use super::{Environment, STRAGGLERS};
use crate::pipeline::{Arrival, Outcome, Router};
use crate::sys::{BATCH, Ends, Inbox};
use crate::wire::{MAX_DATAGRAM, Protocol};

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);

/// When dropped, the worker answers what its socket has queued and ends.
pub(super) struct Worker {
    socket: Arc<UdpSocket>,
    environment: Arc<Environment>,
    _progress: Arc<Progress>,
}

/// Lets another thread see whether a worker is still reading its socket.
pub(super) struct Progress {
    socket: Arc<UdpSocket>,
    batches: Arc<AtomicU64>,
    /// The value of `batches` at the last check, if a query was waiting then.
    waited_at: Mutex<Option<u64>>,
}

impl Progress {
    /// Whether a query has been waiting since the last call.
    pub fn is_stuck(&self) -> bool {
        let has_queue =
            poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&Timespec::default()));
        let now = (has_queue == Ok(1)).then(|| self.batches.load(Relaxed));
        std::mem::replace(&mut *self.waited_at.lock(), now) == now && now.is_some()
    }
}

impl Worker {
    pub fn start(
        socket: UdpSocket,
        router: Arc<ArcSwap<Router>>,
        environment: Arc<Environment>,
    ) -> io::Result<Self> {
        let (socket, batches) = (Arc::new(socket), Arc::<AtomicU64>::default());
        let progress =
            Progress { socket: socket.clone(), batches: batches.clone(), waited_at: None.into() };
        let _progress = environment.add_worker(progress);
        let worker = Self { socket: socket.clone(), environment: environment.clone(), _progress };
        let waiting = Misses::start(socket.clone(), &environment);
        let working = environment.in_flight.token();
        std::thread::Builder::new().name("udp".into()).spawn(move || {
            let guard = environment.liveness_guard();
            serve(&socket, &router, &waiting, &batches);
            guard.finished();
            drop(working);
        })?;
        Ok(worker)
    }
}

impl Drop for Worker {
    /// Closing the socket would lose its queue. But a connected socket receives only from its peer, so connecting it to
    /// itself makes the kernel send all new queries to the rest of the SO_REUSEPORT group.
    fn drop(&mut self) {
        if let Err(error) =
            self.socket.local_addr().and_then(|address| self.socket.connect(reachable(address)))
        {
            warn!("cannot leave the UDP socket group, so queued queries may be lost: {error}");
        }
        let socket = self.socket.clone();
        self.environment.runtime.spawn(async move {
            tokio::time::sleep(STRAGGLERS).await;
            // The reader gets what is queued and then an empty message, even if this reports an error.
            let _ = SockRef::from(&*socket).shutdown(Shutdown::Read);
        });
    }
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        // The mapped form works where loopback has no IPv6 address, as in many pods.
        SocketAddr::V6(_) => address.set_ip(Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()),
    }
    address
}

fn serve(socket: &UdpSocket, router: &ArcSwap<Router>, waiting: &Misses, batches: &AtomicU64) {
    let mut inbox = Inbox::default();
    let mut out = Vec::with_capacity(BATCH * MAX_DATAGRAM);
    let mut replies: Vec<(Range<usize>, Ends)> = Vec::with_capacity(BATCH);
    let mut misses = Vec::with_capacity(BATCH);
    let mut is_open = true;
    while is_open {
        let datagrams = match inbox.receive(socket) {
            Ok(datagrams) => datagrams,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => {
                warn!("cannot receive on UDP: {error}");
                std::thread::sleep(PAUSE_AFTER_ERROR);
                continue;
            }
        };
        batches.store(batches.load(Relaxed) + 1, Relaxed);
        let router = router.load();
        let time = Instant::now();
        for datagram in datagrams {
            let Some((packet, ends)) = datagram else {
                is_open = false;
                continue;
            };
            let local = ends.local.unwrap_or(router.address.ip());
            let start = out.len();
            let arrival = Arrival { client: ends.peer, local, protocol: Protocol::Udp, time };
            match router.handle(packet, &arrival, &mut out) {
                Outcome::Replied => replies.push((start..out.len(), ends)),
                Outcome::Wait(miss) => misses.push((miss, ends)),
                Outcome::Silence => {}
            }
        }
        send(socket, replies.drain(..).map(|(range, ends)| (&out[range], ends)));
        out.clear();
        // Misses start last, so that they do not delay the replies that were ready.
        waiting.add(&mut misses);
    }
}
