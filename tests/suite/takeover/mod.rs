//! `--intercept` with real kube-proxy and CoreDNS, on a node without a kubelet.

mod daemonset;
mod faults;
pub mod fixture;
mod guards;
mod lifecycle;
mod migration;
mod refusals;
mod sockets;

pub use fixture::{assert_no_failure, assert_only_kills_failed, node_state};
