//! The inside of the `sidecar-dns` binary. This is not an API: modules are public only so that
//! tests, benchmarks and fuzz targets can reach them. ARCHITECTURE.md is the map.
#![doc(hidden)]

pub mod config;
pub mod source;
pub mod wire;
pub mod zone;
