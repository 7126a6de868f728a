//! Pooled, pipelined TCP and TLS connections to one upstream (RFC 7766 section 6.2).

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use socket2::Type;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpSocket;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::pending::{AttemptResult, Fault, Pending, Request};
use super::{Plan, UpstreamAddress};
use crate::metrics::PoolMetrics;

/// Many servers, CoreDNS among them, answer a connection's queries one by one. So queries are spread
/// over this many connections before any has to queue behind another.
const MAX_CONNECTIONS: usize = 8;
const MIN_EXPIRY: Duration = Duration::from_millis(10);

pub(super) struct StreamPool {
    dialer: Arc<Dialer>,
    connections: Mutex<Vec<Arc<Connection>>>,
    metrics: PoolMetrics,
}

struct Dialer {
    upstream: UpstreamAddress,
    tls: Option<TlsConnector>,
    plan: Arc<Plan>,
}

/// The pool holds one reference and each query another. It closes when they have all let go.
struct Connection {
    pending: Arc<Pending>,
    /// Queries queue here while the connection is being made.
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    opened: Instant,
    _task: AbortOnDropHandle<()>,
}

fn load(connection: &Arc<Connection>) -> usize {
    Arc::strong_count(connection) - 1
}

impl StreamPool {
    pub fn new(
        upstream: UpstreamAddress,
        tls: Option<TlsConnector>,
        plan: Arc<Plan>,
        metrics: PoolMetrics,
    ) -> Self {
        Self {
            dialer: Arc::new(Dialer { upstream, tls, plan }),
            connections: Mutex::default(),
            metrics,
        }
    }

    pub async fn exchange(&self, request: Request<'_>) -> AttemptResult {
        loop {
            let connection = self.pick();
            let outcome = connection.exchange(request).await;
            // A server may close a connection that has worked at any time, and that is no failure.
            let was_closed =
                matches!(outcome, Err(Fault::Closed)) && connection.pending.has_answered();
            drop(connection);
            if let Some(allowed) = self.dialer.plan.settings.max_idle_connections {
                let mut idle = 0;
                self.connections.lock().retain(|connection| {
                    idle += usize::from(load(connection) == 0);
                    load(connection) > 0 || idle <= allowed
                });
            }
            if !was_closed {
                return outcome;
            }
        }
    }

    fn pick(&self) -> Arc<Connection> {
        let max_age = self.dialer.plan.settings.max_age;
        let mut connections = self.connections.lock();
        // Silence may mean that the peer has vanished. Such a connection gets no more queries, and
        // ends with those that it has.
        connections.retain(|connection| {
            let is_too_old = max_age.is_some_and(|age| connection.opened.elapsed() >= age);
            !(is_too_old || connection.pending.is_stalled() || connection.pending.is_closed())
        });
        let best = connections.iter().min_by_key(|connection| load(connection));
        if let Some(best) =
            best.filter(|best| load(best) == 0 || connections.len() >= MAX_CONNECTIONS)
        {
            self.metrics.hits.inc();
            return best.clone();
        }
        self.metrics.misses.inc();
        let connection = Arc::new(Connection::open(self.dialer.clone()));
        connections.push(connection.clone());
        connection
    }
}

impl Connection {
    fn open(dialer: Arc<Dialer>) -> Self {
        let (outgoing, queue) = mpsc::unbounded_channel();
        let pending = Arc::new(Pending::default());
        let waiting = pending.clone();
        let task = tokio::spawn(async move {
            match dialer.connect().await {
                Ok(stream) => {
                    relay(stream, queue, &waiting, dialer.plan.settings.expire.max(MIN_EXPIRY))
                        .await;
                    waiting.close(Fault::Closed);
                }
                Err(fault) => waiting.close(fault),
            }
        });
        Self { pending, outgoing, opened: Instant::now(), _task: AbortOnDropHandle::new(task) }
    }

    async fn exchange(&self, request: Request<'_>) -> AttemptResult {
        let (pending_reply, packet) = self.pending.register(request)?;
        // If the task has ended, the wait for the reply tells why.
        let _ = self.outgoing.send(packet);
        pending_reply.reply().await
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Dialer {
    async fn connect(&self) -> Result<Box<dyn Stream>, Fault> {
        let connect = async {
            let socket = self.plan.socket_for(self.upstream.socket, Type::STREAM)?;
            let stream =
                TcpSocket::from_std_stream(socket.into()).connect(self.upstream.socket).await?;
            stream.set_nodelay(true)?;
            let Some(tls) = &self.tls else { return Ok(Box::new(stream) as Box<dyn Stream>) };
            let name = self.plan.settings.tls.server_name.as_ref();
            let name = name.or(self.upstream.server_name.as_ref()).cloned();
            let name = name.unwrap_or(ServerName::from(self.upstream.socket.ip()));
            io::Result::Ok(Box::new(Box::pin(tls.connect(name, stream)).await?))
        };
        Ok(timeout(self.plan.settings.read_timeout, connect)
            .await
            .map_err(|_| Fault::Timeout)??)
    }
}

/// Runs until the peer closes the connection or it has been idle for `expire`.
async fn relay(
    stream: Box<dyn Stream>,
    mut queue: mpsc::UnboundedReceiver<Vec<u8>>,
    pending: &Pending,
    expire: Duration,
) {
    let (reader, mut writer) = tokio::io::split(stream);
    let read = async {
        let mut reader = BufReader::with_capacity(4096, reader);
        while let Ok(length) = reader.read_u16().await {
            let mut packet = vec![0; length.into()];
            if reader.read_exact(&mut packet).await.is_err() {
                break;
            }
            pending.deliver(&packet);
        }
    };
    let write = async {
        let mut packets = Vec::new();
        loop {
            match timeout(expire, queue.recv_many(&mut packets, 64)).await {
                Ok(0) => return,
                Err(_) if pending.close_if_idle() => return,
                Err(_) => continue,
                Ok(_) => {}
            }
            let mut frames = Vec::new();
            for packet in packets.drain(..) {
                frames.extend((packet.len() as u16).to_be_bytes());
                frames.extend(packet);
            }
            // After a failed write, replies may still wait to be read. The reader then sees the end.
            if writer.write_all(&frames).await.is_ok() {
                let _ = writer.flush().await;
            }
        }
    };
    tokio::select! {
        () = read => {}
        () = write => {}
    }
}
