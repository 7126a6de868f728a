//! Asking from a pod.

use std::net::UdpSocket;
use std::time::Duration;

use crate::dns::{self, Message, RecordType};
use crate::node::network::dns_address;
use crate::node::pod::Pod;
use crate::wait::PATIENCE;

pub fn query(name: &str) -> Message {
    dns::query(name, RecordType::A)
}

/// A socket of the pod's that talks to one address.
pub fn client(pod: &Pod, server: &str) -> UdpSocket {
    let server = dns_address(server);
    pod.run(move || dns::udp_socket(server, PATIENCE)).unwrap()
}

#[track_caller]
pub fn exchange(socket: &UdpSocket, packet: &[u8]) -> Vec<u8> {
    socket.send(packet).unwrap();
    dns::receive(socket).expect("a reply")
}

#[track_caller]
pub fn ask(socket: &UdpSocket, query: &Message) -> Message {
    dns::decode(&exchange(socket, &dns::encode(query)))
}

pub fn send(socket: &UdpSocket, query: &Message) {
    socket.send(&dns::encode(query)).unwrap();
}

#[track_caller]
pub fn receive(socket: &UdpSocket) -> Message {
    dns::decode(&dns::receive(socket).expect("a reply"))
}

/// `None` if nothing comes in time, or an ICMP error does.
pub fn receive_within(socket: &UdpSocket, limit: Duration) -> Option<Message> {
    let before = socket.read_timeout().unwrap();
    socket.set_read_timeout(Some(limit)).unwrap();
    let reply = dns::receive(socket).ok();
    socket.set_read_timeout(before).unwrap();
    reply.map(|reply| dns::decode(&reply))
}

/// The pod's addresses for `name`, if a reply comes in the time that the server may hold a query, and more.
pub fn try_lookup(socket: &UdpSocket, name: &str) -> Option<Vec<String>> {
    send(socket, &query(name));
    receive_within(socket, Duration::from_millis(700)).map(|reply| dns::answers(&reply))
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
