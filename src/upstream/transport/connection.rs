//! One TCP or TLS connection to an upstream.

use std::io;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::pki_types::ServerName;
use socket2::Type;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpSocket;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::waiters::Waiters;
use super::{AttemptError, AttemptResult, Plan, Request, UpstreamAddress, socket_for};
use crate::wire::MAX_DATAGRAM;

const MIN_EXPIRY: Duration = Duration::from_millis(10);
/// Most replies fit, and a thousand connections may be open.
const READ_SIZE: usize = 256;
/// Bounds the memory for one upstream's replies that are larger than a datagram, from their first byte until their
/// queries take them. Further replies wait in the socket buffer.
const MAX_LARGE_BYTES: usize = 256 << 10;

/// What all connections to one upstream share.
pub(super) struct StreamDialer {
    upstream: UpstreamAddress,
    tls: Option<TlsConnector>,
    pub plan: Arc<Plan>,
    large_bytes: Arc<Semaphore>,
}

/// A connection and the task that runs it. It closes when dropped.
pub(super) struct Connection {
    pub waiters: Arc<Waiters>,
    pub opened: Instant,
    connected: Arc<OnceLock<Instant>>,
    /// Queries queue here while the connection is being made.
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    _task: AbortOnDropHandle<()>,
}

impl Connection {
    pub fn open(dialer: Arc<StreamDialer>) -> Self {
        let (outgoing, queue) = mpsc::unbounded_channel();
        let waiters = Arc::new(Waiters::default());
        let connected = Arc::new(OnceLock::new());
        let (waiting, connected_at) = (waiters.clone(), connected.clone());
        let task = tokio::spawn(async move {
            match dialer.connect().await {
                Ok(stream) => {
                    connected_at.get_or_init(Instant::now);
                    relay(stream, queue, &waiting, &dialer).await;
                    waiting.close(AttemptError::Closed);
                }
                Err(fault) => waiting.close(fault),
            }
        });
        let (opened, _task) = (Instant::now(), AbortOnDropHandle::new(task));
        Self { waiters, opened, connected, outgoing, _task }
    }

    /// The time that a handshake took is added to `deadline`, as in CoreDNS.
    pub async fn exchange(&self, request: Request<'_>, deadline: Instant) -> AttemptResult {
        let start = Instant::now();
        let (pending_reply, packet) = self.waiters.register(request)?;
        // If the task has ended, the wait for the reply tells why.
        let _ = self.outgoing.send(packet);
        let mut reply = pin!(pending_reply.reply());
        if let Ok(outcome) = timeout_at(deadline, &mut reply).await {
            return outcome;
        }
        let handshake = self.connected.get().map_or(Duration::ZERO, |at| *at - start);
        timeout_at(deadline + handshake, reply).await.unwrap_or(Err(AttemptError::Timeout))
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl StreamDialer {
    pub fn new(upstream: UpstreamAddress, tls: Option<TlsConnector>, plan: Arc<Plan>) -> Self {
        Self { upstream, tls, plan, large_bytes: Arc::new(Semaphore::new(MAX_LARGE_BYTES)) }
    }

    async fn connect(&self) -> Result<Box<dyn Stream>, AttemptError> {
        let connect = async {
            let socket = socket_for(&self.plan, self.upstream.socket, Type::STREAM)?;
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
            .map_err(|_| AttemptError::Timeout)??)
    }
}

/// Runs until the peer closes the connection or it has been idle for `expire`.
async fn relay(
    stream: Box<dyn Stream>,
    mut queue: mpsc::UnboundedReceiver<Vec<u8>>,
    waiters: &Waiters,
    dialer: &StreamDialer,
) {
    let expire = dialer.plan.settings.expire.max(MIN_EXPIRY);
    let (reader, mut writer) = tokio::io::split(stream);
    let read = async {
        let mut reader = BufReader::with_capacity(READ_SIZE, reader);
        while let Ok(length) = reader.read_u16().await {
            let room = match usize::from(length) > MAX_DATAGRAM {
                true => dialer.large_bytes.clone().acquire_many_owned(length.into()).await.ok(),
                false => None,
            };
            let mut packet = vec![0; length.into()];
            if reader.read_exact(&mut packet).await.is_err() {
                break;
            }
            waiters.deliver(&packet, room);
        }
    };
    let write = async {
        let (mut packets, mut last_use) = (Vec::<Vec<u8>>::new(), Instant::now());
        // The timer is reset only when it fires, which spares each query a timer update.
        let mut expiry = pin!(sleep_until(last_use + expire));
        loop {
            tokio::select! {
                biased;
                count = queue.recv_many(&mut packets, 64) => if count == 0 { return },
                () = &mut expiry => {
                    if last_use.elapsed() >= expire {
                        if waiters.close_if_idle() {
                            return;
                        }
                        last_use = Instant::now();
                    }
                    expiry.as_mut().reset(last_use + expire);
                    continue;
                }
            }
            last_use = Instant::now();
            let mut frames = Vec::with_capacity(packets.iter().map(|it| 2 + it.len()).sum());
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
