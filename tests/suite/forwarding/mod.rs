//! Other people's names: upstreams and the cache.

mod cache;
mod connections;
mod failover;
mod loops;
mod relay;
mod spoofing;

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use testbed::dns::{self, RecordType, ResponseCode};
use testbed::scripted::Exchange;
use testbed::sidecar::Sidecar;
use testbed::wait::PATIENCE;

const LOCAL: &str = "api.k8s.local";

/// A server with one local name, and `directives`.
fn serve(directives: &str) -> Sidecar {
    crate::site().start_block(&format!(
        "errors\nhosts /dev/null k8s.local {{\n192.0.2.5 {LOCAL}\n}}\n{directives}"
    ))
}

/// `options` are lines.
fn forward(upstreams: &[SocketAddr], options: &str) -> String {
    let upstreams: Vec<_> = upstreams.iter().map(ToString::to_string).collect();
    format!("forward . {} {{\n{options}\n}}\n", upstreams.join(" "))
}

fn host(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(198, 51, 100, number)
}

fn answer_with(number: u8, ttl: u32) -> impl Fn(&Exchange) + Send + Sync {
    move |exchange| exchange.send(&exchange.address_reply(host(number), ttl))
}

fn fail_with(code: ResponseCode) -> impl Fn(&Exchange) + Send + Sync {
    move |exchange| exchange.send(&exchange.reply(code))
}

fn code(server: &Sidecar, name: &str) -> ResponseCode {
    server.ask(name, RecordType::A).metadata.response_code
}

/// Sends a query, and gives the socket on which its reply will come.
fn ask_later(server: &Sidecar, name: &str) -> UdpSocket {
    let socket = dns::udp_socket(server.site.dns, PATIENCE).unwrap();
    socket.send(&dns::encode(&dns::query(name, RecordType::A))).unwrap();
    socket
}

fn reply_on(socket: &UdpSocket) -> dns::Message {
    dns::decode(&dns::receive(socket).expect("a reply"))
}
