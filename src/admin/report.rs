//! The control socket's messages. The replies are also what `--json` prints.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cache::LookupCounts;
use crate::chain::Resolution;
use crate::corefile::{Problem, Problems, Severity};
pub use crate::pods::{HeldAnswer, KernelCacheStatus, PodAddresses, PodEntry, PodQueries, UNSEEN};
use crate::shortcut::Off;
pub use crate::source::RecordReport;
pub use crate::traffic::{Figures, Filter, QueryReport, TopReport};
pub use crate::upstream::UpstreamStatus;
use crate::wire::Name;
use crate::zone::SourceKind;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    Status,
    Records {
        zone: Name,
    },
    Explain {
        name: Name,
        record_type: u16,
        client: IpAddr,
        live: bool,
    },
    ExplainPod(PodQuery),
    /// Is refused if the server can see none of the pod's queries.
    CheckPod(PodAddresses),
    Flush {
        zone: Name,
        pod: Option<PodAddresses>,
    },
    Reload,
    Watch(Watch),
}

/// One name of a pod's search list. The reply is a [`PodStep`].
#[derive(Debug, Serialize, Deserialize)]
pub struct PodQuery {
    pub pod: PodAddresses,
    /// The pod's name server. Absent for the one that the kubelet gives to pods.
    pub nameserver: Option<IpAddr>,
    pub name: Name,
    pub record_type: u16,
    pub live: bool,
}

/// A request with many replies, one a line.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Watch {
    /// A [`TopReport`] at the end of each span.
    Top { filter: Filter, span: Duration, repeats: bool, rows: usize },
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
    /// Addresses that the server listens on, but that no interface has.
    pub missing_addresses: Vec<IpAddr>,
    /// Why pods' queries to the server's addresses go to the cluster's DNS for now.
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
    /// The zone, for a zone file. Such a file is read once for each zone that it is served as.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<Name>,
    /// How many records the `records` command lists for this source.
    pub records: usize,
    /// How many records the source has, within its directives' zones or not.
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
    /// Absent if only an upstream could tell.
    pub rcode: Option<String>,
    pub answer: Vec<String>,
    pub records: Vec<RecordReport>,
    pub upstreams: Vec<UpstreamStatus>,
    pub notes: Vec<String>,
    /// What pods have in the transparent cache.
    pub held: Vec<HeldAnswer>,
    /// The client's entries, if it is a pod.
    pub entries: Vec<PodEntry>,
    /// The upstream's answer, with `--live`, for a name that is forwarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<LiveAnswer>,
}

/// What a pod gets for one name of its search list.
#[derive(Debug, Serialize, Deserialize)]
pub struct PodStep {
    pub name: Name,
    pub source: StepSource,
    pub reason: String,
    /// Absent if only an upstream or the cluster's DNS could tell.
    pub rcode: Option<String>,
    pub answer: Vec<String>,
    pub entries: Vec<PodEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<LiveAnswer>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepSource {
    /// The pod's entry in the kernel.
    Entry,
    SearchShortcut,
    /// The server's own data or rules.
    Server,
    /// The server's cache, which all its clients share.
    Cache,
    /// One of the server's upstreams.
    Upstream,
    /// The query goes on to the cluster's DNS.
    Cluster,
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
