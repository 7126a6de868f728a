//! Decides whether a name is local, and what its answer is.

use std::cmp::Reverse;

use super::addresses::AddressRecords;
use super::apex::Apex;
use super::{Layer, Scope, SourceKind};
use crate::wire::{Answer, MAX_NAME, NameRef, Rcode, RecordType};

/// SERVFAIL with the extended error "not ready" (RFC 8914 section 4.15).
const NOT_READY: Answer<'static> =
    Answer { options: &[0, 15, 0, 2, 0, 14], ..Answer::empty(Rcode::SERVFAIL) };

/// The zones and prefixes that a block's sources claim. Unlike their records, these change only at a reload.
pub struct Authority {
    claims: Vec<Claim>,
}

/// What one directive claims.
struct Claim {
    kind: SourceKind,
    scope: Scope,
    /// One for each of the scope's zones.
    apexes: Vec<Apex>,
    /// The apex records for a name that is served though no source owns its zone.
    alone: Apex,
}

#[derive(Clone, Copy)]
struct OwnedZone<'a> {
    source: SourceKind,
    name: NameRef<'a>,
    apex: &'a Apex,
}

pub struct Finding<'a> {
    pub answer: Answer<'a>,
    pub source: SourceKind,
    pub reason: Reason,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// A source holds the name, though perhaps not with the type that was asked for.
    Held,
    Wildcard,
    Apex,
    OnlyDescendants,
    Unknown,
    NotSynced,
}

impl Authority {
    pub fn new<'a>(sources: impl IntoIterator<Item = (SourceKind, &'a Scope)>) -> Self {
        let claim = |(kind, scope): (SourceKind, &Scope)| Claim {
            kind,
            scope: scope.clone(),
            apexes: scope.zones.iter().map(|it| Apex::new(Some(it.view()), scope.ttl)).collect(),
            alone: Apex::new(None, scope.ttl),
        };
        Self { claims: sources.into_iter().map(claim).collect() }
    }

    /// Finds the local answer. `None` sends the query on to the next directive. `layers` are in order of precedence.
    #[inline]
    pub fn find<'a>(
        &'a self,
        layers: impl Iterator<Item = (SourceKind, &'a Layer)> + Clone,
        name: NameRef<'_>,
        record_type: RecordType,
        client_on_loopback: bool,
    ) -> Option<Finding<'a>> {
        let mut exists = None;
        for (source, layer) in layers.clone() {
            let Some(node) = layer.get(name, client_on_loopback) else { continue };
            if let Some(answer) = node.answer(record_type) {
                return Some(Finding { answer, source, reason: Reason::Held });
            }
            if node.has_addresses() {
                return self.held(node, source, Reason::Held, name, record_type);
            }
            let has_names = node.answer(RecordType::PTR).is_some();
            exists = Some(if has_names { Reason::Held } else { Reason::OnlyDescendants });
        }
        for (source, layer) in layers.clone().filter(|(_, layer)| layer.has_wildcards) {
            let mut buffer = [0; MAX_NAME];
            let node = name
                .parent()
                // A wildcard is one label deep, as in CoreDNS.
                .and_then(|parent| parent.wildcard(&mut buffer))
                .and_then(|wildcard| layer.get(wildcard, client_on_loopback));
            if let Some(node) = node.filter(|node| node.has_addresses()) {
                return self.held(node, source, Reason::Wildcard, name, record_type);
            }
        }

        let owner = self.owner(name, record_type);
        if owner.is_some() && layers.clone().any(|(_, layer)| layer.has_descendants(name)) {
            exists.get_or_insert(Reason::OnlyDescendants);
        }
        let would_deny = owner.is_some_and(|zone| zone.name != name) && exists.is_none();
        for (source, layer) in layers {
            let Some(awaited) = &layer.awaited else { continue };
            let may_hold = would_deny || awaited.iter().any(|awaited| awaited.view() == name);
            if may_hold && self.covering(name).any(|claim| claim.kind == source) {
                return Some(Finding { answer: NOT_READY, source, reason: Reason::NotSynced });
            }
        }
        let OwnedZone { source, name: zone, apex } = owner?;
        let (answer, reason) = match exists {
            _ if zone == name => {
                (apex.answer(record_type).unwrap_or(apex.denial(Rcode::NOERROR)), Reason::Apex)
            }
            Some(Reason::Held) if record_type == RecordType::ANY => (apex.any(), Reason::Held),
            Some(reason) => (apex.denial(Rcode::NOERROR), reason),
            None => (apex.denial(Rcode::NXDOMAIN), Reason::Unknown),
        };
        Some(Finding { answer, source, reason })
    }

    /// The answer for a name that has addresses.
    fn held<'a>(
        &'a self,
        node: AddressRecords<'a>,
        source: SourceKind,
        reason: Reason,
        name: NameRef<'_>,
        record_type: RecordType,
    ) -> Option<Finding<'a>> {
        if let Some(answer) = node.answer(record_type) {
            return Some(Finding { answer, source, reason });
        }
        if self.covering(name).any(|claim| claim.scope.passes_on(name, record_type)) {
            return None;
        }
        // A resolver that forwards only a subtree to this server rejects an SOA record from above that subtree.
        let owner = self.owner(name, record_type).filter(|zone| !zone.name.is_root());
        let apex =
            owner.map(|zone| zone.apex).or_else(|| Some(&self.covering(name).next()?.alone))?;
        let answer = match record_type {
            RecordType::ANY => Some(apex.any()),
            _ => owner.filter(|zone| zone.name == name).and_then(|_| apex.answer(record_type)),
        };
        Some(Finding { answer: answer.unwrap_or(apex.denial(Rcode::NOERROR)), source, reason })
    }

    fn covering(&self, name: NameRef<'_>) -> impl Iterator<Item = &Claim> {
        self.claims.iter().filter(move |claim| claim.scope.covers(name))
    }

    /// The closest zone that is authoritative for the name: one that is owned, and has no `fallthrough` for it.
    fn owner(&self, name: NameRef<'_>, record_type: RecordType) -> Option<OwnedZone<'_>> {
        let keepers = self.claims.iter().filter(|claim| !claim.scope.fallthrough.contains(name));
        let zones = keepers.filter_map(|claim| {
            let (index, name) = claim.scope.zones.closest(name)?;
            Some(OwnedZone { source: claim.kind, name, apex: &claim.apexes[index] })
        });
        // Owning `.` does not mean owning every reverse name: as in CoreDNS, a PTR miss goes on.
        let asks_address = record_type == RecordType::PTR && name.is_reverse();
        zones
            .filter(|zone| !asks_address || zone.name.is_reverse())
            .min_by_key(|zone| Reverse(zone.name.wire().len()))
    }
}
