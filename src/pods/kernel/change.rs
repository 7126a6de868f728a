//! All that the server does to the maps and to pods. The simulator's model of the programs takes the same changes.

use super::entry::{EntrySize, KernelEntry};
use super::frame::Host;
use super::layout::{Denial, EntryKey, Flow, PodSerial, Signature, ViewId};
use super::time::Time;
use crate::wire::Name;

/// [`super::layout::Shared`] says what each time means.
#[derive(Clone)]
pub enum Change {
    Heartbeat {
        until: Time,
        watched_from: Time,
    },
    ServicesSince(Time),
    EntriesSince(PodSerial, Time),
    OutageSince(PodSerial, Time),
    StoreEntry(Box<EntryKey>, KernelEntry),
    RemoveEntry(Box<EntryKey>, EntrySize),
    StoreDenial(ViewId, Name, Box<Denial>),
    RemoveDenial(ViewId, Name),
    /// From now on, a reply in this flow reaches the pod only if it can take a ticket.
    AddGate {
        flow: Flow,
        until: Time,
        adds_ticket: bool,
    },
    RemoveGate {
        flow: Flow,
        is_pod_s_last: bool,
    },
    Send(Packet),
}

/// A datagram that the server sends on a pod's interface. The program turns a reply around, so that it arrives.
#[derive(Debug, Clone)]
pub struct Packet {
    pub pod: PodSerial,
    pub interface: u32,
    pub from: Host,
    pub to: Host,
    /// Absent on a query of the pod's own that is sent on.
    pub signature: Option<Signature>,
    pub payload: Vec<u8>,
}
