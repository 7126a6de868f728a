//! `search_shortcut`: answers NXDOMAIN for a pod's search-list expansions without asking the cluster's DNS.

mod handler;

use std::sync::Arc;
use std::time::Duration;

use self::handler::Denier;
use super::{BlockSettings, Directive, Startup};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::metrics::{Counter, Series};
use crate::shortcut::{CorefileSettings, ForwardTarget, Shortcut, Switch};
use crate::upstream::Target;
use crate::wire::{Name, NameRef};

const DENIALS: &str = "sidecar_dns_search_shortcut_denials_total";
/// A kubelet takes up to 90 s to update a mounted ConfigMap, unless its `syncFrequency` is changed.
const SETTLE: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, PartialEq)]
pub struct SearchShortcut {
    zones: Zones,
    /// The ConfigMap whose Corefile decides whether the shortcut is on. Without one, it is always on.
    corefile: Option<CorefileSettings>,
}

impl Directive for SearchShortcut {
    const NAME: &'static str = "search_shortcut";

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let mut zones = Zones::parse(node, &node.arguments(), &block.zones)?;
        // CoreDNS's `kubernetes` plugin gives NXDOMAIN for every ancestor of an existing reverse name.
        let is_reverse = |zone: &Name| zone.view().labels().last() == Some(b"arpa");
        if node.arguments().is_empty() {
            zones = zones.iter().filter(|zone| !is_reverse(zone)).cloned().collect();
        }
        if zones.is_empty() || zones.iter().any(is_reverse) || zones.contains(NameRef::ROOT) {
            return Err(
                node.error("name the cluster's domain, as in `search_shortcut cluster.local`")
            );
        }
        let (mut config_map, mut settle) = (None, SETTLE);
        node.each_option(problems, |option| {
            match option.name() {
                "corefile" => {
                    let name = option.single("NAMESPACE/CONFIGMAP")?.parse();
                    config_map = Some(name.map_err(|cause| option.error(cause))?);
                }
                "settle" if node.children().iter().all(|it| it.name() != "corefile") => {
                    return Err(option.error("it needs `corefile`"));
                }
                "settle" => settle = option.duration(option.single("DURATION")?)?,
                _ => return Err(node.unknown_option(option, &["corefile", "settle"])),
            }
            Ok(())
        });
        Ok(Self {
            zones,
            corefile: config_map.map(|config_map| CorefileSettings { config_map, settle }),
        })
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        let Located { value: Self { zones, corefile }, at } = &all[0];
        block.warn_of_outside_zones(zones.iter(), at, problems);
        if block.cache.is_none() || block.forwards.is_empty() {
            problems
                .add(at.warning("`search_shortcut` has no effect without `cache` and `forward`"));
        } else if corefile.is_some() && !all[0].is_watched(block) {
            problems.add(at.warning("`search_shortcut` with `corefile` stays off without a `service_watch` for its zones"));
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let forwards = startup.block.forwards.iter();
        let forward_zones = forwards.flat_map(|it| it.from.iter().chain(it.except.iter())).cloned();
        let counters = startup
            .counters(|route| Counter::new([Series::new(DENIALS, &route.all()).shown_at_zero()]));
        let shortcut = all[0].inherit(startup).unwrap_or_else(|| {
            Arc::new(Shortcut::new(all[0].zones.clone(), all[0].start_switch(startup)))
        });
        startup.engines.search_shortcut = Some(shortcut.clone());
        startup.add_handler(Arc::new(Denier {
            shortcut,
            forward_zones: forward_zones.collect(),
            counters,
            runtime: startup.runtime.clone(),
        }));
        Ok(())
    }
}

impl SearchShortcut {
    fn is_watched(&self, block: &BlockSettings) -> bool {
        let watch = block.service_watch.as_ref().filter(|_| block.cache.is_some());
        watch.is_some_and(|watch| {
            self.zones.iter().all(|zone| watch.zones.iter().any(|it| it == zone))
        })
    }

    /// Where the block forwards the zones.
    fn targets<'a>(&self, block: &'a BlockSettings) -> Vec<&'a Target> {
        let forwards = block
            .forwards
            .iter()
            .filter(|it| self.zones.iter().any(|zone| it.handles(zone.view())));
        forwards.flat_map(|it| &it.targets).collect()
    }

    /// Takes over the shortcut from before a reload, so as not to forget which Corefiles the replicas may still run.
    fn inherit(&self, startup: &Startup<'_>) -> Option<Arc<Shortcut>> {
        let (old, new) = (startup.predecessor?, startup.block);
        let is_same = old.settings.all::<Self>().first().is_some_and(|it| it.value == *self)
            && old.settings.service_watch == new.service_watch
            && self.is_watched(old.settings) == self.is_watched(new)
            && self.targets(old.settings) == self.targets(new);
        old.engines.search_shortcut.clone().filter(|_| is_same)
    }

    fn start_switch(&self, startup: &mut Startup<'_>) -> Option<Switch> {
        let (settings, block) = (self.corefile.clone()?, startup.block);
        let clusters = &mut startup.pool.clusters;
        let server =
            clusters.server(&block.service_watch.as_ref().and_then(|it| it.kubeconfig.clone()));
        let services = startup.engines.service_watch.clone().filter(|_| self.is_watched(block));
        let upstream = match self.targets(block)[..] {
            [Target::Service(name)] => ForwardTarget::Service(clusters.service(name)),
            [Target::Address(address)] => ForwardTarget::Address(address.socket),
            _ => ForwardTarget::Unknown,
        };
        Some(Switch::start(self.zones.clone(), settings, server, services, upstream))
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn problems() {
        assert_errors(&[
            ("search_shortcut", "name the cluster's domain"),
            ("search_shortcut cluster.local in-addr.arpa", "name the cluster's domain"),
            ("search_shortcut a..b", "is not a zone"),
        ]);
        assert_option_errors(
            "search_shortcut cluster.local",
            &[
                ("corefile", "is written `corefile NAMESPACE/CONFIGMAP`"),
                ("corefile coredns", "is not a ConfigMap's NAMESPACE/NAME"),
                ("corefile a/b,c", "is not a ConfigMap's NAMESPACE/NAME"),
                ("settle 1m", "needs `corefile`"),
                ("corefiles a/b", "did you mean `corefile`"),
            ],
        );
        assert_warning(
            "search_shortcut cluster.local {\ncorefile a/b.c\n}\ncache\nforward . 192.0.2.1",
            2,
            "stays off without a `service_watch`",
        );
        assert_warning(
            "search_shortcut cluster.local",
            2,
            "no effect without `cache` and `forward`",
        );
    }
}
