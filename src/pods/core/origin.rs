//! Where a query came from, and the packets that go with it.

use std::net::{IpAddr, SocketAddr};

use crate::pods::kernel::frame::Host;
use crate::pods::kernel::layout::{Flow, PodSerial, Report, ServerView, Signature, ViewId};
use crate::pods::kernel::{Packet, Time};

/// Where and when a query left.
#[derive(Debug, Clone, Copy)]
pub struct Origin {
    pub pod: PodSerial,
    pub interface: u32,
    pub view: ServerView,
    pub client: Host,
    pub server: Host,
    pub time: Time,
    /// The program's generation and its count of missed replies, as the query left.
    pub generation: u32,
    pub missed_replies: u32,
    /// Another sidecar-dns server, as in an upgrade, waits for the reply too and does the retrying.
    pub is_claimed: bool,
    /// The query would have been answered on the node, but for `--observe-only`.
    pub is_avoidable: bool,
}

/// Who an entry is for. A policy or a view may tell a pod's addresses apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner {
    pub pod: PodSerial,
    pub client: IpAddr,
    pub view: ViewId,
}

impl Origin {
    pub fn new(report: &Report, is_intercepted: bool, client: Host, server: Host) -> Self {
        Self {
            pod: report.pod,
            interface: report.interface,
            view: ServerView { id: report.view, is_intercepted },
            client,
            server,
            time: report.time,
            generation: report.generation,
            missed_replies: report.missed_replies,
            is_claimed: report.is_claimed,
            is_avoidable: false,
        }
    }

    pub fn owner(&self) -> Owner {
        Owner { pod: self.pod, client: self.client.address.ip(), view: self.view.id }
    }

    /// `message` is the query or its reply.
    pub fn flow(&self, message: &[u8]) -> Flow {
        Flow::new(self.pod, self.client.address, self.server.address, message)
    }

    pub(super) fn redirected(mut self, port: u16, server: SocketAddr, time: Time) -> Self {
        self.client.address.set_port(port);
        (self.server.address, self.time) = (server, time);
        self
    }

    /// A query from the pod's address. It leaves as the pod's own packets do, so the pod's network policy applies.
    pub(super) fn query(&self, signature: Option<Signature>, payload: Vec<u8>) -> Packet {
        let Self { pod, interface, client, server, .. } = *self;
        Packet { pod, interface, from: client, to: server, signature, payload }
    }

    pub(super) fn reply(&self, signature: Signature, payload: Vec<u8>) -> Packet {
        Packet { from: self.server, to: self.client, ..self.query(Some(signature), payload) }
    }
}
