//! Other people's names: upstreams and the cache.

mod cache;
mod connections;
mod failover;
mod fairness;
mod loops;
mod relay;
mod spoofing;

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use testbed::dns::{self, RData, Record, RecordType, ResponseCode, rdata};
use testbed::scripted::Exchange;
use testbed::sidecar::Sidecar;
use testbed::wait::PATIENCE;

const LOCAL: &str = "api.k8s.local";
/// So long that a test fails by waiting, should anything depend on an attempt timing out.
const NO_TIMEOUT: &str = "read_timeout 10m";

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

/// NXDOMAIN, with an SOA that lets it be cached.
fn deny(ttl: u32) -> impl Fn(&Exchange) + Send + Sync {
    move |exchange| {
        let (mut reply, zone) = (exchange.reply(ResponseCode::NXDomain), dns::fqdn("example"));
        let soa = rdata::SOA::new(zone.clone(), zone.clone(), 1, 1, 1, 1, ttl);
        reply.add_authority(Record::from_rdata(zone, ttl, RData::SOA(soa)));
        exchange.send(&reply);
    }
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
