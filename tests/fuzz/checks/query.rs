//! A packet from a client: the fast parser against hickory, and both paths through the router.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Arc;
use std::time::Instant;

use hickory_proto::op::{Message, MessageType, OpCode};
use sidecar_dns::internals::{
    Arrival, Form, HEADER_SIZE, Lookup, MAX_DATAGRAM, Outcome, Pipeline, Pool, Protocol, Query,
    Question, Rcode, Router,
};
use tokio::runtime::{Builder, Runtime};

use super::message::{self, canonical};

/// A router with no listener. Its runtime is never run, so nothing is ever sent.
pub struct Server {
    router: Arc<Router>,
    _upstream: UdpSocket,
    _runtime: Runtime,
}

#[derive(Debug, PartialEq)]
pub enum Handled {
    Reply(Vec<u8>),
    Forwarded,
    Silence,
}

impl Default for Server {
    fn default() -> Self {
        let upstream = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let crowd: String = (1..100).map(|host| format!("192.0.2.{host} many.test\n")).collect();
        let config = super::config(&format!(
            "test in-addr.arpa ip6.arpa {{
                hosts /dev/null {{
                    reload 0
                    192.0.2.1 a.test *.w.test x.y.z.test
                    2001:db8::1 a.test
                    {crowd}
                }}
                prometheus
            }}
            a b {{
                acl {{
                    block type MX
                    filter type TXT
                }}
                cache
                forward a {}
                prometheus
            }}",
            upstream.local_addr().unwrap()
        ));
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let mut pool = Pool::new(Arc::new(|_| Vec::new()));
        let pipeline =
            Pipeline::start(&config, &mut pool, &Pipeline::default(), runtime.handle()).unwrap();
        Self { router: pipeline.routers[0].clone(), _upstream: upstream, _runtime: runtime }
    }
}

type Path = fn(&Router, &[u8], &Arrival, &mut Vec<u8>) -> Outcome;

impl Server {
    /// Gives what became of the packet over UDP.
    pub fn check(&self, packet: &[u8]) -> Handled {
        let query = Query::parse(packet);
        if let Some(query) = &query {
            agrees_with_hickory(query);
            can_be_forwarded(query);
        }
        // To us an option is opaque, where hickory looks inside some.
        let paths_agree = query.is_none() || Message::from_vec(packet).is_ok();
        let [_, over_udp] = [Protocol::Tcp, Protocol::Udp].map(|protocol| {
            let handled = self.handle(Router::handle, packet, protocol);
            let generally = self.handle(Router::handle_unusual, packet, protocol);
            if paths_agree {
                assert_eq!(handled, generally, "the two paths differ");
            }
            handled
        });
        over_udp
    }

    fn handle(&self, path: Path, packet: &[u8], protocol: Protocol) -> Handled {
        let client = (Ipv4Addr::LOCALHOST, 40000).into();
        let arrival =
            Arrival { client, local: Ipv4Addr::LOCALHOST.into(), protocol, time: Instant::now() };
        let mut out = Vec::new();
        let handled = match path(&self.router, packet, &arrival, &mut out) {
            Outcome::Replied => Handled::Reply(std::mem::take(&mut out)),
            Outcome::Wait(_) => Handled::Forwarded,
            Outcome::Silence => Handled::Silence,
        };
        assert!(out.is_empty());
        // The router turns a panic into silence, so this also brings panics to light.
        let deserves_reply = packet.len() >= HEADER_SIZE && packet[2] & 0x80 == 0;
        assert_eq!(handled != Handled::Silence, deserves_reply, "{handled:?}");
        if let Handled::Reply(reply) = &handled {
            fits_the_query(reply, packet, protocol);
        }
        handled
    }
}

fn agrees_with_hickory(query: &Query<'_>) {
    let options = query.edns.map_or(0, |edns| edns.options.len());
    let mut packet = query.packet[..query.packet.len() - options].to_vec();
    if options > 0 {
        *packet.last_chunk_mut().unwrap() = [0, 0];
    }
    let message = Message::from_vec(&packet).expect("what we accept, hickory accepts");
    let header = message.metadata;
    assert_eq!(header.id, query.id);
    assert_eq!((header.message_type, header.op_code), (MessageType::Query, OpCode::Query));
    let [question] = &message.queries[..] else { panic!("not one question") };
    assert_eq!(canonical(&question.name), query.name().wire());
    assert_eq!(u16::from(question.query_type), query.record_type.0);
    assert_eq!(u16::from(question.query_class), query.class);
    assert_eq!(message.all_sections().count(), 0);
    assert_eq!(
        message.edns.map(|edns| (edns.version(), edns.max_payload(), edns.flags().dnssec_ok)),
        query.edns.map(|edns| (0, edns.udp_size, edns.dnssec_ok)),
    );
    assert!(query.name().to_string().bytes().all(|byte| byte.is_ascii_graphic()));
}

/// What an upstream is sent must be the same question, by the cache's measure too.
fn can_be_forwarded(query: &Query<'_>) {
    let lookup = Lookup::of(query);
    let question = Question::of(&lookup);
    assert!(question.is_asked_by(&lookup));
    let sent = question.encode(1, Form { edns_size: Some(1232), asks_ad: true });
    assert_eq!(Question::of(&Lookup::of(&Query::parse(&sent).expect("a plain query"))), question);
}

fn fits_the_query(reply: &[u8], packet: &[u8], protocol: Protocol) {
    let message = Message::from_vec(reply).expect("what we send, hickory can read");
    assert_eq!(message::Message::read(reply).unwrap().trailing, 0);
    assert_eq!(reply[..2], packet[..2], "the ID");
    assert_eq!(reply[2] & 0xf9, 0x80 | packet[2] & 0x79, "QR, the opcode and RD");
    assert_eq!(reply[3] & 0x60, 0, "Z and AD");
    let rcode = Rcode(message.metadata.response_code.into());
    if matches!(rcode, Rcode::FORMERR | Rcode::NOTIMP | Rcode(16)) {
        assert!(reply.len() <= packet.len(), "an error is larger than its query");
    }
    let asked = Message::from_vec(packet).ok();
    if protocol == Protocol::Udp {
        let limit = asked.as_ref().map_or(usize::MAX, |asked| asked.max_payload().into());
        assert!(reply.len() <= limit.min(MAX_DATAGRAM));
    }
    if let Some(asked) = asked {
        assert_eq!(message.edns.is_some(), asked.edns.is_some(), "EDNS");
        if rcode.is_conclusive() {
            assert_eq!((asked.version(), &message.queries), (0, &asked.queries));
            assert!(message.queries[0].name.eq_case(&asked.queries[0].name));
        }
    }
}
