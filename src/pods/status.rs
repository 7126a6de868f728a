//! What `status` and `explain` say of the transparent cache, as `--json` has it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// The caveat that goes with any figure about pods' queries.
pub const UNSEEN: &str =
    "not counted: TCP to the cluster's DNS, hostNetwork pods, and pods without the program";

/// Fields may be missing, since `merge` also reads the servers that an upgrade has not reached yet.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelCacheStatus {
    pub interfaces: Vec<String>,
    /// Pods that the program is attached in.
    pub pods: usize,
    /// Pods in which attaching failed.
    pub skipped_pods: usize,
    /// Pods that get no program because of their namespace or their annotation.
    pub left_out_pods: usize,
    /// Pods that get no program because namespaces are chosen, and theirs is unknown.
    pub unidentified_pods: usize,
    /// If set, the cache neither answers nor retries pods' queries.
    pub observe_only: bool,
    pub entries: usize,
    /// Replies that the program made, from entries and from the denials of parent names.
    pub replies: u64,
    /// The parent names below which the program denies.
    pub denied_parents: usize,
    /// Retries of pods' queries that seemed lost.
    pub retries: u64,
    /// Queries whose answer came by a retry.
    pub saved: u64,
    /// What the cache itself has asked the cluster's DNS: retries, probes, and the search shortcut's parent names.
    pub own_queries: u64,
    pub given_up: BTreeMap<GiveUp, u64>,
    /// The last minute's queries of all pods that have the program.
    pub last_minute: PodQueries,
    pub namespaces: Vec<NamespaceQueries>,
    pub other_servers: Vec<OtherServer>,
    /// Whether the cluster's DNS answers no pod.
    pub outage: bool,
    /// Why the cache is off, or does not serve every pod.
    pub trouble: Option<String>,
    /// Why changes of network policies go unseen.
    pub policy_trouble: Option<String>,
}

/// Pods' queries over UDP. Each is in exactly one of the first four counts.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct QueryCounts {
    /// Answered in the kernel.
    pub kernel: u64,
    /// Answered by the server, or sent to one of its sockets.
    pub server: u64,
    /// Sent to the cluster's DNS.
    pub cluster: u64,
    /// Sent to any other name server.
    pub elsewhere: u64,
    /// Under `--observe-only`, those that the kernel or the server would have answered.
    pub avoidable: u64,
    /// Answered by a retry.
    pub rescued: u64,
    /// Without a reply after 5 s.
    pub lost: u64,
}

impl QueryCounts {
    /// Without those that went elsewhere, most of which are CoreDNS's own queries to its upstreams.
    pub fn total(&self) -> u64 {
        self.kernel + self.server + self.cluster
    }
}

impl AddAssign for QueryCounts {
    fn add_assign(&mut self, other: Self) {
        self.kernel += other.kernel;
        self.server += other.server;
        self.cluster += other.cluster;
        self.elsewhere += other.elsewhere;
        self.avoidable += other.avoidable;
        self.rescued += other.rescued;
        self.lost += other.lost;
    }
}

/// The counts and waits of pods' queries. The waits cover only queries to the server and to the cluster's DNS.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct PodQueries {
    #[serde(flatten)]
    pub counts: QueryCounts,
    /// Queries that waited for over 512 ms.
    pub slow: u64,
    pub mean_wait_ms: Option<f64>,
    pub max_wait_ms: Option<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NamespaceQueries {
    pub namespace: String,
    pub last_minute: PodQueries,
}

/// A name server that some pods ask in place of the cluster's DNS.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OtherServer {
    pub address: IpAddr,
    pub pods: usize,
}

/// Why a query that was meant for the server went to the cluster's DNS.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GiveUp {
    /// The server was paused, starved or stopping.
    NoHeartbeat,
    /// The pod had sent more than the server could read.
    RingFull,
    /// No source has the name.
    NotFound,
    TooManyWaiting,
    /// The pod is not known to reach the cluster's DNS.
    NotAllowed,
    UpstreamSlow,
    /// The server's upstream has failed, or a source has not been read yet.
    Failed,
    Malformed,
}

impl GiveUp {
    pub const ALL: [Self; 8] = [
        Self::NoHeartbeat,
        Self::RingFull,
        Self::NotFound,
        Self::TooManyWaiting,
        Self::NotAllowed,
        Self::UpstreamSlow,
        Self::Failed,
        Self::Malformed,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoHeartbeat => "no_heartbeat",
            Self::RingFull => "ring_full",
            Self::NotFound => "not_found",
            Self::TooManyWaiting => "too_many_waiting",
            Self::NotAllowed => "not_allowed",
            Self::UpstreamSlow => "upstream_slow",
            Self::Failed => "failed",
            Self::Malformed => "malformed",
        }
    }
}

/// One answer that the kernel holds for a name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HeldAnswer {
    pub pods: usize,
    pub rcode: String,
    /// Each record's type and data, sorted.
    pub answer: Vec<String>,
}

/// The pod that a command is about.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PodAddresses {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// Whether the container runtime has noted which network namespace it has.
    pub is_noted: bool,
}

/// One pod's entry in the kernel. It has one for each of its addresses and each form of the query.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PodEntry {
    pub client: IpAddr,
    pub rcode: String,
    /// Whole records, with the TTLs that the pod would get now.
    pub answer: Vec<String>,
    pub age_seconds: u64,
    /// The lowest TTL that the pod would get now.
    pub ttl: Option<u32>,
    /// It is given only because of an outage.
    pub expired: bool,
}
