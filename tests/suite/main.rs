//! The built binary on real sockets.
//!
//! A test that needs more than Rust says so as `#[ignore = "needs dig nsd"]`. Each word is a program,
//! `namespaces` or `root`; `tests/run` reads these to run what it can and to list what it cannot.

mod alerts;
mod cli;
mod coredns;
mod directives;
mod docs;
mod forwarding;
mod kernel_cache;
mod kubernetes;
mod layers;
mod limits;
mod log_text;
mod manifests;
mod node;
mod on_call;
mod outside;
mod packaging;
mod packets;
mod parsers;
mod released;
mod search_shortcut;
mod serving;
mod setup_node;
mod soak;
mod successor;
mod takeover;
mod transparent;
mod vm;

use testbed::pods::SidecarBuilder;
use testbed::sidecar::Site;

fn site() -> Site {
    Site::new(env!("CARGO_BIN_EXE_sidecar-dns"))
}

/// The built server, for a node of [`testbed::pods`].
fn sidecar() -> SidecarBuilder {
    SidecarBuilder::new(site())
}
