//! A blocking DNS client on hickory-proto, which shares no code with the server's own wire format.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

pub use hickory_proto::op::{Edns, Message, OpCode, Query, ResponseCode};
pub use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType, rdata};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::net::uninterrupted;
use crate::wait::PATIENCE;

/// A recursive query without EDNS. The name's letter case is kept.
pub fn query(name: &str, record_type: RecordType) -> Message {
    let mut message = Message::query();
    message.metadata.recursion_desired = true;
    message.add_query(Query::query(fqdn(name), record_type));
    message
}

pub fn with_edns(mut message: Message, size: u16, dnssec_ok: bool) -> Message {
    let mut edns = Edns::new();
    edns.set_max_payload(size).set_dnssec_ok(dnssec_ok);
    message.set_edns(edns);
    message
}

pub fn fqdn(name: &str) -> Name {
    let mut name = Name::from_ascii(name).expect("a valid name");
    name.set_fqdn(true);
    name
}

pub fn encode(message: &Message) -> Vec<u8> {
    message.to_vec().expect("encode a message")
}

#[track_caller]
pub fn decode(bytes: &[u8]) -> Message {
    Message::from_vec(bytes).expect("a well-formed message")
}

/// A socket that talks to `server` alone.
pub fn udp_socket(server: SocketAddr, timeout: Duration) -> io::Result<UdpSocket> {
    let any: IpAddr = match server {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    udp_socket_from(any, server, timeout)
}

/// Another loopback address makes another client.
pub fn udp_socket_from(
    client: IpAddr,
    server: SocketAddr,
    timeout: Duration,
) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((client, 0))?;
    socket.connect(server)?;
    socket.set_read_timeout(Some(timeout))?;
    Ok(socket)
}

pub fn receive(socket: &UdpSocket) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; 65_535];
    let length = uninterrupted(|| socket.recv(&mut buffer))?;
    buffer.truncate(length);
    Ok(buffer)
}

pub fn try_udp(server: SocketAddr, packet: &[u8], timeout: Duration) -> io::Result<Vec<u8>> {
    let socket = udp_socket(server, timeout)?;
    socket.send(packet)?;
    receive(&socket)
}

/// One try, with no retransmission to hide a lost query.
#[track_caller]
pub fn udp(server: SocketAddr, query: &Message) -> Message {
    let reply = decode(&try_udp(server, &encode(query), PATIENCE).expect("a reply over UDP"));
    assert_eq!(reply.metadata.id, query.metadata.id);
    reply
}

#[track_caller]
pub fn tcp(server: SocketAddr, query: &Message) -> Message {
    let mut stream = connect(server);
    stream.write_all(&frame(&encode(query))).expect("send over TCP");
    let reply = decode(&read_frame(&mut stream).expect("a reply over TCP"));
    assert_eq!(reply.metadata.id, query.metadata.id);
    reply
}

#[track_caller]
pub fn connect(server: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(server).expect("connect over TCP");
    stream.set_read_timeout(Some(PATIENCE)).expect("set a timeout");
    stream
}

#[track_caller]
pub fn connect_from(client: IpAddr, server: SocketAddr) -> TcpStream {
    let family = if client.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let stream = TcpStream::from(socket.expect("open a socket"));
    net::bind(&stream, &SocketAddr::new(client, 0)).expect("bind a socket");
    net::connect(&stream, &server).expect("connect over TCP");
    stream.set_read_timeout(Some(PATIENCE)).expect("set a timeout");
    stream
}

pub fn frame(packet: &[u8]) -> Vec<u8> {
    [&(packet.len() as u16).to_be_bytes(), packet].concat()
}

/// A query for the name's IPv4 addresses, as it goes over TCP.
pub fn framed(name: &str) -> Vec<u8> {
    frame(&encode(&query(name, RecordType::A)))
}

pub fn read_frame(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut packet = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut packet)?;
    Ok(packet)
}

/// The answer section's data as text, sorted.
pub fn answers(reply: &Message) -> Vec<String> {
    let mut data: Vec<_> = reply.answers.iter().map(|record| record.data.to_string()).collect();
    data.sort();
    data
}

/// Whether anything replies at `server`. A CHAOS query makes no server ask another.
pub fn is_answering(server: SocketAddr) -> bool {
    let mut probe = query("version.bind", RecordType::TXT);
    probe.queries[0].set_query_class(DNSClass::CH);
    try_udp(server, &encode(&probe), Duration::from_millis(200)).is_ok()
}

#[cfg(test)]
mod tests {
    use std::{fs, process, thread};

    use super::*;
    use crate::process::{command, run};
    use crate::wait::wait_until;

    #[test]
    fn a_signal_does_not_end_the_wait_for_a_reply() {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        let client = udp_socket(server.local_addr().unwrap(), PATIENCE).unwrap();
        let own = std::path::Path::new("/proc").join(fs::read_link("/proc/thread-self").unwrap());
        thread::scope(|threads| {
            threads.spawn(|| {
                let has_state = || fs::read_to_string(own.join("status")).unwrap();
                wait_until("the wait to begin", || has_state().contains("S (sleeping)"));
                // A stop interrupts it, and needs no handler.
                let script =
                    "kill -STOP $0; until grep -q stopped $1/status; do :; done; kill -CONT $0";
                run(command("sh").args(["-c", script, &process::id().to_string()]).arg(&own));
                server.send_to(b"reply", client.local_addr().unwrap()).unwrap();
            });
            assert_eq!(receive(&client).unwrap(), b"reply");
        });
    }
}
