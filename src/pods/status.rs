//! What `status` and `explain` say of the pods' cache, as `--json` has it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct KernelCacheStatus {
    pub interfaces: Vec<String>,
    /// Those that the program is attached in.
    pub pods: usize,
    /// Those that it could not be attached in.
    pub skipped_pods: usize,
    pub entries: usize,
    /// From entries, and from the denials of parent names.
    pub replies: u64,
    /// The parent names below which the program denies.
    pub denied_parents: usize,
    /// Of pods' queries that seemed lost.
    pub retries: u64,
    /// Queries whose answer came by a retry.
    pub saved: u64,
    pub given_up: BTreeMap<GiveUp, u64>,
    /// Whether the cluster's DNS answers no pod.
    pub outage: bool,
    /// Why it is off, or does not serve every pod.
    pub trouble: Option<String>,
    /// Why changes of network policies go unseen.
    pub policy_trouble: Option<String>,
}

/// Why a query that was meant for our server went to the cluster's DNS.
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
    /// Our upstream has failed, or a source has not been read yet.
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
    /// The least that the pod would get now.
    pub ttl: Option<u32>,
    /// It is given only because of an outage.
    pub expired: bool,
}
