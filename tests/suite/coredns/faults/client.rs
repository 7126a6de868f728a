//! Stub resolvers: one try, and a second over TCP after a truncated reply.

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use testbed::dns::{self, Message, RData, RecordType, ResponseCode};

/// A little more than glibc's.
const TIMEOUT: Duration = Duration::from_millis(5500);

#[derive(Debug, Clone, Copy)]
pub enum Client {
    Plain,
    Edns,
    Tcp,
    /// With DO and AD, and a size of 4,096.
    Validating,
}

/// A whole answer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Right {
    pub upstream: u8,
    pub records: usize,
    pub was_truncated: bool,
}

impl Client {
    pub const TURNS: [Self; 5] =
        [Self::Plain, Self::Edns, Self::Tcp, Self::Plain, Self::Validating];

    pub fn ask(self, server: SocketAddr, name: &str) -> Result<Right, String> {
        let mut query = dns::query(name, RecordType::A);
        match self {
            Self::Plain | Self::Tcp => {}
            Self::Edns => query = dns::with_edns(query, 1232, false),
            Self::Validating => {
                query = dns::with_edns(query, 4096, true);
                query.metadata.authentic_data = true;
            }
        }
        let mut reply = exchange(server, &query, matches!(self, Self::Tcp))?;
        let was_truncated = reply.metadata.truncation;
        if was_truncated {
            reply = exchange(server, &query, true)?;
        }
        Ok(Right { upstream: source_of(&reply)?, records: reply.answers.len(), was_truncated })
    }
}

fn exchange(server: SocketAddr, query: &Message, over_tcp: bool) -> Result<Message, String> {
    let packet = if over_tcp {
        let mut stream = dns::connect(server);
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream
            .write_all(&dns::frame(&dns::encode(query)))
            .and_then(|()| dns::read_frame(&mut stream))
    } else {
        dns::try_udp(server, &dns::encode(query), TIMEOUT)
    };
    let reply = Message::from_vec(&packet.map_err(|error| format!("no reply: {error}"))?);
    let reply = reply.map_err(|error| format!("a malformed reply: {error}"))?;
    let is_reply = reply.metadata.id == query.metadata.id && reply.queries == query.queries;
    is_reply.then_some(reply).ok_or("a reply to another query".into())
}

/// Each address is 10.UPSTREAM.COUNT.INDEX, so that an answer tells who gave it and whether it is whole.
fn source_of(reply: &Message) -> Result<u8, String> {
    match (reply.metadata.response_code, reply.answers.first().map(|record| &record.data)) {
        (ResponseCode::NoError, Some(RData::A(address)))
            if usize::from(address.octets()[2]) == reply.answers.len() =>
        {
            Ok(address.octets()[1])
        }
        (code, _) => Err(format!("{code:?} with {} records", reply.answers.len())),
    }
}
