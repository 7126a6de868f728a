//! The running search shortcut: whether it is on, and which parent names decide about a name.
//!
//! Below a name that does not exist, nothing does (RFC 8020). CoreDNS's `kubernetes` plugin keeps that rule for
//! `LABEL.ZONE`, `LABEL.svc.ZONE` and `LABEL.NAMESPACE.svc.ZONE`, and for no deeper name.

mod plain;
mod switch;
mod verdict;

pub use switch::{ForwardTarget, Switch};
pub use verdict::{CorefileSettings, Off};

use crate::corefile::Zones;
use crate::wire::NameRef;

/// One block's running `search_shortcut`.
pub struct Shortcut {
    zones: Zones,
    /// Absent if it is always on.
    switch: Option<Switch>,
}

impl Shortcut {
    pub fn new(zones: Zones, switch: Option<Switch>) -> Self {
        Self { zones, switch }
    }

    pub fn zones(&self) -> &Zones {
        &self.zones
    }

    /// Whether names below a parent with NXDOMAIN may get NXDOMAIN now. [`crate::changes::announce`] is called whenever
    /// the shortcut turns off, unless the cause is that CoreDNS has lost its last ready replica.
    pub fn is_on(&self) -> bool {
        self.switch.as_ref().is_none_or(Switch::is_on)
    }

    /// Whether a parent's stale NXDOMAIN may be served for the names below it while CoreDNS is down, since they have no
    /// stale entries of their own. An edit of the Corefile ends this, but a lost watch or replica does not.
    pub fn holds_in_outage(&self) -> bool {
        self.switch.as_ref().is_none_or(Switch::holds_in_outage)
    }

    /// Why it is off, if it is.
    pub fn off(&self) -> Option<Off> {
        self.switch.as_ref()?.off()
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
        // CoreDNS's `kubernetes` plugin gives NXDOMAIN for `dns.ZONE`, though `ns.dns.ZONE` exists.
        Some(b"dns") | None => Vec::new(),
        Some(_) => vec![below[0]],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::name;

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
}
