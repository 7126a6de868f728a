//! A node whose cluster DNS follows a script, so that a test decides when each reply is sent.

use std::net::{Ipv6Addr, UdpSocket};
use std::process::Command;

use testbed::dns::{self, Message, RData, Record, RecordType, ResponseCode, rdata};
use testbed::node::pod::Pod;
use testbed::process::Process;
use testbed::scripted::{Exchange, Scripted};
use testbed::sidecar::Sidecar;
use testbed::wait::{PATIENCE, wait_for};

use super::fixture::*;

/// The addresses in [`usual_reply`] and in [`changed_reply`].
pub const OLD: &str = "192.0.2.80";
pub const NEW: &str = "192.0.2.81";
pub const EXPIRING: &str = "expiring.cluster.local";
pub const ABSENT: &str = "absent.cluster.local";

/// The start of the name decides: `kept` has a long TTL, `expiring` a short one, `absent` is denied for a short
/// time, and `large` needs fragments. Any other name has a TTL of 0, so each query for it passes.
pub fn usual_reply(exchange: &Exchange) -> Message {
    let (name, question) = (exchange.name(), &exchange.query.queries[0]);
    let record = |ttl, data| Record::from_rdata(question.name.clone(), ttl, data);
    let with_ttl = |ttl| exchange.address_reply(OLD.parse().unwrap(), ttl);
    let mut reply = exchange.reply(ResponseCode::NoError);
    match question.query_type {
        _ if name.starts_with("absent") => return denial(exchange),
        RecordType::A if name.starts_with("kept") => return with_ttl(600),
        RecordType::A if name.starts_with("expiring") => return with_ttl(2),
        RecordType::A if name.starts_with("large") => {
            reply
                .answers
                .extend((1..=120).map(|host| record(0, RData::A(rdata::A::new(192, 0, 2, host)))));
        }
        RecordType::A => return with_ttl(0),
        RecordType::AAAA => {
            reply.answers.push(record(0, RData::AAAA("2001:db8::80".parse().unwrap())))
        }
        _ => {}
    }
    reply
}

/// Every name has a new address, which is not kept.
pub fn changed_reply(exchange: &Exchange) -> Message {
    match exchange.query.queries[0].query_type {
        RecordType::A => exchange.address_reply(NEW.parse().unwrap(), 0),
        _ => usual_reply(exchange),
    }
}

pub fn denial(exchange: &Exchange) -> Message {
    let (mut reply, zone) =
        (exchange.reply(ResponseCode::NXDomain), exchange.query.queries[0].name.base_name());
    let soa = rdata::SOA::new(zone.clone(), zone.clone(), 1, 60, 60, 60, 2);
    reply.add_authority(Record::from_rdata(zone, 2, RData::SOA(soa)));
    reply
}

pub fn answer(exchange: &Exchange) {
    exchange.send(&usual_reply(exchange));
}

/// A name that starts with `held` is left for the test to answer.
pub fn answer_unless_held(exchange: &Exchange) {
    if !exchange.name().starts_with("held") {
        answer(exchange);
    }
}

/// Listens on port 53 of the pod, on both families.
pub fn serve_in(pod: &Pod, script: impl Fn(&Exchange) + Send + Sync + 'static) -> Scripted {
    pod.run(|| Scripted::without_tcp((Ipv6Addr::UNSPECIFIED, 53).into(), script))
}

pub struct ScriptedNode {
    pub server: Sidecar,
    pub pod: Pod,
    /// It has no program.
    pub twin: Pod,
    pub dns: Scripted,
}

impl ScriptedNode {
    pub fn start() -> Self {
        Self::start_with(|_| {})
    }

    /// `prepare` runs once the network is there, and may change the server's command.
    pub fn start_with(prepare: impl FnOnce(&mut Command)) -> Self {
        let ((pod, dns_pod), twin) = (connect_pods(), add_twin());
        let dns = serve_in(&dns_pod, answer_unless_held);
        let server = start_server(DEFAULT, |serve| {
            prepare(serve);
            Process::spawn(serve)
        });
        send_first_packet(&pod);
        wait_for_interface(&server, "veth0");
        [&pod, &twin].into_iter().for_each(introduce);
        Self { server, pod, twin, dns }
    }

