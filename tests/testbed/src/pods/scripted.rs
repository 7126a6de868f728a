//! Scripts for a cluster DNS that lets the test decide when each reply is sent.

use std::net::Ipv6Addr;

use super::client::{ask, client, query};
use super::network::{V4, V6};
use crate::dns::{self, Message, RData, Record, RecordType, ResponseCode, rdata};
use crate::node::pod::Pod;
use crate::scripted::{Exchange, Scripted};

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

/// Gets the pod one answer on each family. The server retries only for pods that the cluster DNS has answered.
pub fn introduce(pod: &Pod) {
    for server in [V4, V6] {
        assert_eq!(dns::answers(&ask(&client(pod, server), &query("hello.test"))), [OLD]);
    }
}
