//! The format of a query's line.

use serde_json::{Value, json};

use crate::chain::Exchange;
use crate::corefile::{Node, Problems, suggestion};
use crate::pod_names::{self, PodName};
use crate::wire::{Class, MIN_DATAGRAM, Protocol};

pub(super) const COMMON: &str = r#"{remote}:{port} - {>id} "{type} {class} {name} {proto} {size} {>do} {>bufsize}" {rcode} {>rflags} {rsize} {duration}"#;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum LogPart {
    Text(String),
    /// An index into [`FIELDS`].
    Field(usize),
}

type Field = (&'static str, fn(&Exchange<'_>) -> Value);

/// Each placeholder, and what it stands for.
pub(super) const FIELDS: [Field; 20] = [
    ("{remote}", |it| json!(it.arrival.client_ip())),
    ("{pod}", |it| pod(it, |pod| pod.to_string())),
    ("{/kubernetes/client-namespace}", |it| pod(it, |pod| pod.namespace)),
    ("{/kubernetes/client-pod-name}", |it| pod(it, |pod| pod.name)),
    ("{port}", |it| json!(it.arrival.client.port())),
    ("{local}", |it| json!(it.arrival.local.to_canonical())),
    ("{>id}", |it| json!(it.query.id)),
    // Any other opcode is rejected before it has a block.
    ("{>opcode}", |_| json!(0)),
    ("{type}", |it| json!(it.query.record_type.to_string())),
    ("{class}", |it| json!(Class(it.query.class).to_string())),
    ("{name}", |it| json!(it.query.name().fqdn())),
    ("{proto}", |it| json!(it.arrival.protocol.as_str())),
    ("{size}", |it| json!(it.query.packet.len())),
    ("{>do}", |it| json!(it.query.dnssec_ok())),
    ("{>bufsize}", |it| match it.arrival.protocol {
        Protocol::Tcp => json!(u16::MAX),
        Protocol::Udp => json!(it.query.edns.map_or(MIN_DATAGRAM, |edns| edns.udp_size)),
    }),
    ("{rcode}", |it| json!(it.written.rcode.to_string())),
    ("{>rflags}", |it| json!(it.written.flags.to_string())),
    ("{rsize}", |it| json!(it.written.size)),
    ("{duration}", |it| json!(it.arrival.time.elapsed().as_secs_f64())),
    ("{/forward/upstream}", |it| {
        json!(it.reply.upstream.as_ref().map_or("-".into(), |it| it.address.socket.to_string()))
    }),
];

fn pod(exchange: &Exchange<'_>, part: fn(PodName) -> String) -> Value {
    json!(pod_names::of(exchange.arrival.client_ip()).map_or("-".into(), part))
}

/// Parses a format. Braces around anything that does not look like a placeholder are text, so a format can be JSON.
pub(super) fn parse(node: &Node, format: &str, problems: &mut Problems) -> Vec<LogPart> {
    let format =
        format.replace("{combined}", r#"{common} "{>opcode}""#).replace("{common}", COMMON);
    let mut parts = Vec::new();
    for piece in format.split_inclusive('}') {
        let (text, last) = piece.split_at(piece.rfind('{').unwrap_or(piece.len()));
        let inside =
            last.strip_prefix('{').and_then(|last| last.strip_suffix('}')).unwrap_or_default();
        if inside.is_empty()
            || !inside.chars().all(|c| c.is_ascii_alphanumeric() || ">/_-".contains(c))
        {
            parts.push(LogPart::Text(piece.to_owned()));
            continue;
        }
        let placeholders = FIELDS.map(|(placeholder, _)| placeholder);
        let Some(field) = placeholders.iter().position(|it| *it == last) else {
            let hint = suggestion(last, &placeholders);
            let message = format!("`{last}` prints `-`, since it is not a placeholder{hint}");
            problems.add(node.at.warning(message));
            parts.push(LogPart::Text(format!("{text}-")));
            continue;
        };
        parts.extend([LogPart::Text(text.to_owned()), LogPart::Field(field)]);
    }
    parts
}
