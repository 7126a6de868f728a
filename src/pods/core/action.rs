//! What the core asks the driver to do.

use std::net::SocketAddr;

use super::origin::{Origin, Owner};
use super::record::{EntryRecord, Parent};
use crate::pods::kernel::{Change, Time};
use crate::wire::{StoredAnswer, Written};

pub enum Action {
    Kernel(Change),
    /// An entry was removed. Its slot's remaining hits must be counted for this record before the slot is reused.
    Vacated(u16, EntryRecord),
    Answered(Box<Answered>),
    /// A query that left has had no reply for as long as a client waits.
    Unanswered {
        origin: Origin,
        query: Box<[u8]>,
    },
    /// The node is to ask the cluster's DNS at this address.
    Probe(SocketAddr),
    /// The node is to ask the cluster's DNS at this address whether the parent exists.
    AskParent(SocketAddr, Parent),
    /// `Core::access` now has a verdict.
    AccessSettled(Owner),
}

/// A pod has had the reply to a query that left.
pub struct Answered {
    pub origin: Origin,
    pub query: Box<[u8]>,
    /// The address that replied. After a retry, it may differ from the one that the pod asked.
    pub server: SocketAddr,
    /// Whether the reply is a retry's.
    pub is_rescued: bool,
    pub time: Time,
    pub written: Written,
    /// Absent if the reply is malformed, or has come in fragments.
    pub answer: Option<StoredAnswer>,
    /// Present if the reply may be kept.
    pub message: Option<Vec<u8>>,
}
