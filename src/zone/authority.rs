//! Decides whether a name is ours, and what its answer is.

use std::cmp::Reverse;

use super::apex::Apex;
use super::table::Node;
use super::{Layer, Scope, SourceKind};
use crate::wire::{Answer, MAX_NAME, NameRef, Rcode, RecordType};

/// SERVFAIL with the extended error "not ready" (RFC 8914 section 4.15).
const NOT_READY: Answer<'static> =
    Answer { options: &[0, 15, 0, 2, 0, 14], ..Answer::empty(Rcode::SERVFAIL) };

/// The part of a block's sources that only a reload changes: what they claim.
pub struct Authority {
    /// Longest zone first, patterns last.
    claims: Vec<Claim>,
}

struct Claim {
    kind: SourceKind,
    scope: Scope,
    apex: Apex,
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
        let mut claims = Vec::new();
        for (kind, scope) in sources {
            for zone in scope.zones().cloned().map(Some).chain([None]) {
                claims.push(Claim { kind, scope: scope.clone(), apex: Apex::new(zone, scope.ttl) });
            }
        }
        claims.sort_by_key(|claim| {
            Reverse(claim.apex.zone.as_ref().map(|zone| zone.view().wire().len()))
        });
        Self { claims }
    }

    /// `None` sends the query on. `layers` are in their order of precedence.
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
            exists = Some(if node.answer(RecordType::PTR).is_some() {
                Reason::Held
            } else {
                Reason::OnlyDescendants
            });
        }
        for (source, layer) in layers.clone().filter(|(_, layer)| layer.has_wildcards) {
            let mut buffer = [0; MAX_NAME];
            let node = wildcard_for(name, &mut buffer)
                .and_then(|wildcard| layer.get(wildcard, client_on_loopback));
            if let Some(node) = node.filter(|node| node.has_addresses()) {
                return self.held(node, source, Reason::Wildcard, name, record_type);
            }
        }

        let owner = self.owner(name, record_type);
        let is_apex = owner.is_some_and(|claim| claim.is_apex(name));
        let would_deny = owner.is_some() && exists.is_none() && !is_apex;
        for (source, layer) in layers {
            let Some(awaited) = &layer.awaited else { continue };
            let may_hold = would_deny || awaited.iter().any(|awaited| awaited.view() == name);
            if may_hold
                && self.claims.iter().any(|claim| claim.kind == source && claim.scope.covers(name))
            {
                return Some(Finding { answer: NOT_READY, source, reason: Reason::NotSynced });
            }
        }
        let Claim { kind, apex, .. } = owner?;
        let (answer, reason) = match exists {
            _ if is_apex => {
                (apex.answer(record_type).unwrap_or(apex.denial(Rcode::NOERROR)), Reason::Apex)
            }
            Some(Reason::Held) if record_type == RecordType::ANY => (apex.any(), Reason::Held),
            Some(reason) => (apex.denial(Rcode::NOERROR), reason),
            None => (apex.denial(Rcode::NXDOMAIN), Reason::Unknown),
        };
        Some(Finding { answer, source: *kind, reason })
    }

    /// The answer for a name that has addresses.
    fn held<'a>(
        &'a self,
        node: Node<'a>,
        source: SourceKind,
        reason: Reason,
        name: NameRef<'_>,
        record_type: RecordType,
    ) -> Option<Finding<'a>> {
        if let Some(answer) = node.answer(record_type) {
            return Some(Finding { answer, source, reason });
        }
        let claim = self
            .owner(name, record_type)
            .or_else(|| self.claims.iter().find(|claim| claim.covers(name)))?;
        let is_supported =
            matches!(record_type, RecordType::A | RecordType::AAAA | RecordType::PTR);
        let falls_through = claim.scope.fallthrough.contains(name);
        let passes_on = |claim: &Claim| claim.scope.fallthrough_unsupported && claim.covers(name);
        if !is_supported && self.claims.iter().any(passes_on) {
            return None;
        }
        let answer = match record_type {
            RecordType::ANY => Some(claim.apex.any()),
            _ if claim.is_apex(name) && !falls_through => claim.apex.answer(record_type),
            _ => None,
        };
        Some(Finding {
            answer: answer.unwrap_or(claim.apex.denial(Rcode::NOERROR)),
            source,
            reason,
        })
    }

    /// The closest zone that keeps this name from going on.
    fn owner(&self, name: NameRef<'_>, record_type: RecordType) -> Option<&Claim> {
        self.claims.iter().find(|claim| {
            claim.apex.zone.as_ref().is_some_and(|zone| {
                // To own `.` is not to own every address: as in CoreDNS, a PTR miss goes on.
                let is_foreign_ptr = || {
                    record_type == RecordType::PTR && name.is_reverse() && !zone.view().is_reverse()
                };
                name.is_within(zone.view())
                    && !claim.scope.fallthrough.contains(name)
                    && !is_foreign_ptr()
            })
        })
    }
}

impl Claim {
    fn covers(&self, name: NameRef<'_>) -> bool {
        match &self.apex.zone {
            Some(zone) => name.is_within(zone.view()),
            None => self.scope.covers(name),
        }
    }

    fn is_apex(&self, name: NameRef<'_>) -> bool {
        self.apex.zone.as_ref().is_some_and(|zone| zone.view() == name)
    }
}

/// `name` with `*` for its first label: a wildcard is one label deep, as in CoreDNS.
fn wildcard_for<'a>(name: NameRef<'_>, buffer: &'a mut [u8; MAX_NAME]) -> Option<NameRef<'a>> {
    let parent = name.parent()?.wire();
    let wire = buffer.get_mut(..2 + parent.len())?;
    wire[..2].copy_from_slice(b"\x01*");
    wire[2..].copy_from_slice(parent);
    Some(NameRef::from_canonical(wire))
}
