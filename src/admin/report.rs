//! The control socket's messages. The replies are also what `--json` prints.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cache::LookupCounts;
use crate::chain::Resolution;
use crate::corefile::{Problem, Problems, Severity};
use crate::directive::Off;
pub use crate::pods::{HeldAnswer, KernelCacheStatus};
pub use crate::source::RecordReport;
pub use crate::traffic::{Figures, Filter, QueryReport, TopReport};
pub use crate::upstream::UpstreamStatus;
use crate::wire::Name;
use crate::zone::SourceKind;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    Status,
    Records { zone: Name },
    Explain { name: Name, record_type: u16, client: IpAddr, live: bool },
    Flush { zone: Name },
    Reload,
    Watch(Watch),
}

/// A request with many replies, one a line.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Watch {
    /// A [`TopReport`] at the end of each span.
    Top { filter: Filter, span: Duration, repeats: bool },
    /// A [`TailLine`] for each query.
    Tail { filter: Filter, span: Option<Duration> },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum TailLine {
    Query(Box<QueryReport>),
    Gap { dropped: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reloaded {
    /// If not, the old configuration was kept.
    pub reloaded: bool,
    /// Whether the new configuration differs from the old.
    pub changed: bool,
    pub problems: Vec<ProblemReport>,
    pub left_out: usize,
}

impl Reloaded {
    pub fn kept(problems: &Problems) -> Self {
        let (left_out, problems) = (problems.left_out(), problems.iter().map(Into::into).collect());
        Self { reloaded: false, changed: false, problems, left_out }
    }

    pub fn applied(warnings: &Problems, changed: bool) -> Self {
        Self { reloaded: true, changed, ..Self::kept(warnings) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProblemReport {
    pub severity: Severity,
    pub file: String,
    /// Zero stands for the whole file.
    pub line: u32,
    pub message: String,
    /// The line as it is written.
    pub text: String,
}

impl From<&Problem> for ProblemReport {
    fn from(Problem { severity, at, message, .. }: &Problem) -> Self {
        let (file, text) = (at.file.to_string(), at.text.to_string());
        Self { severity: *severity, file, line: at.line, message: message.clone(), text }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub ready: bool,
    pub unready: Vec<String>,
    pub listening: Vec<SocketAddr>,
    /// Addresses that we listen on, but that no interface has.
    pub missing_addresses: Vec<IpAddr>,
    /// Why pods' queries to our own addresses go to the cluster's DNS for now.
    pub fallback: Option<String>,
    /// The first error of the Corefile, if a reload rejected it.
    pub reload_error: Option<ProblemReport>,
    pub sources: Vec<SourceStatus>,
    pub upstreams: Vec<UpstreamStatus>,
    pub caches: Vec<CacheStatus>,
    /// Absent without `--intercept` or `--kernel-cache`.
    pub kernel_cache: Option<KernelCacheStatus>,
    pub service_watch: Option<ServiceWatchStatus>,
    pub search_shortcut: Option<SearchShortcutStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SourceStatus {
    pub kind: SourceKind,
    pub source: String,
    /// For a zone file, which is read once for each zone that it is served as.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<Name>,
    /// As many as `records` lists.
    pub records: usize,
    /// All that the source has, within its directives' zones or not.
    pub held: usize,
    pub skipped: usize,
    pub age_seconds: u64,
    /// Why the records may be out of date.
    pub trouble: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CacheStatus {
    pub block: String,
    pub entries: usize,
    pub bytes: usize,
    pub last_minute: LookupCounts,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub name: Name,
    #[serde(rename = "type")]
    pub record_type: String,
    /// The zone and place of the server block, if any takes the name.
    pub block: Option<String>,
    pub listening: Vec<SocketAddr>,
    pub outcome: Resolution,
    pub reason: String,
    /// Absent if it takes an upstream to know.
    pub rcode: Option<String>,
    pub answer: Vec<String>,
    pub records: Vec<RecordReport>,
    pub upstreams: Vec<UpstreamStatus>,
    pub notes: Vec<String>,
    /// What pods have in the kernel cache.
    pub held: Vec<HeldAnswer>,
    /// With `--live`, for a name that takes an upstream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<LiveAnswer>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LiveAnswer {
    pub rcode: String,
    pub answer: Vec<String>,
    pub upstream: Option<SocketAddr>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceWatchStatus {
    /// Services and namespaces that have changed within a TTL.
    pub lately_changed: usize,
    /// Why changes go unseen.
    pub trouble: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SearchShortcutStatus {
    pub on: bool,
    /// Why it is off.
    pub cause: Option<Off>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Flushed {
    pub flushed: usize,
}
