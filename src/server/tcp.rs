//! DNS over TCP (RFC 7766): pipelined queries, and each reply as soon as it is ready.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::connections::ConnectionSlot;
use super::{Environment, STRAGGLERS};
use crate::pipeline::{Arrival, Miss, Outcome, Router};
use crate::wire::{MAX_DATAGRAM, Protocol, read_u16};
use crate::{sys, tasks};

/// Longer than the 10 s for which CoreDNS pools a connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a closing listener's connections are still read, for queries that were already on their way.
const LAST_CALL: Duration = Duration::from_millis(200);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);
/// Past this many forwarded queries, a connection is not read until one is answered.
const MAX_WAITING: usize = 128;
const READ_SIZE: usize = 2048;
const MIN_READ_SIZE: usize = 512;
const FLUSH_SIZE: usize = 8192;
/// TCP_NOTSENT_LOWAT. Without it the kernel would queue megabytes, charged to the server, for each client that does not
/// read.
const MAX_UNSENT: u32 = 16 << 10;

struct Acceptor {
    router: Arc<ArcSwap<Router>>,
    closing: CancellationToken,
    environment: Arc<Environment>,
}

pub(super) fn start(
    listener: std::net::TcpListener,
    router: Arc<ArcSwap<Router>>,
    closing: CancellationToken,
    environment: &Arc<Environment>,
) -> io::Result<()> {
    // Connections inherit it. Sandboxes that lack the option must do without.
    let _ = SockRef::from(&listener).set_tcp_notsent_lowat(MAX_UNSENT);
    let _context = environment.runtime.enter();
    let acceptor = Arc::new(Acceptor { router, closing, environment: environment.clone() });
    environment.in_flight.spawn(acceptor.accept(TcpListener::from_std(listener)?));
    Ok(())
}

impl Acceptor {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let guard = self.environment.liveness_guard();
        self.closing.run_until_cancelled(self.keep_accepting(&listener)).await;
        // Closing resets the handshakes that are under way, so first steer new ones to the successor's listener.
        // Sandboxes that lack the option must do without.
        let _ = sys::prefer_second_listener(&listener);
        let _ = timeout(STRAGGLERS, self.keep_accepting(&listener)).await;
        // Closing the listener would reset the connections in its queue.
        if let Ok(listener) = listener.into_std() {
            while let Ok((stream, client)) = listener.accept() {
                if let Ok(stream) =
                    stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream))
                {
                    self.environment.in_flight.spawn(self.clone().serve(stream, client));
                }
            }
        }
        guard.finished();
    }

    async fn keep_accepting(self: &Arc<Self>, listener: &TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, client)) => {
                    drop(self.environment.in_flight.spawn(self.clone().serve(stream, client)))
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Most likely the process is out of descriptors. The connection stays queued, so make room for it.
                Err(error) => {
                    warn!("cannot accept a TCP connection: {error}");
                    self.environment.connections.make_room();
                    sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, client: SocketAddr) {
        let slot = self.environment.connections.admit(client.ip().to_canonical());
        let bound = self.router.load().address;
        let local =
            if bound.ip().is_unspecified() { stream.local_addr().unwrap_or(bound) } else { bound }
                .ip();
        let mut connection = Connection {
            acceptor: &self,
            slot: &slot,
            is_blocked: false,
            stream,
            client,
            local,
            input: Vec::new(),
            output: Vec::new(),
            waiting: FuturesUnordered::new(),
        };
        tokio::select! {
            biased;
            // An error here is the client's doing, and there is nobody left to tell.
            _ = connection.run() => {}
            () = slot.evicted() => {}
        }
        if connection.is_blocked {
            // Close with a reset, or the kernel would go on holding the replies that the client does not read.
            let _ = SockRef::from(&connection.stream).set_linger(Some(Duration::ZERO));
        }
    }
}

struct Connection<'a> {
    acceptor: &'a Acceptor,
    slot: &'a ConnectionSlot<'a>,
    /// Whether it waits for the client to read.
    is_blocked: bool,
    stream: TcpStream,
    client: SocketAddr,
    local: IpAddr,
    input: Vec<u8>,
    output: Vec<u8>,
    /// Misses run as separate tasks, so that a client that does not read cannot hold `max_concurrent` permits.
    waiting: FuturesUnordered<JoinHandle<()>>,
}

