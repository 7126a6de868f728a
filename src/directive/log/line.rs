//! A query's line, as text or as JSON.

use std::fmt::Write;
use std::net::IpAddr;

use serde_json::{Value, json};

use super::format::{LogField, LogPart};
use crate::chain::Exchange;
use crate::directive::plugin_name;
use crate::logging::{self, Escaped};
use crate::wire::{Class, MIN_DATAGRAM, Protocol};

pub(super) fn text(exchange: &Exchange<'_>, format: &[LogPart]) -> String {
    let mut line = String::from("[INFO] ");
    for part in format {
        // Writing to a string cannot fail.
        let _ = match part {
            LogPart::Text(text) => write!(line, "{}", Escaped(text)),
            LogPart::Field(field) => match (field, value(exchange, *field)) {
                (LogField::Remote | LogField::Local, Value::String(ip)) if ip.contains(':') => {
                    write!(line, "[{ip}]")
                }
                (LogField::Duration, seconds) => {
                    write!(line, "{:.9}s", seconds.as_f64().unwrap_or_default())
                }
                (_, Value::String(text)) => write!(line, "{text}"),
                (_, other) => write!(line, "{other}"),
            },
        };
    }
    line
}

/// The format's placeholders choose the keys.
pub(super) fn json(exchange: &Exchange<'_>, format: &[LogPart]) -> String {
    let mut object = json!({ "time": logging::timestamp(), "level": "info", "plugin": plugin_name(exchange.reply.plugin) });
    for (placeholder, field) in LogField::PLACEHOLDERS {
        if format.contains(&LogPart::Field(field)) {
            object[placeholder.trim_matches(['{', '>', '/', '}'])] = value(exchange, field);
        }
    }
    object.to_string()
}

fn value(exchange: &Exchange<'_>, field: LogField) -> Value {
    let Exchange { query, arrival, reply, written } = exchange;
    let ip = |ip: IpAddr| json!(ip.to_canonical());
    match field {
        LogField::Remote => ip(arrival.client.ip()),
        LogField::Port => json!(arrival.client.port()),
        LogField::Local => ip(arrival.local),
        LogField::Id => json!(query.id),
        // Any other opcode is rejected before it has a block.
        LogField::Opcode => json!(0),
        LogField::Type => json!(query.record_type.to_string()),
        LogField::Class => json!(Class(query.class).to_string()),
        LogField::Name => json!(query.name().fqdn()),
        LogField::Protocol => json!(arrival.protocol.as_str()),
        LogField::Size => json!(query.packet.len()),
        LogField::DnssecOk => json!(query.dnssec_ok()),
        LogField::Bufsize if arrival.protocol == Protocol::Tcp => json!(u16::MAX),
        LogField::Bufsize => json!(query.edns.map_or(MIN_DATAGRAM, |edns| edns.udp_size)),
        LogField::Rcode => json!(written.rcode.to_string()),
        LogField::ReplyFlags => json!(written.flags.to_string()),
        LogField::ReplySize => json!(written.size),
        LogField::Upstream => {
            json!(reply.upstream.as_ref().map_or("-".into(), |it| it.address.socket.to_string()))
        }
        LogField::Duration => json!(arrival.time.elapsed().as_secs_f64()),
    }
}
