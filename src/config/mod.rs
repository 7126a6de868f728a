//! A whole Corefile, parsed by the directives and checked.

mod block;
mod validate;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

pub use block::BlockConfig;

use crate::cluster::ServiceName;
use crate::corefile::{self, Located, Location, Problems, Variables};
use crate::directive::ReloadPoll;

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Config {
    pub blocks: Vec<BlockConfig>,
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

pub struct Loaded {
    /// Absent if any problem is an error.
    pub config: Option<Config>,
    pub problems: Problems,
    /// As much as did parse, in place of a `config`.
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
        for parsed in config.blocks.iter().flat_map(|block| &block.directives) {
            parsed.check_files(&mut problems);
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
        let parse = |node| BlockConfig::parse(node, context.default_port, &mut problems);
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

    /// The Services that `bind` names.
    pub fn services(&self) -> BTreeSet<&ServiceName> {
        self.blocks.iter().flat_map(|block| &block.bind_services).map(|it| &it.value).collect()
    }

    /// A copy whose `bind` also has the cluster IPs that `lookup` gives for its Services.
    pub fn with_service_addresses(&self, lookup: impl Fn(&ServiceName) -> Vec<IpAddr>) -> Self {
        let mut config = self.clone();
        for BlockConfig { settings, .. } in &mut config.blocks {
            for Located { value: service, at } in settings.bind_services.clone() {
                for ip in lookup(&service) {
                    settings.bind_to(Located { value: (ip, 0).into(), at: at.clone() });
                }
            }
        }
        config
    }

    /// Whether another process may hold our ports, as in an upgrade.
    pub fn shares_ports(&self) -> bool {
        self.blocks.iter().any(|block| block.multisocket.is_some())
    }

    pub fn reload(&self) -> Option<ReloadPoll> {
        self.blocks.iter().filter_map(|block| block.reload).min_by_key(|reload| reload.interval)
    }

    pub fn lameduck(&self) -> std::time::Duration {
        let probes = self.blocks.iter().filter_map(|block| block.health.as_ref());
        probes.map(|health| health.lameduck).max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests;
