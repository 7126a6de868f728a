//! `--kernel-cache`, as a pod behind a veth sees it. These tests need the feature `kernel-cache`.

mod changes;
mod differential;
mod lifecycle;
mod packets;
mod replies;
mod watching;

use std::time::Duration;

use testbed::pods::Node;

/// How long the kernel may lag behind a change.
const LAG: Duration = Duration::from_millis(50);

/// The server has a file `zone`, for `file zone zone.test`.
fn start(directives: &str) -> Node {
    let zone =
        "@ 60 SOA ns admin 1 60 60 60 60\nwww 60 A 192.0.2.80\nout 60 CNAME short.example.org.\n";
    Node::start(crate::sidecar().listening(directives).file("zone", zone))
}
