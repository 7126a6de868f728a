//! The directives one by one, on the built binary.

mod inner_lookups;
mod logs;
mod metrics;
mod probes;
mod replies;
mod rewrite;
mod sockets;
mod upstream_options;
mod zone_answers;
mod zone_files;

pub use metrics::exercised;

/// Owns `k8s.local`, and holds `a.k8s.local`.
const INLINE_HOSTS: &str = "hosts absent k8s.local {\n192.0.2.1 a.k8s.local\n}";
