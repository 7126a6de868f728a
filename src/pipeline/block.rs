//! A running server block, and the one place where the order of its directives is laid down.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;

use super::Resolver;
use crate::cache::{Cache, Hit};
use crate::config::{self, Action, Problem};
use crate::source::{Pool, Sources, Tables};
use crate::wire::{Query, RecordType};
use crate::zone::Finding;

pub struct Block {
    pub config: config::Block,
    pub sources: Sources,
    pub resolver: Arc<Resolver>,
}

pub enum Decision<'a> {
    /// Never [`Action::Allow`].
    Acl(Action),
    Transfer,
    Local(Finding<'a>),
    /// Fresh or stale.
    Cached(&'a Cache, Hit),
    Forward,
}

impl Block {
    /// `previous` are the blocks before a reload, whose caches and upstreams are kept where they still fit.
    pub fn start(
        config: config::Block,
        pool: &mut Pool,
        previous: &[Arc<Self>],
        runtime: &Handle,
    ) -> Result<Self, Problem> {
        let shares_a_key =
            |block: &&Arc<Self>| block.config.keys.iter().any(|key| config.keys.contains(key));
        let mut predecessors = previous.iter().filter(shares_a_key);
        let predecessor = predecessors
            .clone()
            .find(|block| block.config.addresses_match(&config))
            .or(predecessors.next());
        let resolver =
            Resolver::start(&config, predecessor.map(|block| &*block.resolver), runtime)?;
        Ok(Self { sources: Sources::start(&config, pool)?, resolver: Arc::new(resolver), config })
    }

    /// Changes nothing, so `explain` can ask it too. `tables` are those of [`Self::sources`].
    #[inline]
    pub fn decide<'a>(
        &'a self,
        tables: &'a Tables<'_>,
        query: &Query<'_>,
        client: IpAddr,
        now: Instant,
    ) -> Decision<'a> {
        let name = query.name();
        let acls = self.config.acls.iter().filter(|acl| acl.zones.contains(name));
        let policy = acls
            .flat_map(|acl| &acl.policies)
            .find(|policy| policy.matches(query.record_type, client));
        if let Some(policy) = policy.filter(|policy| policy.action != Action::Allow) {
            return Decision::Acl(policy.action);
        }
        if matches!(query.record_type, RecordType::AXFR | RecordType::IXFR) {
            return Decision::Transfer;
        }
        // Before the cache, so that a name which appears is not hidden by a stored denial.
        if let Some(finding) = tables.find(name, query.record_type, client.is_loopback()) {
            return Decision::Local(finding);
        }
        if let Some(cache) = self.resolver.cache_for(name)
            && let Some(hit) = cache.lookup(query, now)
        {
            return Decision::Cached(cache, hit);
        }
        Decision::Forward
    }
}
