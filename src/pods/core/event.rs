//! What the core is told.

use std::ops::Range;

use super::cluster::ClusterDns;
use super::origin::Origin;
use super::record::{EntryRecord, Learned, Parent, ParentReply};
use crate::cache::Subjects;
use crate::cluster::PolicyChange;
use crate::pods::kernel::Time;
use crate::pods::kernel::layout::{Flow, PodSerial};
use crate::wire::Query;

pub enum Event<'a> {
    /// Time has passed. It comes at least every 50 ms while the server runs.
    Tick(Tick),
    /// The server is about to end, and takes no more queries.
    Stopping,

    PodAdded {
        pod: PodSerial,
        missed_replies: u32,
    },
    PodIdentified {
        pod: PodSerial,
        namespace: String,
    },
    PodRemoved(PodSerial),
    /// The program's count of replies that reached the pod and were not reported.
    RepliesMissed {
        pod: PodSerial,
        count: u32,
    },

    /// A pod's query has left for its server.
    Passed {
        origin: Origin,
        query: &'a Query<'a>,
    },
    /// A query that was handed over is to leave after all.
    SendOn {
        origin: Origin,
        query: &'a [u8],
        reason: SendOn,
    },
    /// The server's reply to a query that was handed over.
    OwnReply {
        origin: Origin,
        reply: Vec<u8>,
        was_sent_on: bool,
    },
    Arrived(Arrived<'a>),
    /// The program has answered this query from an expired entry.
    GaveExpired {
        origin: Origin,
        query: &'a [u8],
    },

    /// A NOERROR or NXDOMAIN reply has come. `entry` is `None` if it may not be cached, and then only the old entry is
    /// removed.
    Learned {
        origin: Origin,
        query: &'a Query<'a>,
        entry: Option<Learned<'a>>,
    },
    /// The entry in this slot has had hits.
    Used(u16),
    /// Removes the entries in these slots that have ended, and those that `is_outdated` names.
    Sweep {
        slots: Range<usize>,
        is_outdated: &'a dyn Fn(&EntryRecord) -> bool,
    },

    /// The Corefile has changed, so nothing that was learned under the old one holds.
    Reloaded {
        capacity: usize,
        watches_policies: bool,
    },
    /// The local names have changed, and this is their new generation.
    OwnDataChanged(u32),
    ClusterChanged(ClusterDns),
    PolicyChanged(PolicyChange),
    /// Changes of Services may have been missed.
    ServicesUnknown,

    /// The cluster's DNS has given NOERROR or NXDOMAIN to the node's probe that left at this time.
    ProbeAnswered {
        sent: Time,
    },
    /// A block that forwards elsewhere needs to know whether this pod can reach the cluster's DNS.
    CheckAccess(Origin),
    /// The node cannot reach the cluster's DNS, and needs to know whether its pods can.
    AskAsPods,

    /// A pod has had NXDOMAIN for a name below these parents, which are in order from the top.
    DeniedBelow(Vec<Parent>),
    /// The program has denied a name below one of these parents.
    ShortcutUsed(Vec<Parent>),
    ParentAnswered(Parent, ParentReply),
    /// Removes the denials that `is_outdated` names.
    SweepParents(&'a dyn Fn(&Parent, Subjects) -> bool),
}

#[derive(Debug, Clone, Copy)]
pub struct Tick {
    /// All reports from before this time have been handled.
    pub seen_until: Time,
    /// The program's time of the last NOERROR or NXDOMAIN from the cluster's DNS to any pod.
    pub answered: Time,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendOn {
    /// The name is not local, so the cluster's reply may be cached.
    NotOurs,
    /// The Corefile would have answered otherwise, so the cluster's reply is not cached.
    GivenUp,
    /// Like `GivenUp`, but the server's own reply may still come first.
    Racing,
}

/// A reply on its way into a pod.
pub struct Arrived<'a> {
    pub flow: Flow,
    pub time: Time,
    pub missed_replies: u32,
    /// If not, a sidecar-dns server on this node made the reply.
    pub is_from_network: bool,
    /// Shorter than `size` for a first fragment, or for a frame that was too long to copy.
    pub payload: &'a [u8],
    pub size: usize,
}
