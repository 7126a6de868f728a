//! A query's line, as text or as JSON.

use std::fmt::Write;

use serde_json::{Value, json};

use super::format::{FIELDS, LogPart};
use crate::chain::Exchange;
use crate::directive::plugin_name;
use crate::logging::{self, Escaped};

pub(super) fn text(exchange: &Exchange<'_>, format: &[LogPart]) -> String {
    let mut line = String::from("[INFO] ");
    for part in format {
        // Writing to a string cannot fail.
        let _ = match part {
            LogPart::Text(text) => write!(line, "{}", Escaped(text)),
            &LogPart::Field(index) => match (FIELDS[index].0, FIELDS[index].1(exchange)) {
                ("{remote}" | "{local}", Value::String(ip)) if ip.contains(':') => {
                    write!(line, "[{ip}]")
                }
                ("{duration}", seconds) => {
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
    for (index, (placeholder, value)) in FIELDS.into_iter().enumerate() {
        if format.contains(&LogPart::Field(index)) {
            object[placeholder.trim_matches(['{', '>', '/', '}'])] = value(exchange);
        }
    }
    object.to_string()
}
