//! The `log` directive.

use std::fmt::Write;
use std::net::IpAddr;

use hickory_proto::rr::DNSClass;
use serde_json::{Value, json};

use super::Arrival;
use crate::config::{LogClass, LogField, LogPart, QueryLog};
use crate::logging::{self, Escaped, Format};
use crate::metrics::Plugin;
use crate::wire::{MIN_DATAGRAM, Protocol, Query, Rcode, Written};

pub(super) struct Exchange<'a> {
    pub query: &'a Query<'a>,
    pub arrival: &'a Arrival,
    pub written: Written,
    pub plugin: Plugin,
}

/// One line at most, by the first rule that takes the query.
#[cold]
pub(super) fn write(rules: &[QueryLog], exchange: &Exchange<'_>) {
    let class = match exchange.written.rcode {
        Rcode::NOERROR if exchange.written.answers > 0 => LogClass::Success,
        Rcode::NOERROR | Rcode::NXDOMAIN => LogClass::Denial,
        _ => LogClass::Error,
    };
    let takes = |rule: &&QueryLog| {
        rule.names.contains(exchange.query.name())
            && (rule.classes.is_empty() || rule.classes.contains(&class))
    };
    if let Some(rule) = rules.iter().find(takes) {
        logging::query_line(&match logging::format() {
            Format::Text => exchange.text(&rule.format),
            Format::Json => exchange.json(&rule.format),
        });
    }
}

impl Exchange<'_> {
    fn text(&self, format: &[LogPart]) -> String {
        let mut line = String::from("[INFO] ");
        for part in format {
            // Writing to a string cannot fail.
            let _ = match part {
                LogPart::Text(text) => write!(line, "{}", Escaped(text)),
                LogPart::Field(field) => match (field, self.value(*field)) {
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
    fn json(&self, format: &[LogPart]) -> String {
        let mut object = json!({ "time": logging::timestamp(), "level": "info", "plugin": self.plugin.as_str() });
        for (placeholder, field) in LogField::PLACEHOLDERS {
            if format.contains(&LogPart::Field(field)) {
                object[placeholder.trim_matches(['{', '>', '}'])] = self.value(field);
            }
        }
        object.to_string()
    }

    fn value(&self, field: LogField) -> Value {
        let Self { query, arrival, written, .. } = self;
        let ip = |ip: IpAddr| json!(ip.to_canonical());
        match field {
            LogField::Remote => ip(arrival.client.ip()),
            LogField::Port => json!(arrival.client.port()),
            LogField::Local => ip(arrival.local),
            LogField::Id => json!(query.id),
            // Any other opcode is rejected before it has a block.
            LogField::Opcode => json!(0),
            LogField::Type => json!(query.record_type.to_string()),
            LogField::Class => json!(DNSClass::from(query.class).to_string()),
            LogField::Name => json!(query.name().fqdn()),
            LogField::Protocol => json!(arrival.protocol.as_str()),
            LogField::Size => json!(query.packet.len()),
            LogField::DnssecOk => json!(query.dnssec_ok()),
            LogField::Bufsize if arrival.protocol == Protocol::Tcp => json!(u16::MAX),
            LogField::Bufsize => json!(query.edns.map_or(MIN_DATAGRAM, |edns| edns.udp_size)),
            LogField::Rcode => json!(written.rcode.to_string()),
            LogField::ReplyFlags => json!(written.flags.to_string()),
            LogField::ReplySize => json!(written.size),
            LogField::Duration => json!(arrival.time.elapsed().as_secs_f64()),
        }
    }
}
