//! A scripted upstream on the test's own runtime, so that the clock cannot jump while a reply is due.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use testbed::dns::{self, Message, RData, Record, ResponseCode, rdata};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{Instant, sleep};

#[derive(Debug, Clone)]
pub struct Asked {
    /// The first label, which is empty for the health check.
    pub label: String,
    pub has_edns: bool,
    pub asks_ad: bool,
    /// Numbered from zero. Absent over UDP.
    pub connection: Option<usize>,
    /// Milliseconds since the peer was made.
    pub at: u128,
}

#[derive(Debug, Clone, Copy)]
pub enum Action {
    /// After this many milliseconds.
    Answer(u64),
    Reply(ResponseCode),
    /// With 3,000 bytes.
    AnswerAtLength,
    Truncate,
    Garble,
    Ignore,
    HangUp,
}

pub struct Peer {
    pub address: SocketAddr,
    script: Box<dyn Fn(&Asked) -> Action + Send + Sync>,
    made: Instant,
    asked: Mutex<Vec<Asked>>,
}

impl Peer {
    /// Its ports refuse until [`Self::listen`].
    pub fn stopped(script: impl Fn(&Asked) -> Action + Send + Sync + 'static) -> Arc<Self> {
        let (address, script) = (testbed::net::unique_address(), Box::new(script));
        Arc::new(Self { address, script, made: Instant::now(), asked: Mutex::default() })
    }

    pub fn start(script: impl Fn(&Asked) -> Action + Send + Sync + 'static) -> Arc<Self> {
        Self::stopped(script).listen()
    }

    pub fn always(action: Action) -> Arc<Self> {
        Self::start(move |_| action)
    }

    pub fn listen(self: Arc<Self>) -> Arc<Self> {
        let socket = std::net::UdpSocket::bind(self.address).unwrap();
        let listener = std::net::TcpListener::bind(self.address).unwrap();
        socket.set_nonblocking(true).and(listener.set_nonblocking(true)).unwrap();
        tokio::spawn(self.clone().serve_udp(Arc::new(UdpSocket::from_std(socket).unwrap())));
        let (peer, listener) = (self.clone(), TcpListener::from_std(listener).unwrap());
        tokio::spawn(async move {
            for number in 0.. {
                let (stream, _) = listener.accept().await.unwrap();
                tokio::spawn(peer.clone().serve_in_turn(stream, number));
            }
        });
        self
    }

    pub fn asked_for(&self, label: &str) -> Vec<Asked> {
        self.asked.lock().iter().filter(|asked| asked.label == label).cloned().collect()
    }

    async fn serve_udp(self: Arc<Self>, socket: Arc<UdpSocket>) {
        let mut packet = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut packet).await {
            let (query, socket) = (dns::decode(&packet[..length]), socket.clone());
            let action = self.choose(&query, None);
            tokio::spawn(async move {
                if let Some(reply) = perform(action, query).await {
                    socket.send_to(&reply, client).await.unwrap();
                }
            });
        }
    }

    async fn serve_in_turn(self: Arc<Self>, mut stream: TcpStream, number: usize) {
        while let Ok(length) = stream.read_u16().await {
            let mut packet = vec![0; length.into()];
            stream.read_exact(&mut packet).await.unwrap();
            let query = dns::decode(&packet);
            let action = self.choose(&query, Some(number));
            if matches!(action, Action::HangUp) {
                return;
            }
            if let Some(reply) = perform(action, query).await {
                let _ = stream.write_all(&dns::frame(&reply)).await;
            }
        }
    }

    fn choose(&self, query: &Message, connection: Option<usize>) -> Action {
        let label = query.queries[0].name.iter().next().unwrap_or_default();
        let asked = Asked {
            label: String::from_utf8_lossy(label).into(),
            has_edns: query.edns.is_some(),
            asks_ad: query.metadata.authentic_data,
            connection,
            at: self.made.elapsed().as_millis(),
        };
        self.asked.lock().push(asked.clone());
        (self.script)(&asked)
    }
}

async fn perform(action: Action, query: Message) -> Option<Vec<u8>> {
    let mut reply = query.into_response();
    reply.metadata.authentic_data = false;
    match action {
        Action::Answer(delay) => sleep(Duration::from_millis(delay)).await,
        Action::Reply(code) => reply.metadata.response_code = code,
        Action::AnswerAtLength => {
            let data = RData::NULL(rdata::NULL::with(vec![0; 3000]));
            reply.add_answer(Record::from_rdata(reply.queries[0].name.clone(), 60, data));
        }
        Action::Truncate => reply.metadata.truncation = true,
        Action::Garble => {
            let mut packet = dns::encode(&reply);
            packet[7] += 1;
            return Some(packet);
        }
        Action::Ignore | Action::HangUp => return None,
    }
    Some(dns::encode(&reply))
}
