//! A rotating pool of connected UDP sockets to one upstream.
//!
//! A socket for each query gives a forger the most ports to guess, but costs more than the query itself.
//! So each query takes one of a few sockets at random, and a socket is soon replaced by one on a new
//! port that the kernel picks at random. Being connected, a socket hears only its upstream.

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::Type;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::waiters::Waiters;
use super::{AttemptError, AttemptResult, Plan, Request, socket_for};
use crate::metrics::PoolMetrics;
use crate::wire::MAX_DATAGRAM;

const SOCKETS: usize = 8;
const MAX_USES: u32 = 64;
const MAX_AGE: Duration = Duration::from_millis(500);

pub(super) struct UdpPool {
    upstream: SocketAddr,
    plan: Arc<Plan>,
    slots: [Mutex<Option<OpenPort>>; SOCKETS],
    metrics: PoolMetrics,
}

struct OpenPort {
    port: Arc<Port>,
    opened: Instant,
    uses: u32,
}

/// A socket and its reader task. It closes once its slot and all its queries have dropped it.
struct Port {
    channel: Arc<Channel>,
    _reader: AbortOnDropHandle<()>,
}

struct Channel {
    socket: UdpSocket,
    waiters: Waiters,
}

struct HeldQuery {
    channel: Arc<Channel>,
    packet: Vec<u8>,
}

thread_local! {
    /// The queries that wait for the end of [`send_together`]. It is `None` outside that function.
    static HELD: RefCell<Option<Vec<HeldQuery>>> = const { RefCell::new(None) };
}

/// Runs `work`, which must not panic, and only then sends the UDP queries that it made.
///
/// A burst wakes the upstream once. And a quick reply no longer arrives while its task is still being polled, which
/// would cost another wake-up.
pub fn send_together(work: impl FnOnce()) {
    let outer = HELD.replace(Some(Vec::new()));
    work();
    HELD.replace(outer).into_iter().flatten().for_each(|query| query.channel.send(&query.packet));
}

impl Channel {
    fn send(&self, packet: &[u8]) {
        // tokio's own `send` would wait for a new socket to be reported writable. A full buffer is a lost packet.
        if let Err(error) = send(&self.socket, packet, SendFlags::empty())
            && error != Errno::AGAIN
        {
            // This may be an ICMP error for an earlier query. `send` has consumed it, so the reader will never see it.
            self.waiters.close(io::Error::from(error).into());
        }
    }
}

impl UdpPool {
    pub fn new(upstream: SocketAddr, plan: Arc<Plan>, metrics: PoolMetrics) -> Self {
        Self { upstream, plan, slots: Default::default(), metrics }
    }

    pub async fn exchange(&self, request: Request<'_>) -> AttemptResult {
        let port = self.pick()?;
        let (pending_reply, packet) = port.channel.waiters.register(request)?;
        HELD.with_borrow_mut(|held| match held {
            Some(held) => held.push(HeldQuery { channel: port.channel.clone(), packet }),
            None => port.channel.send(&packet),
        });
        pending_reply.reply().await
    }

    fn pick(&self) -> io::Result<Arc<Port>> {
        let mut slot = self.slots[rand::random_range(0..SOCKETS)].lock();
        let is_usable = |slot: &&mut OpenPort| {
            slot.uses < MAX_USES
                && slot.opened.elapsed() < MAX_AGE
                && !slot.port.channel.waiters.is_closed()
        };
        if let Some(slot) = slot.as_mut().filter(is_usable) {
            self.metrics.hits.inc();
            slot.uses += 1;
            return Ok(slot.port.clone());
        }
        self.metrics.misses.inc();
        *slot = None;
        let port = Arc::new(Port::open(self.upstream, &self.plan)?);
        *slot = Some(OpenPort { port: port.clone(), opened: Instant::now(), uses: 1 });
        Ok(port)
    }
}

impl Port {
    fn open(upstream: SocketAddr, plan: &Plan) -> io::Result<Self> {
        let socket = socket_for(plan, upstream, Type::DGRAM)?;
        socket.connect(&upstream.into())?;
        let channel = Arc::new(Channel {
            socket: UdpSocket::from_std(socket.into())?,
            waiters: Waiters::default(),
        });
        Ok(Self {
            _reader: AbortOnDropHandle::new(tokio::spawn(read_replies(channel.clone()))),
            channel,
        })
    }
}

async fn read_replies(channel: Arc<Channel>) {
    let Channel { socket, waiters } = &*channel;
    // The buffer is on the stack, since unanswered queries can keep thousands of sockets open.
    let read_one = || {
        let mut buffer = [MaybeUninit::uninit(); MAX_DATAGRAM];
        let ((packet, _), _) = recv(socket, &mut buffer, RecvFlags::empty())?;
        waiters.deliver(packet, None);
        Ok(())
    };
    loop {
        if let Err(error) = socket.async_io(Interest::READABLE | Interest::ERROR, read_one).await {
            return waiters.close(AttemptError::from(error));
        }
    }
}
