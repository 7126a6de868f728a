//! Reading the kernel cache's state, and waiting for it.

use std::net::UdpSocket;

use serde_json::Value;

use super::client::{ask, client, query};
use crate::dns::{self, Message};
use crate::node::CLUSTER_DNS;
use crate::node::network::{Network, SERVICE_NAME};
use crate::node::pod::Pod;
use crate::sidecar::Sidecar;
use crate::wait::{PATIENCE, wait_for, wait_until};

/// The kernel cache's part of `status`. The server handles all pending events before it replies.
pub fn status(server: &Sidecar) -> Value {
    let output = server.control(&["status", "--json"]);
    serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()["kernel_cache"].take()
}

/// The queries for our server that went to CoreDNS instead, for this reason.
#[track_caller]
pub fn given_up(server: &Sidecar, reason: &str) -> u64 {
    status(server)["given_up"][reason].as_u64().expect(reason)
}

#[track_caller]
pub fn wait_for_expiry(server: &Sidecar) {
    wait_until("the entries to expire", || status(server)["entries"] == 0);
}

#[track_caller]
pub fn wait_for_interface(server: &Sidecar, name: &str) {
    let has_it =
        |status: Value| status["interfaces"].as_array().is_some_and(|it| it.contains(&name.into()));
    wait_until(&format!("the program on {name}"), || has_it(status(server)));
}

/// Like [`status`], this makes the server handle all pending events.
pub(super) fn kernel_replies(server: &Sidecar) -> u64 {
    server.metric("sidecar_dns_kernel_cache_replies_total", &[]) as u64
}

/// Repeats the query until the kernel answers it, and gives that reply.
#[track_caller]
pub fn ask_kernel(server: &Sidecar, socket: &UdpSocket, query: &Message) -> Message {
    wait_for(&format!("the kernel to answer {}", query.queries[0]), PATIENCE, || {
        let (before, reply) = (kernel_replies(server), ask(socket, query));
        (kernel_replies(server) > before).then_some(reply)
    })
}

/// Leaves each socket's pod with an expired entry for each name.
#[track_caller]
pub fn let_expire(server: &Sidecar, sockets: &[&UdpSocket], names: &[&str]) {
    for socket in sockets {
        names.iter().for_each(|name| drop(ask_kernel(server, socket, &query(name))));
    }
    wait_for_expiry(server);
}

/// The pod gets `address` at its first try, and later gets it from the kernel.
#[track_caller]
pub fn assert_answered_and_kept(server: &Sidecar, socket: &UdpSocket, name: &str, address: &str) {
    assert_eq!(dns::answers(&ask(socket, &query(name))), [address], "{name} at {socket:?}");
    assert_eq!(dns::answers(&ask_kernel(server, socket, &query(name))), [address]);
}

/// Checks that for a Service's name, an outside name and the API server's name.
#[track_caller]
pub fn assert_served(network: &Network, server: &Sidecar, pod: &Pod, address: &str) {
    let (socket, cluster) = (client(pod, address), &network.cluster);
    for (name, expected) in [
        (SERVICE_NAME, CLUSTER_DNS),
        ("www.example.com", "192.0.2.80"),
        (&cluster.host(), &cluster.options.address.to_string()),
    ] {
        assert_answered_and_kept(server, &socket, name, expected);
    }
}
