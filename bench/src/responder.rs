//! Servers that do next to nothing: the echo server and the relay, which are the limits, and the upstream.

use std::io::{BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, set_ip_mtu_discover};

use crate::question::{
    A, DEAD_ZONE, HEADER, NOERROR, NXDOMAIN, address, append, index_of, name_length,
};
use crate::sys::{Batch, Buffer};

/// An A record of the question's name with a TTL of an hour, up to its address.
const ADDRESS_RECORD: &[u8] = b"\xc0\x0c\0\x01\0\x01\0\0\x0e\x10\0\x04";
const ROOT_SOA: &[u8] = b"\0\0\x06\0\x01\0\0\x0e\x10\0\x16\0\0\
    \0\0\0\x01\0\0\x0e\x10\0\0\x0e\x10\0\0\x0e\x10\0\0\x0e\x10";
const NAMESPACE: &[u8] = b"\x07default\x03svc\x07cluster\x05local\0";
const OPT: &[u8] = b"\0\0\x29\x04\xd0\0\0\0\0\0\0";
/// Longer packets leave no room for the answer, and no client here sends them.
const LONGEST_QUERY: usize = 400;

fn serve(socket: &UdpSocket, mut answer: impl FnMut(&mut Buffer, usize) -> usize) -> ! {
    let mut batch = Batch::new();
    loop {
        if batch.receive(socket).is_ok() {
            batch.rewrite(|packet, length| answer(packet, length.min(LONGEST_QUERY)));
            batch.drop_empty();
            // A reply that cannot be sent shows as loss at the client.
            let _ = batch.reply(socket);
        }
    }
}

/// Sends each query back with three constant records behind it, without reading it.
pub fn echo(listen: SocketAddr) -> ! {
    let records = [0, 1, 2].map(|nth| [ADDRESS_RECORD, &address(0, nth).octets()].concat());
    let records = records.concat();
    let socket = UdpSocket::bind(listen).expect("bind the echo server");
    // As sidecar-dns does. It saves choosing an ID for each packet.
    set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO).expect("forbid fragments");
    serve(&socket, |packet, length| {
        packet[2] |= 0x84;
        packet[7] = 3;
        append(packet, length, &[&records])
    })
}

/// Passes each query to `upstream` and each reply back, in batches, on one thread and one upstream socket.
/// It reads only the ID, which it swaps for one that leads back to the client.
pub fn relay(listen: SocketAddr, upstream: SocketAddr) -> ! {
    let front = UdpSocket::bind(listen).expect("bind the relay");
    let back = UdpSocket::bind((listen.ip(), 0)).expect("bind the relay");
    back.connect(upstream).expect("connect the relay");
    for socket in [&front, &back] {
        set_ip_mtu_discover(socket, Ipv4PathMtuDiscovery::DO).expect("forbid fragments");
        crate::load::enlarge_queue(socket);
    }
    let (mut batch, mut clients, mut next_id) = (Batch::new(), vec![None; 1 << 16], 0_u16);
    loop {
        let mut sockets = [&front, &back].map(|socket| PollFd::new(socket, PollFlags::IN));
        // Any failure shows as loss at the client.
        let _ = poll(&mut sockets, None);
        let [has_queries, has_replies] = sockets.map(|it| it.revents().contains(PollFlags::IN));
        if has_queries && batch.receive(&front).is_ok() {
            batch.readdress(|packet, client| {
                next_id = next_id.wrapping_add(1);
                clients[usize::from(next_id)] = Some((*client, [packet[0], packet[1]]));
                packet[..2].copy_from_slice(&next_id.to_be_bytes());
            });
            let _ = batch.send_each(&back, false);
        }
        if has_replies && batch.receive(&back).is_ok() {
            batch.readdress(|packet, peer| {
                let id = u16::from_be_bytes([packet[0], packet[1]]);
                (*peer, [packet[0], packet[1]]) = clients[usize::from(id)].expect("a known ID");
            });
            let _ = batch.reply(&front);
        }
    }
}

/// A thread that answers over UDP, for as long as this process lives.
pub struct Upstream {
    pub address: SocketAddr,
    queries: Arc<AtomicU64>,
    cluster_queries: Arc<AtomicU64>,
}

