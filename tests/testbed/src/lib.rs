//! Real servers, clients and namespaces for the tests and benchmarks.
//!
//! Everything here panics on failure, with a message that says what was being attempted.

pub mod cluster;
pub mod coredns;
pub mod dns;
pub mod http;
pub mod https;
pub mod jail;
pub mod namespace;
pub mod net;
pub mod node;
pub mod peers;
pub mod pki;
pub mod pods;
pub mod process;
pub mod prometheus;
pub mod scratch;
pub mod scripted;
pub mod sidecar;
pub mod steady;
pub mod stream;
pub mod tls_front;
pub mod vm;
pub mod wait;
