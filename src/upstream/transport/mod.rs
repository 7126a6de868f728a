//! UDP, TCP and TLS. Each sends a message once, and says what came of it.

mod connection;
mod stream;
mod tls;
mod udp;
mod waiters;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use socket2::{Domain, Socket, Type};
use stream::StreamPool;
pub use tls::connector;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;
use udp::UdpPool;
pub use udp::send_together;

use super::{Plan, UpstreamAddress};
use crate::metrics::UpstreamMetrics;
use crate::wire::{Form, Protocol, Question, ReplyError, StoredAnswer};

/// Why one attempt failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum AttemptError {
    #[error("i/o timeout")]
    Timeout,
    #[error("{0}")]
    Io(Arc<io::Error>),
    #[error("the connection was closed")]
    Closed,
    /// Closed after the connection has had replies, as when the upstream ends an idle connection.
    #[error("the connection was closed")]
    Expired,
    #[error("too many queries wait for it")]
    Busy,
    #[error(transparent)]
    Reply(#[from] ReplyError),
}

impl From<io::Error> for AttemptError {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

pub(super) type AttemptResult = Result<StoredAnswer, AttemptError>;

/// One message to send.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub question: &'a Arc<Question>,
    pub protocol: Protocol,
    pub form: Form,
    /// How many other queries its client has in flight.
    pub client_load: usize,
    pub wants_new_connection: bool,
}

/// The transport to one upstream.
pub(super) trait Link: Send + Sync {
    fn send<'a>(&'a self, request: Request<'a>, deadline: Instant) -> BoxFuture<'a, AttemptResult>;

    /// Tells the link how many upstreams share the connection limit of its `forward`.
    fn share_among(&self, _upstreams: usize) {}
}

/// Makes an upstream's link.
pub(super) type Dial =
    Box<dyn Fn(&UpstreamAddress, &Arc<Plan>, &UpstreamMetrics) -> Box<dyn Link> + Send + Sync>;

pub(super) fn over_sockets(tls: Option<TlsConnector>) -> Dial {
    Box::new(move |address, plan, metrics| {
        let (tls, stream) =
            (tls.clone().filter(|_| address.tls), if address.tls { "tcp-tls" } else { "tcp" });
        Box::new(Sockets {
            udp: UdpPool::new(address.socket, plan.clone(), metrics.pool("udp")),
            stream: StreamPool::new(address.clone(), tls, plan.clone(), metrics.pool(stream)),
        })
    })
}

struct Sockets {
    udp: UdpPool,
    stream: StreamPool,
}

impl Link for Sockets {
    fn send<'a>(&'a self, request: Request<'a>, deadline: Instant) -> BoxFuture<'a, AttemptResult> {
        match request.protocol {
            Protocol::Tcp => Box::pin(self.stream.exchange(request, deadline)),
            Protocol::Udp => Box::pin(async move {
                timeout_at(deadline, self.udp.exchange(request))
                    .await
                    .unwrap_or(Err(AttemptError::Timeout))
            }),
        }
    }

    fn share_among(&self, upstreams: usize) {
        self.stream.set_upstream_count(upstreams);
    }
}

/// A socket that is yet to be connected to `upstream`.
fn socket_for(plan: &Plan, upstream: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(upstream), kind.nonblocking(), None)?;
    if let Some(source) = plan.settings.source_address {
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    Ok(socket)
}
