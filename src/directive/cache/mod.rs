//! `cache`: serves stored upstream answers, and caps the TTLs of local answers.

mod handler;
mod metrics;
mod parse;

use std::sync::Arc;

use handler::{Cached, TtlCap};
use metrics::Counters;

use super::{BlockSettings, Directive, Predecessor, Startup};
use crate::cache::{self, CacheSettings};
use crate::corefile::{Located, Node, Problem, Problems};

#[derive(Debug, Clone, PartialEq)]
pub struct Cache(pub CacheSettings);

impl Directive for Cache {
    const NAME: &'static str = "cache";

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let settings = parse::settings(node, &block.zones, problems);
        block.cache = Some(settings.clone());
        Ok(Self(settings))
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let settings = &all[0].0;
        let kept = startup.predecessor.and_then(|it| still_valid(it, startup.block));
        let cache = kept.unwrap_or_else(|| Arc::new(cache::Cache::new(settings.clone())));
        startup.engines.cache = Some(cache.clone());
        let counters =
            startup.server_counters(|server| Arc::new(Counters::new(server, &settings.zones)));
        startup.add_handler(Cached { cache, counters, runtime: startup.runtime.clone() });
        Ok(())
    }
}

/// The cache from before a reload, unless its settings or the block's upstreams have changed.
fn still_valid(old: Predecessor<'_>, block: &BlockSettings) -> Option<Arc<cache::Cache>> {
    let (before, now) = (&old.settings.forwards, &block.forwards);
    let asks_the_same =
        before.len() == now.len() && before.iter().zip(now).all(|(old, new)| old.routes_like(new));
    let keeps_alike =
        (&old.settings.cache, &old.settings.service_watch) == (&block.cache, &block.service_watch);
    old.engines.cache.clone().filter(|_| asks_the_same && keeps_alike)
}

/// Adds [`TtlCap`] at the place where CoreDNS has its cache: before the directives that answer from local data.
pub(super) fn cap_local_ttls(startup: &mut Startup<'_>) {
    let has_local_answers = startup.block.answering().any(|it| !matches!(it, "acl" | "forward"));
    if let Some(settings) = startup.block.cache.as_ref().filter(|_| has_local_answers) {
        startup.add_handler(TtlCap(settings.clone()));
    }
}

#[cfg(test)]
mod tests;
