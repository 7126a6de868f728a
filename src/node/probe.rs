//! Asks another DNS server whether it knows a zone.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{self, RecordType};
use hickory_proto::serialize::binary::BinDecodable;
use tokio::net::UdpSocket;
use tokio::time::timeout;

use crate::wire::{Name, NameRef};

/// Silence has consequences, so one lost packet must not pass for it.
const ATTEMPTS: usize = 3;
const PATIENCE: Duration = Duration::from_millis(700);

/// What a server says to a query for a zone's SOA record, from the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reply {
    None,
    Failure,
    NoSuchZone,
    Success,
}

impl From<ResponseCode> for Reply {
    fn from(code: ResponseCode) -> Self {
        match code {
            ResponseCode::NoError => Self::Success,
            ResponseCode::NXDomain => Self::NoSuchZone,
            _ => Self::Failure,
        }
    }
}

/// The zone of a cluster's Services, unless its operator chose another.
pub fn usual_cluster_domain() -> Name {
    "cluster.local".parse().expect("a valid name")
}

pub async fn ask(server: SocketAddr, zone: NameRef<'_>) -> Reply {
    for _ in 0..ATTEMPTS {
        if let Ok(Ok(code)) = timeout(PATIENCE, exchange(server, zone)).await {
            return code.into();
        }
    }
    Reply::None
}

async fn exchange(server: SocketAddr, zone: NameRef<'_>) -> io::Result<ResponseCode> {
    let zone = rr::Name::from_bytes(zone.wire()).map_err(io::Error::other)?;
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(zone, RecordType::SOA));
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
