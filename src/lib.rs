//! The inside of the `sidecar-dns` binary. This is not an API: modules are public only so that
//! tests, benchmarks and fuzz targets can reach them. ARCHITECTURE.md is the map.
#![doc(hidden)]

pub mod admin;
pub mod app;
pub mod cache;
pub mod cli;
pub mod config;
pub mod crypto;
pub mod files;
pub mod forward;
mod logging;
mod metrics;
pub mod pipeline;
pub mod server;
pub mod source;
mod sys;
mod timers;
pub mod wire;
pub mod zone;
