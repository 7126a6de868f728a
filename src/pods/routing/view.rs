//! What the Corefile says about pods' queries to one name server: which of them go on, and which are handed over.

use std::sync::Arc;

use super::intercepted::Intercepted;
use crate::cache::Cache;
use crate::chain::{Plugin, Role, Route};
use crate::pipeline::{Pipeline, Router};
use crate::pods::core::Parent;
use crate::pods::kernel::layout::ViewId;
use crate::shortcut::Shortcut;
use crate::upstream::Forwarder;
use crate::wire::{Lookup, NameRef};
use crate::zone::ZonePattern;

pub struct View {
    pub router: Arc<Router>,
    /// If not, the view is of one of this server's sockets, which counts and logs what reaches it. Nothing is handed
    /// over then.
    pub is_intercepted: bool,
    plans: Vec<RoutePlan>,
}

pub struct RoutePlan {
    /// Its place among the plans of its view.
    pub index: u16,
    pub route: Arc<Route>,
    pub cache: Option<Arc<Cache>>,
    shortcut: Option<Arc<Shortcut>>,
    roles: Vec<(Plugin, Role)>,
    /// The forwarders that ask a server other than the intercepted one.
    other_forwarders: Vec<Arc<Forwarder>>,
    forwarders: Vec<Arc<Forwarder>>,
}

impl View {
    pub fn new(
        router: &Arc<Router>,
        pipeline: &Pipeline,
        intercepted: Option<&Intercepted>,
    ) -> Self {
        let mut plans = Vec::new();
        for block in &pipeline.blocks {
            for (_, route) in block.routes.iter().filter(|(at, _)| *at == router.address) {
                let forwarders: Vec<_> = block.forwarders().cloned().collect();
                let is_other =
                    |it: &&Arc<_>| !intercepted.is_some_and(|server| server.is_all_of(it));
                plans.push(RoutePlan {
                    index: plans.len() as u16,
                    route: route.clone(),
                    cache: block.engines.cache.clone(),
                    shortcut: block.engines.search_shortcut.clone(),
                    roles: route
                        .chain
                        .stages
                        .iter()
                        .map(|it| (it.plugin, it.handler.role()))
                        .collect(),
                    other_forwarders: forwarders.iter().filter(is_other).cloned().collect(),
                    forwarders,
                });
            }
        }
        Self { router: router.clone(), is_intercepted: intercepted.is_some(), plans }
    }

    pub fn plan(&self, index: u16) -> Option<&RoutePlan> {
        self.plans.get(usize::from(index))
    }

    pub fn plan_for(&self, lookup: &Lookup<'_>) -> Option<&RoutePlan> {
        let route = self.router.routes.find(lookup)?;
        self.plans.iter().find(|plan| Arc::ptr_eq(&plan.route, route))
    }

    /// The zones and prefixes, each with whether its names are handed to the server. The longest zone decides.
    pub fn patterns(&self) -> impl Iterator<Item = (ZonePattern, bool)> {
        self.plans.iter().filter(|_| self.is_intercepted).flat_map(|plan| {
            let zone = &plan.route.zone;
            let taken = plan.taken().into_iter().filter_map(move |pattern| match &pattern {
                ZonePattern::Zone(it) if zone.view().is_within(it.view()) => {
                    Some(ZonePattern::Zone(zone.clone()))
                }
                ZonePattern::Zone(it) if !it.view().is_within(zone.view()) => None,
                _ => Some(pattern),
            });
            taken.map(|it| (it, true)).chain([(ZonePattern::Zone(zone.clone()), false)])
        })
    }
}

impl RoutePlan {
    fn taken(&self) -> Vec<ZonePattern> {
        let zones = self.other_forwarders.iter().flat_map(|it| it.plan.settings.from.iter());
        let mut patterns: Vec<_> = zones.cloned().map(ZonePattern::Zone).collect();
        for (_, role) in &self.roles {
            match role {
                Role::Serves(served) => patterns.extend(served.iter().cloned()),
                Role::Decides(zones) => {
                    patterns.extend(zones.iter().cloned().map(ZonePattern::Zone))
                }
                Role::Edits => patterns.push(ZonePattern::Zone(self.route.zone.clone())),
                Role::Relays | Role::Shuffles => {}
            }
        }
        patterns
    }

    /// Whether a source or a rule of the block may answer.
    pub fn may_answer(&self, name: NameRef<'_>) -> bool {
        self.roles.iter().any(|(_, role)| match role {
            Role::Serves(patterns) => patterns.iter().any(|it| it.matches(name)),
            Role::Decides(zones) => zones.contains(name),
            Role::Edits => true,
            Role::Relays | Role::Shuffles => false,
        })
    }

    /// Whether the block may answer a name that is not local differently from the intercepted server.
    pub fn does_more(&self, name: NameRef<'_>) -> bool {
        self.edits() || self.forwards_elsewhere(name)
    }

    pub fn forwards_elsewhere(&self, name: NameRef<'_>) -> bool {
        self.other_forwarders.iter().any(|it| it.plan.settings.handles(name))
    }

    pub fn has_shortcut(&self) -> bool {
        self.shortcut.as_ref().is_some_and(|it| it.is_on())
    }

    /// The names whose denial would prove that of `name`, from the top down.
    pub fn parents(&self, view: ViewId, name: NameRef<'_>) -> Vec<Parent> {
        let shortcut = self.shortcut.iter().filter(|it| it.is_on());
        shortcut
            .flat_map(|it| it.parents(name))
            .map(|it| Parent { view, name: it.to_name() })
            .collect()
    }

    pub fn shuffles(&self) -> bool {
        self.roles.iter().any(|(_, role)| *role == Role::Shuffles)
    }

    /// Whether an error from this directive is what the Corefile asks for.
    pub fn means_errors_of(&self, plugin: Plugin) -> bool {
        self.roles.iter().any(|(it, role)| *it == plugin && matches!(role, Role::Decides(_)))
    }

    /// Whether to wait for a slow upstream without asking the cluster's DNS too. That would answer as a general
    /// resolver does, but may not know a private zone or a rewritten name.
    pub fn is_worth_waiting_for(&self, name: NameRef<'_>) -> bool {
        let is_general = |it: &Forwarder| {
            self.route.zone.view().is_root()
                && it.plan.settings.from.contains(NameRef::ROOT)
                && !self.edits()
        };
        self.forwarders
            .iter()
            .any(|it| it.plan.settings.handles(name) && it.is_answering() && !is_general(it))
    }

    fn edits(&self) -> bool {
        self.roles.iter().any(|(_, role)| *role == Role::Edits)
    }

    pub fn is_repeatable(&self, lookup: &Lookup<'_>) -> bool {
        self.route.chain.stages.iter().all(|stage| stage.handler.is_repeatable(lookup))
    }
}