impl Upstream {
    pub fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").expect("bind the upstream");
        crate::load::enlarge_queue(&socket);
        let address = socket.local_addr().expect("a bound socket");
        let (queries, cluster_queries) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
        let (counter, cluster_counter) = (queries.clone(), cluster_queries.clone());
        thread::spawn(move || {
            serve(&socket, |packet, length| {
                counter.fetch_add(1, Ordering::Relaxed);
                resolve(packet, length, &cluster_counter).unwrap_or(0)
            })
        });
        Self { address, queries, cluster_queries }
    }

    /// Also answers on TCP, and gives the address. Like CoreDNS, it takes a connection's queries one by one.
    pub fn listen_on_tcp(&self) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").expect("bind the upstream");
        rustix::net::listen(&listener, 1024).expect("lengthen the backlog");
        let address = listener.local_addr().expect("a bound socket");
        let counters = [self.queries.clone(), self.cluster_queries.clone()];
        thread::spawn(move || {
            for (stream, counters) in listener.incoming().flatten().zip(std::iter::repeat(counters))
            {
                thread::spawn(move || serve_connection(&stream, &counters[0], &counters[1]));
            }
        });
        address
    }

    pub fn queries(&self) -> u64 {
        self.queries.load(Ordering::Relaxed)
    }

    /// Those under `cluster.local`.
    pub fn cluster_queries(&self) -> u64 {
        self.cluster_queries.load(Ordering::Relaxed)
    }
}

fn serve_connection(
    mut stream: &TcpStream,
    queries: &AtomicU64,
    cluster_queries: &AtomicU64,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let (mut reader, mut prefix, mut packet) =
        (BufReader::new(stream), [0; 2], [0; size_of::<Buffer>()]);
    loop {
        reader.read_exact(&mut prefix).ok()?;
        let length = usize::from(u16::from_be_bytes(prefix));
        reader.read_exact(packet[..LONGEST_QUERY].get_mut(..length)?).ok()?;
        queries.fetch_add(1, Ordering::Relaxed);
        let length = resolve(&mut packet, length, cluster_queries)?;
        stream.write_all(&[&(length as u16).to_be_bytes(), &packet[..length]].concat()).ok()?;
    }
}

/// The cluster has one empty namespace, local names have three addresses, and the rest has no data.
fn resolve(packet: &mut Buffer, length: usize, cluster_queries: &AtomicU64) -> Option<usize> {
    let question = packet.get(HEADER..length)?;
    let (name, rest) = question.split_at_checked(name_length(question)?)?;
    if name.ends_with(DEAD_ZONE) {
        return None;
    }
    let wants_address = rest.get(..4)?.starts_with(&A.to_be_bytes());
    let is_in_cluster = name.ends_with(b"\x07cluster\x05local\0");
    if is_in_cluster {
        cluster_queries.fetch_add(1, Ordering::Relaxed);
    }
    let exists = !is_in_cluster || NAMESPACE.ends_with(name);
    let index = index_of(name).filter(|_| exists && wants_address);
    let mut end = HEADER + name.len() + 4;
    let has_edns = packet[11] > 0;

    packet[2] |= 0x80;
    packet[3] = 0x80 | if exists { NOERROR } else { NXDOMAIN };
    packet[6..HEADER].fill(0);
    if let Some(index) = index {
        packet[7] = 3;
        for nth in 0..3 {
            end = append(packet, end, &[ADDRESS_RECORD, &address(index, nth).octets()]);
        }
    } else {
        packet[9] = 1;
        end = append(packet, end, &[ROOT_SOA]);
    }
    if has_edns {
        packet[11] = 1;
        end = append(packet, end, &[OPT]);
    }
    Some(end)
}

#[cfg(test)]
mod tests {
    use testbed::dns::{self, RecordType, ResponseCode};

    use super::*;

    #[test]
    fn the_upstream_answers_any_question_with_a_well_formed_reply() {
        let upstream = Upstream::start();
        for (name, record_type, code, answers) in [
            ("api-00000001.x.example", RecordType::A, ResponseCode::NoError, 3),
            ("api-00000001.x.example", RecordType::AAAA, ResponseCode::NoError, 0),
            ("api-00000001.svc.cluster.local", RecordType::A, ResponseCode::NXDomain, 0),
            (".", RecordType::NS, ResponseCode::NoError, 0),
            ("123.456", RecordType::HINFO, ResponseCode::NoError, 0),
        ] {
            let query = dns::with_edns(dns::query(name, record_type), 1232, false);
            let reply = dns::udp(upstream.address, &query);
            assert_eq!((reply.metadata.response_code, reply.answers.len()), (code, answers));
            assert_eq!(reply.authorities.len(), usize::from(answers == 0), "{name}");
            assert!(reply.edns.is_some());
        }
    }
}
