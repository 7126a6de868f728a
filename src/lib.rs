//! The inside of the `sidecar-dns` binary. This is not an API. ARCHITECTURE.md is the map.
#![doc(hidden)]

mod admin;
mod app;
mod cache;
mod chain;
mod changes;
mod cli;
mod cluster;
mod config;
mod corefile;
mod crypto;
mod daemon;
mod directive;
mod files;
mod logging;
mod metrics;
mod node;
mod pattern;
mod pipeline;
mod pod_names;
mod pods;
mod server;
mod shortcut;
mod source;
mod sys;
mod tasks;
#[cfg(test)]
mod testing;
mod traffic;
mod upstream;
mod wire;
mod zone;

pub use cli::main;

/// Only what tests, benchmarks and fuzz targets use, so that the compiler finds all other dead code.
pub mod internals {
    pub use crate::cluster::{
        Clusters, Kubeconfig, PolicyChange, ServiceEndpoint, ServiceState, ServiceView,
        ServiceWatch,
    };
    pub use crate::config::{Config, Context};
    pub use crate::corefile::quote;
    pub use crate::crypto::provider;
    pub use crate::directive::Hosts;
    pub use crate::files::decode;
    pub use crate::pipeline::{Arrival, Outcome, Pipeline, Router};
    pub use crate::server::sockets::Presence;
    pub use crate::server::{Environment, Listener, sockets};
    pub use crate::source::Pool;
    pub use crate::source::endpoints::state::{decode as decode_state, encode as encode_state};
    pub use crate::wire::{
        Answer, Flags, Form, HEADER_SIZE, Lookup, MAX_DATAGRAM, Name, NameRef, Protocol, Query,
        Question, Rcode, RecordType, ResourceRecord, Sections, Style, Ttl, escape, parse_reply,
        read_u16, write_reply,
    };
    pub use crate::zone::file::{FileZone, read as read_zone};
    pub use crate::zone::hosts_file::parse as parse_hosts;
    pub use crate::zone::{Authority, Input, Layer, Loopback, Record, Records, Scope, SourceKind};
}