impl Connection<'_> {
    async fn run(&mut self) -> io::Result<()> {
        let acceptor = self.acceptor;
        let mut closing = pin!(acceptor.closing.cancelled());
        let mut is_closing = false;
        let mut is_reading = true;
        // Small until the client shows that it pipelines.
        let mut read_size = MIN_READ_SIZE;
        // The timer is reset only when it fires, which is cheaper than resetting it for each query.
        let mut deadline = Instant::now() + IDLE_TIMEOUT;
        tasks::keep_ticking();
        let mut timer = pin!(sleep_until(deadline));
        while is_reading || !self.waiting.is_empty() {
            self.input.reserve_exact(read_size.saturating_sub(self.input.len()).max(MIN_READ_SIZE));
            tokio::select! {
                biased;
                () = &mut closing, if !is_closing => {
                    (is_closing, deadline) = (true, Instant::now() + LAST_CALL);
                    timer.as_mut().reset(deadline);
                }
                () = &mut timer, if is_reading => {
                    is_reading = Instant::now() < deadline;
                    timer.as_mut().reset(deadline);
                }
                Some(ended) = self.waiting.next() => {
                    ended?;
                    self.flush().await?;
                    self.slot.state.forwarded.fetch_sub(1, Relaxed);
                }
                count = self.stream.read_buf(&mut self.input), if is_reading && self.waiting.len() < MAX_WAITING => {
                    is_reading = count? > 0;
                    if self.input.len() == self.input.capacity() {
                        read_size = READ_SIZE;
                    }
                }
            }
            let now = Instant::now();
            while self.answer_input(now)? {
                self.slot.note_query();
                deadline = if is_closing { deadline } else { now + IDLE_TIMEOUT };
                self.flush().await?;
            }
            self.flush().await?;
        }
        if is_closing {
            // Closing with unread data sends a reset, which can destroy replies that are on their way.
            self.stream.shutdown().await?;
            let _ =
                timeout(LAST_CALL, tokio::io::copy(&mut self.stream, &mut tokio::io::sink())).await;
        }
        Ok(())
    }

    /// Handles the complete queries in the input, until the output needs a flush. Returns whether there were any.
    fn answer_input(&mut self, now: Instant) -> io::Result<bool> {
        let mut used = 0;
        while self.output.len() < FLUSH_SIZE
            && self.waiting.len() < MAX_WAITING
            && let Some(length) = read_u16(&self.input, used).map(usize::from)
        {
            if length > MAX_DATAGRAM {
                // The replies that are ready go out first.
                return if used == 0 {
                    Err(io::ErrorKind::InvalidData.into())
                } else {
                    Ok(self.consume(used))
                };
            }
            let Some(packet) = self.input.get(used + 2..used + 2 + length) else { break };
            used += 2 + length;
            let arrival = Arrival {
                client: self.client,
                local: self.local,
                protocol: Protocol::Tcp,
                time: now.into_std(),
            };
            let start = self.output.len();
            self.output.extend([0; 2]);
            match self.acceptor.router.load().handle(packet, &arrival, &mut self.output) {
                Outcome::Replied => {
                    let length = (self.output.len() - start - 2) as u16;
                    self.output[start..start + 2].copy_from_slice(&length.to_be_bytes());
                    continue;
                }
                Outcome::Wait(miss) => self.waiting.push(self.forward(miss)),
                Outcome::Silence => {}
            }
            self.output.truncate(start);
        }
        Ok(self.consume(used))
    }

    fn forward(&self, miss: Miss) -> JoinHandle<()> {
        let (environment, state) = (self.acceptor.environment.clone(), self.slot.state.clone());
        state.forwarded.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            let reply = miss.resolve().await;
            let frame = [&(reply.len() as u16).to_be_bytes(), &reply[..]].concat();
            environment.connections.edit_backlog(&state, |backlog| backlog.push(frame));
        })
    }

    fn consume(&mut self, used: usize) -> bool {
        self.input.drain(..used);
        used > 0
    }

    /// Returns once the kernel has taken every reply that is ready.
    async fn flush(&mut self) -> io::Result<()> {
        loop {
            self.is_blocked = self.slot.edit_backlog(|backlog| {
                backlog.write(&self.stream, &self.output).map(|()| backlog.size() > 0)
            })?;
            self.output.clear();
            if self.output.capacity() > READ_SIZE {
                self.output = Vec::new();
            }
            if !self.is_blocked {
                return Ok(());
            }
            let mut writable = pin!(timeout(WRITE_TIMEOUT, self.stream.writable()));
            loop {
                tokio::select! {
                    result = &mut writable => break result??,
                    // A task that has ended keeps its memory until it is joined.
                    Some(ended) = self.waiting.next() => {
                        ended?;
                        self.slot.state.forwarded.fetch_sub(1, Relaxed);
                    }
                }
            }
        }
    }
}
