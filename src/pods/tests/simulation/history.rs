//! What could be seen from outside our server in one run.

use super::clients::Lookup;
use super::cluster::{Load, Name};
use super::schedule::{Ms, PodIndex};
use crate::pods::tests::messages::Content;
use crate::wire::RecordType;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Network,
    Kernel,
    Retry,
    OwnData,
}

#[derive(Debug, Clone, Copy)]
pub struct Reply {
    pub at: Ms,
    pub pod: PodIndex,
    pub name: Name,
    pub record_type: RecordType,
    pub content: Content,
    pub ttl: u32,
    pub origin: Origin,
}

/// One record type of one lookup.
#[derive(Debug, Clone, Copy)]
pub struct Outcome {
    pub lookup: Lookup,
    /// Absent without NOERROR or NXDOMAIN.
    pub answer: Option<(Ms, Content)>,
    /// It was handed to a server that had just stopped running.
    pub met_stalled_server: bool,
}

#[derive(Default)]
pub struct History {
    /// In the order of the schedule's lookups.
    pub outcomes: Vec<Outcome>,
    /// All that pods' resolvers got.
    pub replies: Vec<Reply>,
    /// NOERROR and NXDOMAIN from the cluster's DNS that came to a pod's interface, for the pod or for us.
    pub from_cluster: Vec<Reply>,
    /// When the same came to the node.
    pub node_answered: Vec<Ms>,
    /// When any pod's query left for the cluster's DNS.
    pub queries_left: Vec<Ms>,
    pub asked_second_server: Vec<(Ms, PodIndex)>,
    /// When the cluster's DNS began or ceased to be in real trouble.
    pub trouble: Vec<(Ms, bool)>,
    /// Each pod's deny-all policy came or went.
    pub denied: Vec<(Ms, PodIndex, bool)>,
    pub load: Load,
    /// Packets that should not have been.
    pub stray_packets: Vec<String>,
    pub misrouted_packets: Vec<String>,
}
