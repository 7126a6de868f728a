//! Corefile text to a typed, validated model.
//!
//! Text passes through `lexer` (words), `syntax` (a tree), `imports` (snippets and files expanded) and
//! `block` (one parser a directive). `traps` then looks at the whole. Every stage reports to the same
//! list of problems and goes on, so that one run shows them all.

mod acl;
mod admin;
mod bind;
mod block;
mod cache;
mod endpoints;
mod forward;
mod hosts;
mod imports;
mod lexer;
mod logging;
mod problem;
mod scope;
mod syntax;
mod tls;
mod traps;
mod unsupported;
mod values;

use std::path::Path;

pub use acl::{Acl, Action, Policy};
pub use admin::{Health, Ready, Reload};
pub use block::{Block, BlockKey, DIRECTIVES};
pub use cache::{CacheSettings, Prefetch, ServeStale, StoreSettings};
pub use endpoints::{ClusterWatch, Endpoints, Kubeconfig, ServiceNames};
pub use forward::{Forward, HealthCheck, Selection, Target, Transport, UpstreamAddress};
pub use hosts::{Hosts, HostsEntry, HostsFile, Loopback, hosts_line};
pub use lexer::{Environment, quote};
pub use logging::{Consolidate, Errors, LogClass, LogField, LogPart, QueryLog};
pub use problem::{Located, Location, Problem, Problems, Severity};
pub use scope::{Scope, ZonePattern, Zones};
pub use tls::{ClientIdentity, Tls};
pub use values::{listen_address, overlap};

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub blocks: Vec<Block>,
}

/// What a Corefile's meaning depends on besides its text.
pub struct Context<'a> {
    /// For server blocks that name no port.
    pub default_port: u16,
    pub environment: Environment<'a>,
}

impl Context<'_> {
    pub fn of_process(default_port: u16) -> Self {
        Self { default_port, environment: &|name| std::env::var(name).ok() }
    }
}

pub struct Loaded {
    /// Absent if any problem is an error.
    pub config: Option<Config>,
    pub problems: Problems,
}

impl Config {
    pub fn from_file(path: &Path, context: &Context<'_>) -> Loaded {
        let name = path.display().to_string();
        match imports::read_corefile(path) {
            Ok(text) => Self::from_text(&text, &name, context),
            Err(error) => {
                let mut problems = Problems::default();
                problems.add(
                    Location::whole_file(&name).error(format!("cannot read the Corefile: {error}")),
                );
                Loaded { config: None, problems }
            }
        }
    }

    /// `file` names the text in problems, and is where relative imports start from.
    pub fn from_text(text: &str, file: &str, context: &Context<'_>) -> Loaded {
        let mut problems = Problems::default();
        let nodes = imports::expand(text, file, context.environment, &mut problems);
        let blocks = nodes.iter().map(|node| Block::parse(node, context, &mut problems)).collect();
        let config = Self { blocks };
        if config.blocks.is_empty() && !problems.has_errors() {
            problems.add(
                Location::whole_file(file)
                    .error("there is no server block, such as `.:1053 { ... }`"),
            );
        }
        traps::inspect(&config, &mut problems);
        problems.sort();
        Loaded { config: (!problems.has_errors()).then_some(config), problems }
    }

    /// Whether another process may hold our ports, as in an upgrade.
    pub fn shares_ports(&self) -> bool {
        self.blocks.iter().any(|block| block.multisocket.is_some())
    }

    pub fn reload(&self) -> Option<Reload> {
        self.blocks.iter().filter_map(|block| block.reload).min_by_key(|reload| reload.interval)
    }

    pub fn lameduck(&self) -> std::time::Duration {
        let probes = self.blocks.iter().filter_map(|block| block.health.as_ref());
        probes.map(|health| health.lameduck).max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests;
