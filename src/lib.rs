//! The inside of the `sidecar-dns` binary. This is not an API: modules are public only so that
//! tests, benchmarks and fuzz targets can reach them. ARCHITECTURE.md is the map.
#![doc(hidden)]

mod admin;
pub mod app;
pub mod cache;
mod chain;
mod changes;
pub mod cli;
pub mod config;
pub mod corefile;
pub mod crypto;
mod daemon;
pub mod directive;
pub mod files;
mod logging;
mod metrics;
mod node;
pub mod pipeline;
pub mod pods;
pub mod server;
pub mod source;
mod sys;
#[cfg(test)]
mod testing;
mod timers;
mod traffic;
mod upstream;
pub mod wire;
pub mod zone;
