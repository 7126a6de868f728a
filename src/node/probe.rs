//! Asks another DNS server whether it knows a zone.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Message, OpCode, Query, ResponseCode};
use hickory_proto::rr::{self, RecordType};
use hickory_proto::serialize::binary::BinDecodable;
use tokio::net::UdpSocket;
use tokio::time::timeout;

use crate::cluster::cluster_domain;
use crate::wire::NameRef;

/// Silence has consequences, so one lost packet must not pass for it.
const ATTEMPTS: usize = 3;
const TIMEOUT: Duration = Duration::from_millis(700);

/// What a server says to a query for a zone's SOA record, from the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProbeReply {
    None,
    Failure,
    Refusal,
    NoSuchZone,
    Success,
}

impl From<ResponseCode> for ProbeReply {
    fn from(code: ResponseCode) -> Self {
        match code {
            ResponseCode::NoError => Self::Success,
            ResponseCode::NXDomain => Self::NoSuchZone,
            ResponseCode::Refused => Self::Refusal,
            _ => Self::Failure,
        }
    }
}

/// What a cluster's DNS says of the cluster's domain. It is silent only if the server is.
pub async fn ask_cluster_dns(server: SocketAddr) -> ProbeReply {
    // If we have the domain wrong, the server may wait for its own upstream. It rejects a STATUS
    // query by itself, so that shows whether it is alive.
    let domain = cluster_domain();
    let status = ask_with(server, domain.view(), OpCode::Status);
    let (reply, sign_of_life) = tokio::join!(ask(server, domain.view()), status);
    reply.max(sign_of_life.min(ProbeReply::Failure))
}

pub async fn ask(server: SocketAddr, zone: NameRef<'_>) -> ProbeReply {
    ask_with(server, zone, OpCode::Query).await
}

async fn ask_with(server: SocketAddr, zone: NameRef<'_>, opcode: OpCode) -> ProbeReply {
    for _ in 0..ATTEMPTS {
        if let Ok(Ok(code)) = timeout(TIMEOUT, exchange(server, zone, opcode)).await {
            return code.into();
        }
    }
    ProbeReply::None
}

async fn exchange(
    server: SocketAddr,
    zone: NameRef<'_>,
    opcode: OpCode,
) -> io::Result<ResponseCode> {
    let zone = rr::Name::from_bytes(zone.wire()).map_err(io::Error::other)?;
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(zone, RecordType::SOA));
    query.metadata.op_code = opcode;
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&query.to_vec().map_err(io::Error::other)?).await?;
    let mut buffer = [0; 512];
    loop {
        let length = socket.recv(&mut buffer).await?;
        if let Ok(reply) = Message::from_vec(&buffer[..length])
            && reply.metadata.id == query.metadata.id
        {
            return Ok(reply.metadata.response_code);
        }
    }
}
