//! The directives around the answer: probes, metrics, logs, access and sockets.

mod logs;
mod metrics;
mod probes;
mod replies;
mod sockets;

/// Owns `k8s.local`, and holds `a.k8s.local`.
const INLINE_HOSTS: &str = "hosts absent k8s.local {\n192.0.2.1 a.k8s.local\n}";