    pub fn client(&self) -> UdpSocket {
        client(&self.pod, V4)
    }

    /// At 203.0.113.HOST, behind `vethHOST`.
    pub fn add_pod(&self, host: u8) -> Pod {
        let interface = format!("veth{host}");
        let pod = Pod::behind_veth(&interface, host);
        wait_for_interface(&self.server, &interface);
        introduce(&pod);
        pod
    }

    /// Sends a query for a `held` name, and gives it and its first retry as the cluster's DNS got them.
    #[track_caller]
    pub fn wait_for_retry(&self, socket: &UdpSocket, query: &Message) -> [Exchange; 2] {
        send(socket, query);
        let (name, port) = (query.queries[0].name.to_ascii(), socket.local_addr().unwrap().port());
        wait_for(&format!("a retry of {name}"), PATIENCE, || {
            let received = self.dns.received_for(&name);
            let find =
                |is_own| received.iter().find(|it| (it.peer.port() == port) == is_own).cloned();
            Some([find(true)?, find(false)?])
        })
    }

    /// Answers the query for `name` and all its retries so far.
    pub fn answer_all(&self, name: &str) {
        self.dns.received_for(&format!("{name}.")).iter().for_each(answer);
    }

    /// How many ICMP errors the cluster's DNS has had.
    pub fn errors_at_dns(&self) -> u64 {
        icmp_errors(&Pod::named("vethdns"))
    }
}

/// Before Linux 6.6, a pod gets the program only after this.
fn send_first_packet(pod: &Pod) {
    let node = UdpSocket::bind("203.0.113.1:0").unwrap();
    node.set_read_timeout(Some(PATIENCE)).unwrap();
    pod.run(|| dns::udp_socket(node.local_addr()?, PATIENCE)?.send(b"hello")).unwrap();
    dns::receive(&node).unwrap();
}

/// Only a pod that the cluster's DNS has answered is helped.
pub fn introduce(pod: &Pod) {
    for server in [V4, V6] {
        assert_eq!(dns::answers(&ask(&client(pod, server), &query("hello.test"))), [OLD]);
    }
}

/// Leaves each socket's pod with an expired entry for each name.
#[track_caller]
pub fn let_expire(server: &Sidecar, sockets: &[&UdpSocket], names: &[&str]) {
    for socket in sockets {
        names.iter().for_each(|name| drop(ask_kernel(server, socket, &query(name))));
    }
    wait_for_expiry(server);
}

/// The addresses that a pod and its twin get, when they ask at the same time.
#[track_caller]
pub fn ask_both(pod: &Pod, twin: &Pod, server: &str, name: &str) -> [Vec<String>; 2] {
    let sockets = [pod, twin].map(|it| client(it, server));
    sockets.iter().for_each(|it| send(it, &query(name)));
    sockets.map(|it| dns::answers(&receive(&it)))
}

/// The questions of the replies that wait in the socket. They come before the reply to one more query.
#[track_caller]
pub fn unread_replies(socket: &UdpSocket) -> Vec<String> {
    send(socket, &query("last.test"));
    let questions = std::iter::repeat_with(|| receive(socket).queries[0].name.to_ascii());
    questions.take_while(|it| it != "last.test.").collect()
}

/// How many "destination unreachable" messages have reached the pod, on both families.
pub fn icmp_errors(pod: &Pod) -> u64 {
    let read = |file| {
        pod.run(|| std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap())
    };
    let (v4, v6) = (read("snmp"), read("snmp6"));
    let mut rows = v4.lines().filter(|it| it.starts_with("Icmp:")).map(str::split_whitespace);
    let v4 = rows.next().unwrap().zip(rows.next().unwrap());
    let all = v4.chain(v6.lines().filter_map(|it| it.split_once(char::is_whitespace)));
    let errors = all.filter(|(name, _)| matches!(*name, "InDestUnreachs" | "Icmp6InDestUnreachs"));
    errors.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum()
}
