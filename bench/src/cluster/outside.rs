//! The resolver beyond the nodes. A name's first label says what answer it gets.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use testbed::dns::{self, Message, RData, Record, RecordType, ResponseCode, rdata};
use testbed::namespace::add_address;

pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 53);
pub const SLOW_REPLY: Duration = Duration::from_millis(700);
/// The size of a [`Shape::Large`] reply: what one packet holds.
pub const LARGE_REPLY: u16 = 1472;
/// Longer than any cache here keeps an answer or a denial.
const TTL: u32 = 60;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// One IPv4 address.
    Plain,
    /// One address of each family.
    DualStack,
    /// A CNAME for a load balancer's name, which has eight IPv4 addresses.
    Alias,
    /// Plain, but every reply takes [`SLOW_REPLY`].
    Slow,
    /// A TXT record that nearly fills [`LARGE_REPLY`].
    Large,
}

impl Shape {
    const ALL: [Self; 5] = [Self::Plain, Self::DualStack, Self::Alias, Self::Slow, Self::Large];

    fn prefix(self) -> &'static str {
        ["api", "www", "cdn", "slow-", "large-"][self as usize]
    }

    pub fn name(self, index: usize, domain: &str) -> String {
        format!("{}{index}.{domain}", self.prefix())
    }

    /// No packet is ever sent to them.
    pub fn addresses(self) -> Vec<IpAddr> {
        let v4 = |host| IpAddr::from([203, 0, 113, host]);
        match self {
            Self::Plain | Self::Slow => vec![v4(1)],
            Self::DualStack => vec![v4(2), Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2).into()],
            Self::Alias => (10..18).map(v4).collect(),
            Self::Large => Vec::new(),
        }
    }
}

/// It answers for as long as this process lives.
pub fn start_resolver() {
    add_address(&RESOLVER.to_string());
    let listener = TcpListener::bind((RESOLVER, 53)).expect("bind the resolver");
    spawn(move || listener.incoming().flatten().for_each(|it| _ = spawn(|| serve_connection(it))));
    let socket = UdpSocket::bind((RESOLVER, 53)).expect("bind the resolver");
    crate::load::enlarge_queue(&socket);
    let (delay, delayed) = mpsc::channel::<(Instant, Vec<u8>, SocketAddr)>();
    let late = socket.try_clone().expect("copy a socket");
    // A reply that cannot be sent shows as loss at the client.
    spawn(move || {
        for (due, reply, client) in delayed {
            sleep(due - Instant::now());
            let _ = late.send_to(&reply, client);
        }
    });
    spawn(move || {
        let mut packet = [0; 1500];
        while let Ok((length, client)) = socket.recv_from(&mut packet) {
            let Ok(query) = Message::from_vec(&packet[..length]) else { continue };
            let (shape, reply) = resolve(query);
            match shape {
                Some(Shape::Slow) => _ = delay.send((Instant::now() + SLOW_REPLY, reply, client)),
                _ => _ = socket.send_to(&reply, client),
            }
        }
    });
}

fn serve_connection(mut stream: TcpStream) -> io::Result<()> {
    loop {
        let query = Message::from_vec(&dns::read_frame(&mut stream)?).map_err(io::Error::other)?;
        let (shape, reply) = resolve(query);
        if shape == Some(Shape::Slow) {
            sleep(SLOW_REPLY);
        }
        stream.write_all(&dns::frame(&reply))?;
    }
}

fn resolve(query: Message) -> (Option<Shape>, Vec<u8>) {
    let mut reply = query.into_response();
    reply.metadata.recursion_available = true;
    let Some(question) = reply.queries.first().cloned() else {
        return (None, dns::encode(&reply));
    };
    let (mut owner, text) = (question.name().clone(), question.name().to_lowercase().to_ascii());
    let shape = Shape::ALL.into_iter().find(|it| text.starts_with(it.prefix()));
    if shape == Some(Shape::Alias) {
        let target = dns::fqdn("front-0123456789abcdef.balancers.region-1.cloud.example");
        let alias = RData::CNAME(rdata::CNAME(target.clone()));
        reply.add_answer(Record::from_rdata(owner, TTL, alias));
        owner = target;
    }
    let mut data = Vec::from_iter(shape.iter().flat_map(|it| it.addresses()).map(RData::from));
    if shape == Some(Shape::Large) {
        let text =
            rdata::TXT::try_new(std::iter::repeat_n(vec![b'x'; 231], 6)).expect("short strings");
        data.push(RData::TXT(text));
    }
    data.retain(|it| it.record_type() == question.query_type());
    if data.is_empty() {
        let (root, ttl) = (dns::fqdn("."), TTL as i32);
        let soa = rdata::SOA::new(root.clone(), root.clone(), 1, ttl, ttl, ttl, TTL);
        reply.add_authority(Record::from_rdata(root, TTL, RData::SOA(soa)));
    }
    reply.add_answers(data.into_iter().map(|it| Record::from_rdata(owner.clone(), TTL, it)));
    if shape.is_none() && question.query_type() != RecordType::NS {
        reply.metadata.response_code = ResponseCode::NXDomain;
    }
    (shape, dns::encode(&reply))
}
