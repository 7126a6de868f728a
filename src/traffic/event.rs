//! One query, and what became of it.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::chain::{Arrival, Plugin, Reply};
use crate::directive::plugin_name;
use crate::metrics::milliseconds;
use crate::wire::{
    Answer, MAX_NAME, Name, NameRef, Protocol, Query, Rcode, RecordType, ResourceRecord, Sections,
};
use crate::zone::file::data_text;

const MAX_RECORDS: usize = 8;
const MAX_DATA: usize = 120;

/// A name that needs no allocation.
#[derive(Clone, Copy)]
pub struct InlineName {
    wire: [u8; MAX_NAME],
    length: u8,
}

impl InlineName {
    pub fn new(name: NameRef<'_>) -> Self {
        let (mut wire, length) = ([0; MAX_NAME], name.wire().len());
        wire[..length].copy_from_slice(name.wire());
        Self { wire, length: length as u8 }
    }

    pub fn view(&self) -> NameRef<'_> {
        NameRef::from_canonical(&self.wire[..self.length.into()])
    }
}

/// Who made a reply.
#[derive(Clone, Copy)]
pub enum Source {
    Directive(Plugin),
    /// `cache`, with an entry that has expired.
    Stale,
    Kernel,
    /// The cluster's DNS, for an intercepted query that went on to it.
    Cluster,
}

impl Source {
    fn name(self) -> Option<&'static str> {
        match self {
            Self::Directive(plugin) => Some(plugin_name(plugin)).filter(|name| !name.is_empty()),
            Self::Stale => Some("stale"),
            Self::Kernel => Some("kernel"),
            Self::Cluster => Some("cluster"),
        }
    }

    pub(super) fn is_cache(self) -> bool {
        matches!(self.name(), Some("kernel" | "stale" | "cache" | "search_shortcut"))
    }
}

#[derive(Clone, Copy)]
pub struct Event {
    pub arrived: Instant,
    pub client: SocketAddr,
    pub protocol: Protocol,
    pub name: InlineName,
    pub record_type: RecordType,
    /// Absent if the query was left without a reply.
    pub rcode: Option<Rcode>,
    pub source: Source,
    pub upstream: Option<SocketAddr>,
    pub took: Duration,
}

impl Event {
    pub fn unanswered(query: &Query<'_>, arrival: &Arrival) -> Self {
        Self {
            arrived: arrival.time,
            client: SocketAddr::new(arrival.client_ip(), arrival.client.port()),
            protocol: arrival.protocol,
            name: InlineName::new(query.name()),
            record_type: query.record_type,
            rcode: None,
            source: Source::Directive(Plugin::NONE),
            upstream: None,
            took: arrival.time.elapsed(),
        }
    }

    /// `rcode` is the one that was written.
    pub fn answered(query: &Query<'_>, arrival: &Arrival, reply: &Reply, rcode: Rcode) -> Self {
        Self {
            rcode: Some(rcode),
            source: if reply.is_stale { Source::Stale } else { Source::Directive(reply.plugin) },
            upstream: reply.upstream.as_ref().map(|upstream| upstream.address.socket),
            ..Self::unanswered(query, arrival)
        }
    }

    pub fn report(&self, answer: Option<Vec<String>>) -> QueryReport {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        QueryReport {
            time: since_1970.saturating_sub(self.arrived.elapsed()).as_millis() as f64 / 1000.0,
            client: self.client.ip(),
            port: self.client.port(),
            protocol: self.protocol.as_str().into(),
            name: self.name.view().to_string(),
            record_type: self.record_type.to_string(),
            rcode: self.rcode.map(|rcode| rcode.to_string()),
            source: self.source.name().map(Into::into),
            upstream: self.upstream,
            duration_ms: milliseconds(self.took),
            pod: None,
            answer,
        }
    }
}

/// What a watcher gets.
pub struct Seen {
    pub event: Event,
    pub answer: Option<Vec<String>>,
}

/// The type and data of the first records, cut short so that a full queue stays small.
pub fn short_records(name: NameRef<'_>, answer: Answer<'_>) -> Vec<String> {
    let records = Sections::decode(name, answer).unwrap_or_default().answer;
    let line = |it: &ResourceRecord| format!("{} {:.MAX_DATA$}", it.record_type, data_text(it));
    let more = records
        .len()
        .checked_sub(MAX_RECORDS)
        .filter(|it| *it > 0)
        .map(|it| format!("and {it} more"));
    records.iter().take(MAX_RECORDS).map(line).chain(more).collect()
}

#[derive(Debug, Serialize, Deserialize)]
pub struct QueryReport {
    /// Seconds since 1970.
    pub time: f64,
    pub client: IpAddr,
    pub port: u16,
    pub protocol: String,
    pub name: String,
    #[serde(rename = "type")]
    pub record_type: String,
    pub rcode: Option<String>,
    pub source: Option<String>,
    pub upstream: Option<SocketAddr>,
    pub duration_ms: f64,
    /// The client's pod as `NAMESPACE/NAME`. The command looks it up, since the server may lack the permission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<Vec<String>>,
}

/// A query must meet every condition that is present.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    /// The query must come from one of these clients.
    pub clients: Option<Vec<IpAddr>>,
    pub zone: Option<Name>,
    pub rcode: Option<u16>,
    pub slower_than: Option<Duration>,
    pub wants_answers: bool,
}

impl Filter {
    pub(super) fn matches(&self, event: &Event) -> bool {
        self.clients.as_ref().is_none_or(|clients| clients.contains(&event.client.ip()))
            && self.rcode.is_none_or(|rcode| event.rcode == Some(Rcode(rcode)))
            && self.slower_than.is_none_or(|limit| event.took > limit)
            && self.zone.as_ref().is_none_or(|zone| event.name.view().is_within(zone.view()))
    }
}
