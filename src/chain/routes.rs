//! Which block serves a name.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::Chain;
use crate::metrics::RouteLabels;
use crate::wire::{Class, Lookup, Name, RecordType};

/// One zone of one block at one address.
pub struct Route {
    pub zone: Name,
    pub labels: RouteLabels,
    /// Its place among the block's routes.
    pub index: usize,
    pub chain: Arc<Chain>,
    pub misses: Misses,
}

/// Counts of clients' queries that had to wait for an upstream.
#[derive(Default)]
pub struct Misses {
    pub started: AtomicU64,
    pub ended: AtomicU64,
    /// Those that ended in an error.
    pub failed: AtomicU64,
}

/// The routes of one listening address, longest zone first.
pub struct Routes(Vec<Arc<Route>>);

impl Routes {
    pub fn new(mut routes: Vec<Arc<Route>>) -> Self {
        routes.sort_by_key(|route| Reverse(route.zone.view().wire().len()));
        Self(routes)
    }

    pub fn all(&self) -> &[Arc<Route>] {
        &self.0
    }

    #[inline]
    pub fn find(&self, lookup: &Lookup<'_>) -> Option<&Arc<Route>> {
        let mut matching = self.0.iter().filter(|route| lookup.name.is_within(route.zone.view()));
        let longest = matching.next()?;
        // A zone's DS record is its parent's (RFC 4035 section 2.4).
        let is_parents = lookup.record_type == RecordType::DS && longest.zone.view() == lookup.name;
        let route = if is_parents { matching.next().unwrap_or(longest) } else { longest };
        (lookup.class == Class::IN || route.chain.serves_other_classes).then_some(route)
    }
}

/// A directive's counters, for each route of its block. It is empty in a block without `prometheus`.
pub struct PerRoute<T>(pub Vec<T>);

impl<T> PerRoute<T> {
    #[inline]
    pub fn get(&self, route: &Route) -> Option<&T> {
        self.0.get(route.index)
    }
}
