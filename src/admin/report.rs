//! The control socket's messages. The replies are also what `--json` prints.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::chain::Resolution;
pub use crate::kernel_cache::KernelCacheStatus;
pub use crate::source::RecordReport;
pub use crate::upstream::UpstreamStatus;
use crate::wire::Name;
use crate::zone::SourceKind;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    Status,
    Records { zone: Name },
    Explain { name: Name, record_type: u16, client: IpAddr },
    Flush { zone: Name },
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
    #[serde(default)]
    pub missing_addresses: Vec<IpAddr>,
    pub sources: Vec<SourceStatus>,
    pub upstreams: Vec<UpstreamStatus>,
    pub caches: Vec<CacheStatus>,
    /// Absent without `--kernel-cache`.
    pub kernel_cache: Option<KernelCacheStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SourceStatus {
    pub kind: SourceKind,
    pub source: String,
    pub records: usize,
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
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Flushed {
    pub flushed: usize,
}
