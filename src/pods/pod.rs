//! What the server knows of one pod.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use foldhash::fast::RandomState;
use tokio::sync::Semaphore;

use super::entries::Owner;
use super::frame::{self, Datagram, Host};
use super::layout::{Event, ID_SIZE, OwnQuery, PodSerial, ViewId};
use super::outage::Contact;
use super::retry::{Retries, Tries};
use super::trust::Trust;
use crate::sys::bpf;

/// Of each: queries that passed and have no reply yet, ours in its name, and queries that wait in the server.
pub const MAX_OUTSTANDING: usize = 256;

pub struct Pod {
    pub interfaces: Vec<String>,
    pub socket: OwnedFd,
    pub pending: HashMap<Flow, Pending, RandomState>,
    /// By the address that the pod asks from, since a policy may tell those apart.
    pub trust: HashMap<IpAddr, Trust, RandomState>,
    pub waiting: Arc<Semaphore>,
    /// Shows how to send a query in its name.
    pub last_query: Option<Origin>,
    pub contact: Contact,
    pub retries: Retries,
}

impl Pod {
    pub fn new(interfaces: Vec<String>, socket: OwnedFd) -> Self {
        let (pending, trust, contact, retries) = Default::default();
        Self {
            interfaces,
            socket,
            pending,
            trust,
            contact,
            retries,
            last_query: None,
            waiting: Arc::new(Semaphore::new(MAX_OUTSTANDING)),
        }
    }

    /// Sends a query out of the pod, as if the pod had.
    pub fn send_query(&self, origin: &Origin, query: &[u8]) {
        self.send(origin, &frame::build(origin.client, origin.server, query));
    }

    /// The program turns it around, so it arrives as if from the server that was asked.
    pub fn send_reply(&self, origin: &Origin, reply: &[u8]) {
        self.send(origin, &frame::build(origin.server, origin.client, reply));
    }

    fn send(&self, origin: &Origin, frame: &[u8]) {
        // It fails if the interface is down or gone, and then the pod's own packets would fail too.
        let _ = bpf::send_frame(self.socket.as_fd(), origin.interface, frame);
    }
}

/// Where and when a query left.
#[derive(Clone, Copy)]
pub struct Origin {
    pub pod: PodSerial,
    pub interface: u32,
    pub view: ViewId,
    pub client: Host,
    pub server: Host,
    pub time_ns: u64,
    /// The program's counts at that time.
    pub generation: u32,
    pub missed_replies: u32,
}

impl Origin {
    pub fn of(event: &Event, query: &Datagram<'_>) -> Self {
        let Event { pod, interface, view, time_ns, generation, missed_replies, .. } = *event;
        Self {
            pod,
            interface,
            view,
            client: query.from,
            server: query.to,
            time_ns,
            generation,
            missed_replies,
        }
    }

    pub fn owner(&self) -> Owner {
        Owner { pod: self.pod, client: self.client.address.ip(), view: self.view }
    }
}

/// What a reply has in common with its query, apart from the question.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub id: [u8; ID_SIZE],
}

impl Flow {
    pub fn new(client: Host, server: Host, message: &[u8]) -> Option<Self> {
        Some(Self { client: client.address, server: server.address, id: *message.first_chunk()? })
    }

    pub fn own_query(&self, pod: PodSerial) -> OwnQuery {
        OwnQuery { pod, port: self.client.port(), id: self.id }
    }
}

/// A query that is on its way.
pub struct Pending {
    pub origin: Origin,
    pub query: Box<[u8]>,
    pub purpose: Purpose,
    pub tries: Tries,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The pod's query, whose reply becomes an entry.
    Keep,
    /// The pod's query, which the Corefile would have answered otherwise.
    Observe,
    /// Ours, to see whether the pod can reach the cluster's DNS.
    Probe,
    /// Ours, a copy of this query of the pod's.
    Retry(Flow),
}

impl Purpose {
    /// Whether the reply is kept from the pod.
    pub fn is_own(self) -> bool {
        matches!(self, Self::Probe | Self::Retry(_))
    }
}
