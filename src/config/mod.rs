//! A whole Corefile, parsed by the directives and checked.

mod block;
mod validate;

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use crate::corefile::{self, Located, Location, Problems, Variables};
use crate::directive::{BlockSettings, Health, Multisocket, Prometheus, Ready, Reload, used_by};

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Config {
    pub blocks: Vec<BlockSettings>,
}

/// What a Corefile's meaning depends on besides its text.
pub struct Context<'a> {
    /// For server blocks that name no port.
    pub default_port: u16,
    pub environment: Variables<'a>,
}

impl Context<'_> {
    pub fn of_process(default_port: u16) -> Self {
        Self { default_port, environment: &|name| std::env::var(name).ok() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum HttpRoute {
    Health,
    Ready { continuously: bool },
    Metrics,
}

pub struct Loaded {
    /// Absent if any problem is an error.
    pub config: Option<Config>,
    pub problems: Problems,
    /// The part that did parse, if there is no `config`.
    rejected: Config,
}

impl Loaded {
    fn new(config: Config, mut problems: Problems) -> Self {
        problems.sort();
        match problems.has_errors() {
            true => Self { config: None, problems, rejected: config },
            false => Self { config: Some(config), problems, rejected: Config::default() },
        }
    }

    /// Also reads the files that the directives name, for what a start would find only later.
    pub fn with_files_checked(self) -> Self {
        let (config, mut problems) = (self.config.unwrap_or(self.rejected), self.problems);
        for block in &config.blocks {
            used_by(block).for_each(|directive| (directive.check_files)(block, &mut problems));
        }
        Self::new(config, problems)
    }
}

impl Config {
    pub fn from_file(path: &Path, context: &Context<'_>) -> Loaded {
        let name = path.display().to_string();
        match corefile::read_corefile(path) {
            Ok(text) => Self::from_text(&text, &name, context),
            Err(error) => {
                let cause = format!("cannot read the Corefile: {error}");
                Loaded::new(Self::default(), Location::whole_file(&name).error(cause).into())
            }
        }
    }

    /// `file` names the text in problems, and is where relative imports start from.
    pub fn from_text(text: &str, file: &str, context: &Context<'_>) -> Loaded {
        let mut problems = Problems::default();
        let nodes = corefile::expand(text, file, context.environment, &mut problems);
        let parse = |node| block::parse(node, context.default_port, &mut problems);
        let config = Self { blocks: nodes.iter().map(parse).collect() };
        if config.blocks.is_empty() && !problems.has_errors() {
            problems.add(
                Location::whole_file(file)
                    .error("there is no server block, such as `.:1053 { ... }`"),
            );
        }
        validate::find_conflicts(&config, &mut problems);
        Loaded::new(config, problems)
    }

    /// A copy in which each `bind service://` has the Service's cluster IPs.
    pub fn with_service_addresses(&self, ips: &[IpAddr]) -> Self {
        let mut config = self.clone();
        for block in &mut config.blocks {
            let Some(Located { at, .. }) = block.bind_services.first().cloned() else { continue };
            for &ip in ips {
                block.bind_to(Located { value: (ip, 0).into(), at: at.clone() });
            }
        }
        config
    }

    /// Whether another process may hold the same ports, as in an upgrade.
    pub fn shares_ports(&self) -> bool {
        self.blocks.iter().any(BlockSettings::has::<Multisocket>)
    }

    pub fn reload(&self) -> Option<Reload> {
        self.blocks.iter().filter_map(Reload::of).min_by_key(|reload| reload.interval)
    }

    pub fn lameduck(&self) -> Duration {
        self.blocks.iter().map(Health::lameduck).max().unwrap_or_default()
    }

    /// The HTTP routes, each with its address and the line that asks for it.
    pub fn http_routes(&self) -> Vec<(HttpRoute, SocketAddr, Location)> {
        let mut routes = Vec::new();
        for block in &self.blocks {
            routes.extend(Health::address(block).map(|it| (HttpRoute::Health, it.value, it.at)));
            for ready in block.all::<Ready>() {
                let route = HttpRoute::Ready { continuously: ready.continuously };
                routes.push((route, ready.address, ready.at.clone()));
            }
            for metrics in block.all::<Prometheus>() {
                routes.push((HttpRoute::Metrics, metrics.0, metrics.at.clone()));
            }
        }
        routes
    }
}

#[cfg(test)]
mod tests;
