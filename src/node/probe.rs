//! The node's own queries to another DNS server: whether it is alive, and whether it knows a name.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::time::timeout;

use crate::cluster::cluster_domain;
use crate::wire::{
    Form, MIN_DATAGRAM, NameRef, Question, Rcode, ReplyError, StoredAnswer, Written, parse_reply,
};

/// Callers act on silence, so one lost packet must not look like it.
const ATTEMPTS: usize = 3;
const TIMEOUT: Duration = Duration::from_millis(700);
/// Opcodes, as they sit in the first byte of the flags.
const QUERY_OPCODE: u8 = 0;
const STATUS_OPCODE: u8 = 2 << 3;

/// What a server says to a query for a zone's SOA record, from the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProbeReply {
    None,
    Failure,
    Refusal,
    NoSuchZone,
    Success,
}

impl From<Rcode> for ProbeReply {
    fn from(code: Rcode) -> Self {
        match code {
            Rcode::NOERROR => Self::Success,
            Rcode::NXDOMAIN => Self::NoSuchZone,
            Rcode::REFUSED => Self::Refusal,
            _ => Self::Failure,
        }
    }
}

/// What a cluster's DNS says of the cluster's domain. It is silent only if the server is.
pub async fn ask_cluster_dns(server: SocketAddr) -> ProbeReply {
    // If the cluster's domain is set wrong, the server may wait for its own upstream. It rejects a STATUS query by
    // itself, so that shows whether it is alive.
    let domain = cluster_domain();
    let status = ask_with(server, domain.view(), STATUS_OPCODE);
    let (reply, sign_of_life) = tokio::join!(ask_with(server, domain.view(), QUERY_OPCODE), status);
    reply.max(sign_of_life.min(ProbeReply::Failure))
}

/// Asks for a zone's SOA record, with as many attempts as fit into `limit`.
pub async fn ask(server: SocketAddr, zone: NameRef<'_>, limit: Duration) -> ProbeReply {
    timeout(limit, ask_with(server, zone, QUERY_OPCODE)).await.unwrap_or(ProbeReply::None)
}

async fn ask_with(server: SocketAddr, zone: NameRef<'_>, opcode: u8) -> ProbeReply {
    let question = Question::soa_probe(zone.to_name());
    for _ in 0..ATTEMPTS {
        let mut query = question.encode(rand::random(), Form::BARE);
        query[2] |= opcode;
        if let Ok(Ok(written)) = timeout(TIMEOUT, exchange(server, &query, Written::of)).await {
            return written.rcode.into();
        }
    }
    ProbeReply::None
}

/// One attempt. Silence for `limit` gives `TimedOut`.
pub async fn look_up(
    server: SocketAddr,
    question: &Question,
    limit: Duration,
) -> io::Result<StoredAnswer> {
    let query = question.encode(rand::random(), Form::BARE);
    let read = |reply: &[u8]| match parse_reply(reply, question, false) {
        Err(ReplyError::Mismatch) => None,
        result => Some(result),
    };
    timeout(limit, exchange(server, &query, read)).await??.map_err(io::Error::other)
}

/// Waits for a reply that `read` accepts.
async fn exchange<T>(
    server: SocketAddr,
    query: &[u8],
    read: impl Fn(&[u8]) -> Option<T>,
) -> io::Result<T> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut buffer = [0; MIN_DATAGRAM as usize];
    loop {
        let length = socket.recv(&mut buffer).await?;
        let reply = &buffer[..length];
        if let Some(value) = reply.starts_with(&query[..2]).then(|| read(reply)).flatten() {
            return Ok(value);
        }
    }
}
