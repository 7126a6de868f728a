//! The fixture for tests of pods in network namespaces. Use it within [`crate::namespace::isolated`], whose
//! namespace is the node.
//!
//! ```text
//! pod  ── veth0 ─────┐
//!                    ├─ node ── vethdns ── cluster DNS: CoreDNS, or a script
//! twin ── vethtwin ──┘
//! ```
//!
//! A NAT rule on the node leads the `kube-dns` addresses, [`V4`] and [`V6`], to the cluster DNS.
//!
//! | To get | Call |
//! |---|---|
//! | A node with CoreDNS and our server | [`Node::start`] |
//! | The same with a scripted cluster DNS | [`Node::scripted`] |
//! | A node on which the test starts servers itself | [`BareNode`] |
//! | Another Corefile, mode, flag or user for the server | [`SidecarBuilder`] |
//! | A real API server and kube-proxy in place of the NAT rule | [`crate::node::network::Network`] and [`SidecarBuilder::shipped`] |

mod client;
mod coredns;
mod faults;
mod network;
mod scripted;
mod server;
mod status;

use std::net::UdpSocket;

pub use self::{client::*, coredns::*, faults::*, network::*, scripted::*, server::*, status::*};
use crate::dns::Message;
use crate::node::pod::Pod;
use crate::scripted::{Exchange, Scripted};
use crate::sidecar::Sidecar;
use crate::wait::{PATIENCE, wait_for};

/// A node before our server starts.
pub struct BareNode<Dns = ClusterDns> {
    pub pod: Pod,
    pub twin: Pod,
    pub dns: Dns,
}

impl BareNode {
    pub fn start() -> Self {
        let node = Self::with_dns(ClusterDns::start);
        for server in [V4, V6] {
            ask(&client(&node.pod, server), &query(UNCACHED));
        }
        node
    }
}

impl BareNode<Scripted> {
    /// The first script is [`answer_unless_held`].
    pub fn scripted() -> Self {
        let node = Self::with_dns(|pod| serve_in(pod, answer_unless_held));
        // Before Linux 6.6, a pod gets the program only after it has sent a packet.
        [&node.pod, &node.twin].into_iter().for_each(introduce);
        node
    }
}

impl<Dns> BareNode<Dns> {
    /// `start_dns` is given the pod that the `kube-dns` addresses lead to.
    pub fn with_dns(start_dns: impl FnOnce(&Pod) -> Dns) -> Self {
        let (pod, twin) =
            (Pod::behind_veth("veth0", 2), Pod::behind_veth("vethtwin", 9).unlisted());
        Self { pod, twin, dns: start_dns(&network::add_dns_pod()) }
    }

    /// Returns once the pod has the program.
    pub fn serve(self, sidecar: SidecarBuilder) -> Node<Dns> {
        let server = sidecar.start();
        wait_for_interface(&server, "veth0");
        Node { server, pod: self.pod, twin: self.twin, dns: self.dns }
    }
}

pub struct Node<Dns = ClusterDns> {
    pub server: Sidecar,
    /// At [`POD`].
    pub pod: Pod,
    /// It never gets the program, so it shows what would happen without our server.
    pub twin: Pod,
    pub dns: Dns,
}

impl Node {
    pub fn start(sidecar: SidecarBuilder) -> Self {
        BareNode::start().serve(sidecar)
    }
}

impl Node<Scripted> {
    pub fn scripted(sidecar: SidecarBuilder) -> Self {
        let node = BareNode::scripted().serve(sidecar);
        introduce(&node.pod);
        node
    }

    pub fn add_introduced_pod(&self, host: u8) -> Pod {
        let pod = self.add_pod(host);
        introduce(&pod);
        pod
    }

    /// Sends a query for a `held` name, and gives it and its first retry as the cluster's DNS got them.
    #[track_caller]
    pub fn wait_for_retry(&self, socket: &UdpSocket, query: &Message) -> [Exchange; 2] {
        send(socket, query);
        let (name, port) = (query.queries[0].name.to_ascii(), socket.local_addr().unwrap().port());
        wait_for(&format!("a retry of {name}"), PATIENCE, || {
            let received = self.dns.received_for(&name);
            let find =
                |is_own| received.iter().find(|it| (it.peer.port() == port) == is_own).cloned();
            Some([find(true)?, find(false)?])
        })
    }

    /// Answers the query for `name` and all its retries so far.
    pub fn answer_all(&self, name: &str) {
        self.dns.received_for(&format!("{name}.")).iter().for_each(answer);
    }

    /// How many ICMP errors the cluster's DNS has had.
    pub fn errors_at_dns(&self) -> u64 {
        icmp_errors(&dns_pod())
    }
}

impl<Dns> Node<Dns> {
    /// A socket of the pod's that talks to [`V4`].
    pub fn client(&self) -> UdpSocket {
        client(&self.pod, V4)
    }

    /// At 203.0.113.HOST, behind `vethHOST`. Returns once it has the program.
    #[track_caller]
    pub fn add_pod(&self, host: u8) -> Pod {
        let interface = format!("veth{host}");
        let pod = Pod::behind_veth(&interface, host);
        wait_for_interface(&self.server, &interface);
        pod
    }

    #[track_caller]
    pub fn ask_kernel(&self, socket: &UdpSocket, query: &Message) -> Message {
        ask_kernel(&self.server, socket, query)
    }

    pub fn kernel_replies(&self) -> u64 {
        kernel_replies(&self.server)
    }
}
