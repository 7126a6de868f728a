//! `forward`: asks upstreams.

mod handler;
mod parse;
mod tls;
mod validate;

use std::sync::Arc;

use super::{BlockSettings, Directive, Startup};
use crate::corefile::{Located, Node, Problem, Problems};
use crate::upstream::{self, Forwarder, Plan, Resolver, Settings, Target};
use crate::wire::DEFAULT_DATAGRAM;

const UNSET_CLUSTER_DNS: &str = "`__PILLAR__CLUSTER__DNS__` has no address; to serve this, set \
    $KUBE_DNS_UPSTREAM_SERVICE_HOST or $CLUSTER_DNS to that of the cluster's DNS";

#[derive(Debug, Clone, PartialEq)]
pub struct Forward(pub Settings);

impl Directive for Forward {
    const NAME: &'static str = "forward";
    const REPEATS: bool = true;
    const ANSWERS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let settings = parse::settings(node, &block.root, problems)?;
        block.forwards.push(settings.clone());
        Ok(Self(settings))
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        for (index, forward) in all.iter().enumerate() {
            if let Some(cause) = validate::unreachable(&forward.0, &all[..index], block) {
                problems
                    .add(forward.at.warning(format!("nothing can reach this `forward`: {cause}")));
            }
            validate::warn_of_targets(forward, block, problems);
        }
    }

    fn check_files(all: &[Located<Self>], problems: &mut Problems) {
        for forward in all {
            problems.keep(upstream::connector(&forward.0).map_err(|cause| forward.at.error(cause)));
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let forwarders = all.iter().map(|forward| start_forwarder(forward, startup));
        let forwarders = forwarders.collect::<Result<Vec<_>, _>>()?;
        if let Some(cache) = &startup.engines.cache {
            forwarders.iter().for_each(|forwarder| forwarder.flush_on_change(cache));
        }
        let errors = startup.errors.clone();
        let resolver = Arc::new(Resolver::new(
            forwarders,
            Box::new(move |asked, cause| errors(asked.name.view(), asked.record_type, cause)),
        ));
        startup.engines.resolver = Some(resolver.clone());
        startup.add_handler(handler::Forwarding(resolver));
        Ok(())
    }
}

/// Takes over the forwarder from before a reload, with its sockets and health, if its plan is the same.
fn start_forwarder(
    forward: &Located<Forward>,
    startup: &mut Startup<'_>,
) -> Result<Located<Arc<Forwarder>>, Problem> {
    let (settings, at, block) = (&forward.0, forward.at.clone(), startup.block);
    if settings.targets.contains(&Target::UnsetClusterDns) {
        return Err(at.error(UNSET_CLUSTER_DNS));
    }
    let has_host_name = settings.targets.iter().any(|target| matches!(target, Target::Host(_)));
    let plan = Plan {
        settings: settings.clone(),
        edns_size: block.bufsize.unwrap_or(DEFAULT_DATAGRAM),
        loop_zones: block.detect_loops.then(|| settings.from.intersection(&block.zones)),
        own_addresses: if has_host_name { startup.own_addresses.to_vec() } else { Vec::new() },
    };
    let old = startup.predecessor.and_then(|old| old.engines.resolver.as_ref());
    let value = match old.and_then(|old| old.forwarders.iter().find(|old| *old.plan == plan)) {
        Some(old) => old.value.clone(),
        None => Arc::new(Forwarder::start(
            Located { value: plan, at: at.clone() },
            &mut startup.pool.clusters,
            startup.runtime,
        )?),
    };
    Ok(Located { value, at })
}

#[cfg(test)]
mod tests;
