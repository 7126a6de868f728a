//! `search_shortcut`: denies the names of a pod's search list without asking the cluster's DNS.
//!
//! Below a name that does not exist, nothing does (RFC 8020). CoreDNS's `kubernetes` plugin keeps that rule for
//! `LABEL.ZONE`, `LABEL.svc.ZONE` and `LABEL.NAMESPACE.svc.ZONE`, and for no deeper name.

mod handler;

use std::sync::Arc;

use self::handler::Denier;
use super::{BlockSettings, Directive, Startup};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::metrics::{Counter, Series};
use crate::wire::{Name, NameRef};

const DENIALS: &str = "sidecar_dns_search_shortcut_denials_total";

#[derive(Debug, Clone, PartialEq)]
pub struct SearchShortcut(Zones);

impl Directive for SearchShortcut {
    const NAME: &'static str = "search_shortcut";

    fn parse(node: &Node, block: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        let mut zones = Zones::parse(node, &node.arguments(), &block.zones)?;
        // The plugin denies every ancestor of an address's reverse name.
        let is_reverse = |zone: &Name| zone.view().labels().last() == Some(b"arpa");
        if node.arguments().is_empty() {
            zones = zones.iter().filter(|zone| !is_reverse(zone)).cloned().collect();
        }
        if zones.is_empty() || zones.iter().any(is_reverse) || zones.contains(NameRef::ROOT) {
            return Err(
                node.error("name the cluster's domain, as in `search_shortcut cluster.local`")
            );
        }
        Ok(Self(zones))
    }

    fn validate(all: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        let Located { value: Self(zones), at } = &all[0];
        block.warn_of_outside_zones(zones.iter(), at, problems);
        if block.cache.is_none() || block.forwards.is_empty() {
            problems
                .add(at.warning("`search_shortcut` has no effect without `cache` and `forward`"));
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let forwards = startup.block.forwards.iter();
        let forward_zones = forwards.flat_map(|it| it.from.iter().chain(it.except.iter())).cloned();
        let counters = startup
            .counters(|route| Counter::new([Series::new(DENIALS, &route.all()).shown_at_zero()]));
        let shortcut = Arc::new(Shortcut { zones: all[0].0.clone() });
        startup.engines.search_shortcut = Some(shortcut.clone());
        startup.add_handler(Denier {
            shortcut,
            forward_zones: forward_zones.collect(),
            counters,
            runtime: startup.runtime.clone(),
        });
        Ok(())
    }
}

/// One block's running `search_shortcut`.
pub struct Shortcut {
    zones: Zones,
}

impl Shortcut {
    pub fn zones(&self) -> &Zones {
        &self.zones
    }

    /// Whether names below a denied parent may be denied now. [`crate::changes::announce`] follows each turn to off.
    pub fn is_on(&self) -> bool {
        true
    }

    /// The ancestors of `name` whose absence would prove its own, from the top down.
    pub fn parents<'a>(&self, name: NameRef<'a>) -> Vec<NameRef<'a>> {
        self.zones.closest(name).map_or(Vec::new(), |(_, zone)| deciding_ancestors(name, zone))
    }
}

fn deciding_ancestors<'a>(name: NameRef<'a>, zone: NameRef<'_>) -> Vec<NameRef<'a>> {
    let mut below: Vec<_> = name.ancestry().skip(1).take_while(|it| it.is_within(zone)).collect();
    below.pop();
    below.reverse();
    match below.first().and_then(|top| top.labels().next()) {
        Some(b"svc") => below.into_iter().skip(1).take(2).collect(),
        // The plugin denies `dns.ZONE`, but has `ns.dns.ZONE`.
        Some(b"dns") | None => Vec::new(),
        Some(_) => vec![below[0]],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn only_three_shapes_of_ancestor_tell() {
        for (below, expected) in [
            ("www.example.com", &["com"][..]),
            ("www.example.com.svc", &["com.svc", "example.com.svc"]),
            ("www.example.com.shop.svc", &["shop.svc", "com.shop.svc"]),
            ("_http._tcp.web.shop.svc", &["shop.svc", "web.shop.svc"]),
            ("web.shop.svc", &["shop.svc"]),
            ("192-0-2-1.shop.pod", &["pod"]),
            ("shop.svc", &[]),
            ("com", &[]),
            ("ns.dns", &[]),
        ] {
            let (full, zone) = (|text| name(&format!("{text}.c.local")), name("c.local"));
            let asked = full(below);
            let found =
                deciding_ancestors(asked.view(), zone.view()).into_iter().map(NameRef::to_name);
            assert_eq!(
                Vec::from_iter(found),
                Vec::from_iter(expected.iter().copied().map(full)),
                "{below}"
            );
        }
    }

    #[test]
    fn problems() {
        assert_errors(&[
            ("search_shortcut", "name the cluster's domain"),
            ("search_shortcut cluster.local in-addr.arpa", "name the cluster's domain"),
            ("search_shortcut a..b", "is not a zone"),
        ]);
        assert_warning(
            "search_shortcut cluster.local",
            2,
            "no effect without `cache` and `forward`",
        );
    }
}
