//! `service_watch`: invalidates the block's cached answers about a Service when the Service changes.

use std::sync::Arc;

use super::block::ServiceWatchSettings;
use super::{BlockSettings, Directive, Startup, sources};
use crate::cache::Freshness;
use crate::cluster::cluster_domain;
use crate::corefile::{Located, Node, Problem, Problems, Zones};

#[derive(Debug, Clone, PartialEq)]
pub struct ServiceWatchDirective(ServiceWatchSettings);

impl Directive for ServiceWatchDirective {
    const NAME: &'static str = "service_watch";

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let zones = Zones::parse(node, &node.arguments(), &Zones::from_iter([cluster_domain()]))?;
        if zones.iter().any(|zone| zone.view().is_root() || zone.view().is_reverse()) {
            return Err(
                node.error("name the cluster's domain, as in `service_watch cluster.local`")
            );
        }
        let mut settings = ServiceWatchSettings { zones, kubeconfig: None };
        node.each_option_named("kubeconfig", problems, |option| {
            settings.kubeconfig = Some(sources::parse_kubeconfig(option, block)?);
            Ok(())
        });
        block.service_watch = Some(settings.clone());
        Ok(Self(settings))
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        if block.cache.is_none() {
            problems.add(all[0].at.warning("`service_watch` has no effect without `cache`"));
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let (Self(settings), Some(cache)) = (&all[0].value, &startup.engines.cache) else {
            return Ok(());
        };
        let watch = startup.pool.clusters.changes(&settings.kubeconfig);
        cache.freshness.get_or_init(|| Freshness {
            zones: settings.zones.clone(),
            changes: watch.changes().clone(),
        });
        watch.changes().add_holder(Arc::downgrade(cache) as _);
        startup.engines.service_watch = Some(watch);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn problems() {
        assert_errors(&[
            ("service_watch .", "name the cluster's domain"),
            ("service_watch in-addr.arpa", "name the cluster's domain"),
        ]);
        assert_warning("service_watch", 2, "no effect without `cache`");
    }
}
