//! The directives about the process: `health`, `ready`, `prometheus` and `reload`.

use std::net::SocketAddr;
use std::time::Duration;

use super::syntax::Node;
use super::{Problem, Problems, listen_address};

#[derive(Debug, Clone, PartialEq)]
pub struct Health {
    pub address: SocketAddr,
    pub lameduck: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Ready {
    pub address: SocketAddr,
    /// Become unready again while a source is out of sync.
    pub continuously: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reload {
    pub interval: Duration,
    pub jitter: Duration,
}

fn http_address(node: &Node, default: &str) -> Result<SocketAddr, Problem> {
    listen_address(node.optional("[ADDRESS]")?.unwrap_or(default))
        .map_err(|cause| node.error(cause))
}

pub(super) fn prometheus(node: &Node) -> Result<SocketAddr, Problem> {
    node.no_options()?;
    http_address(node, "localhost:9153")
}

impl Health {
    pub(super) fn parse(node: &Node, problems: &mut Problems) -> Result<Self, Problem> {
        let mut lameduck = Duration::ZERO;
        node.each_option(problems, |option| {
            if option.name() != "lameduck" {
                return Err(node.unknown_option(option, &["lameduck"]));
            }
            lameduck = option.duration(option.single("DURATION")?)?;
            Ok(())
        });
        Ok(Self { address: http_address(node, ":8080")?, lameduck })
    }
}

impl Ready {
    pub(super) fn parse(node: &Node, problems: &mut Problems) -> Result<Self, Problem> {
        let mut continuously = false;
        node.each_option(problems, |option| {
            continuously = match (option.name(), &option.arguments()[..]) {
                ("monitor", ["until-ready"]) => false,
                ("monitor", ["continuously"]) => true,
                ("monitor", _) => return Err(option.usage("until-ready|continuously")),
                _ => return Err(node.unknown_option(option, &["monitor"])),
            };
            Ok(())
        });
        Ok(Self { address: http_address(node, ":8181")?, continuously })
    }
}

impl Reload {
    pub(super) fn parse(node: &Node) -> Result<Self, Problem> {
        node.no_options()?;
        let (interval, jitter) = match node.arguments()[..] {
            [] => ("30s", "15s"),
            [interval] => (interval, "15s"),
            [interval, jitter] => (interval, jitter),
            _ => return Err(node.usage("[INTERVAL [JITTER]]")),
        };
        let interval = node.positive_duration(interval)?;
        Ok(Self { interval, jitter: node.duration(jitter)?.min(interval / 2) })
    }
}
