//! An upstream that follows a script, for faults that a real server will not produce.

use std::io::Write;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use crate::dns::{self, Message, RData, Record, ResponseCode, rdata};
use crate::net::unique_address;
use crate::wait::{PATIENCE, wait_for};

/// One query that the upstream received. It may be kept and answered later, or never.
#[derive(Clone)]
pub struct Exchange {
    pub query: Message,
    pub peer: SocketAddr,
    link: Link,
}

#[derive(Clone)]
enum Link {
    Udp(Arc<UdpSocket>),
    Tcp(Arc<TcpStream>),
}

impl Exchange {
    /// The question's name, with its trailing dot.
    pub fn name(&self) -> String {
        self.query.queries[0].name.to_ascii()
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self.link, Link::Tcp(_))
    }

    /// An empty reply to fill in.
    pub fn reply(&self, code: ResponseCode) -> Message {
        let mut reply = self.query.clone().into_response();
        reply.metadata.response_code = code;
        reply.metadata.recursion_available = true;
        reply.metadata.authentic_data = false;
        reply
    }

    pub fn address_reply(&self, address: Ipv4Addr, ttl: u32) -> Message {
        let mut reply = self.reply(ResponseCode::NoError);
        let name = self.query.queries[0].name.clone();
        reply.add_answer(Record::from_rdata(name, ttl, RData::A(rdata::A(address))));
        reply
    }

    pub fn send(&self, reply: &Message) {
        self.send_bytes(&dns::encode(reply));
    }

    /// Over TCP the connection's later queries wait, as they do at CoreDNS.
    pub fn send_after(&self, delay: Duration, reply: Message) {
        let exchange = self.clone();
        let send = move || {
            thread::sleep(delay);
            exchange.send(&reply);
        };
        if self.is_tcp() { send() } else { drop(thread::spawn(send)) }
    }

    pub fn send_bytes(&self, packet: &[u8]) {
        // The asker may have given up, which is no fault of the script.
        let _ = match &self.link {
            Link::Udp(socket) => socket.send_to(packet, self.peer).map(drop),
            Link::Tcp(stream) => (&**stream).write_all(&dns::frame(packet)),
        };
    }

    pub fn hang_up(&self) {
        if let Link::Tcp(stream) = &self.link {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

type Script = Arc<dyn Fn(&Exchange) + Send + Sync>;

struct Shared {
    script: Mutex<Script>,
    received: Mutex<Vec<Exchange>>,
    connections: Mutex<Vec<Weak<TcpStream>>>,
    stopped: AtomicBool,
}

impl Shared {
    fn handle(&self, packet: &[u8], peer: SocketAddr, link: Link) {
        let Ok(query) = Message::from_vec(packet) else { return };
        let exchange = Exchange { query, peer, link };
        self.received.lock().unwrap().push(exchange.clone());
        let script = self.script.lock().unwrap().clone();
        script(&exchange);
    }
}

/// Listens on UDP and TCP until it is dropped, which also closes its connections.
pub struct Scripted {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

impl Scripted {
    pub fn start(script: impl Fn(&Exchange) + Send + Sync + 'static) -> Self {
        Self::start_at(unique_address(), script)
    }

    /// Answers every query with one address.
    pub fn constant(address: Ipv4Addr) -> Self {
        Self::start(move |exchange| exchange.send(&exchange.address_reply(address, 60)))
    }

    pub fn silent() -> Self {
        Self::start(|_| {})
    }

    pub fn start_at(
        address: SocketAddr,
        script: impl Fn(&Exchange) + Send + Sync + 'static,
    ) -> Self {
        let upstream = Self::without_tcp(address, script);
        let listener = wait_for("a TCP port", PATIENCE, || TcpListener::bind(address).ok());
        rustix::net::listen(&listener, 1024).expect("lengthen the queue");
        let shared = upstream.shared.clone();
        thread::spawn(move || serve_tcp(&listener, &shared));
        upstream
    }

    /// Its TCP port refuses connections.
    pub fn without_tcp(
        address: SocketAddr,
        script: impl Fn(&Exchange) + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            script: Mutex::new(Arc::new(script)),
            received: Mutex::default(),
            connections: Mutex::default(),
            stopped: AtomicBool::new(false),
        });
        // One that was dropped just now may still hold the address.
        let socket = Arc::new(wait_for("a UDP port", PATIENCE, || UdpSocket::bind(address).ok()));
        let for_udp = shared.clone();
        thread::spawn(move || serve_udp(&socket, &for_udp));
        Self { address, shared }
    }

    pub fn set_script(&self, script: impl Fn(&Exchange) + Send + Sync + 'static) {
        *self.shared.script.lock().unwrap() = Arc::new(script);
    }

    pub fn received(&self) -> Vec<Exchange> {
        self.shared.received.lock().unwrap().clone()
    }

    /// Lets go of the queries so far, and so of the connections that they hold open.
    pub fn forget(&self) {
        self.shared.received.lock().unwrap().clear();
    }

    /// The queries so far for one name, given with its trailing dot.
    pub fn received_for(&self, name: &str) -> Vec<Exchange> {
        let received = self.shared.received.lock().unwrap();
        received.iter().filter(|exchange| exchange.name() == name).cloned().collect()
    }
}

impl Drop for Scripted {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        self.forget();
        for stream in self.shared.connections.lock().unwrap().iter().filter_map(Weak::upgrade) {
            let _ = stream.shutdown(Shutdown::Both);
        }
        // Wake both threads so that they see the flag. A packet rule of the test may drop the connection.
        let _ = TcpStream::connect_timeout(&self.address, Duration::from_secs(1));
        let _ = dns::udp_socket(self.address, PATIENCE).and_then(|socket| socket.send(&[]));
    }
}

fn serve_udp(socket: &Arc<UdpSocket>, shared: &Shared) {
    let mut buffer = [0; 4096];
    while let Ok((length, peer)) = socket.recv_from(&mut buffer)
        && !shared.stopped.load(Ordering::SeqCst)
    {
        shared.handle(&buffer[..length], peer, Link::Udp(socket.clone()));
    }
}

fn serve_tcp(listener: &TcpListener, shared: &Arc<Shared>) {
    while let Ok((stream, peer)) = listener.accept()
        && !shared.stopped.load(Ordering::SeqCst)
    {
        let (stream, shared) = (Arc::new(stream), shared.clone());
        shared.connections.lock().unwrap().push(Arc::downgrade(&stream));
        thread::spawn(move || {
            while let Ok(packet) = dns::read_frame(&mut &*stream) {
                shared.handle(&packet, peer, Link::Tcp(stream.clone()));
            }
        });
    }
}
