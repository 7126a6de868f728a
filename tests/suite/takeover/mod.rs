//! `--intercept` with real kube-proxy and CoreDNS, on a node without a kubelet.

mod daemonset;
mod deployment;
mod faults;
mod guards;
mod lifecycle;
mod migration;
mod other_kernels;
mod refusals;
mod sockets;

pub use other_kernels::serves_and_falls_back;
