//! Which block serves a name.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::Chain;
use crate::corefile::Zones;
use crate::metrics::RouteLabels;
use crate::wire::{Class, Lookup, Name, NameRef, RecordType};

/// One zone of one block at one address.
pub struct Route {
    pub zone: Name,
    pub port: u16,
    pub labels: RouteLabels,
    /// Its place among the block's routes.
    pub index: usize,
    pub chain: Arc<Chain>,
    pub misses: MissCounts,
}

/// Counts of clients' queries that had to wait for an upstream.
#[derive(Default)]
pub struct MissCounts {
    pub started: AtomicU64,
    pub ended: AtomicU64,
    /// Those that ended in an error.
    pub failed: AtomicU64,
}

/// The routes of one listening address.
pub struct Routes {
    all: Vec<Arc<Route>>,
    /// The zones of `all`, in the same order.
    zones: Zones,
}

impl Routes {
    /// No two routes may have the same zone.
    pub fn new(all: Vec<Arc<Route>>) -> Self {
        Self { zones: all.iter().map(|route| route.zone.clone()).collect(), all }
    }

    pub fn all(&self) -> &[Arc<Route>] {
        &self.all
    }

    #[inline]
    pub fn holding(&self, name: NameRef<'_>) -> Option<&Arc<Route>> {
        self.zones.closest(name).map(|(index, _)| &self.all[index])
    }

    #[inline]
    pub fn find(&self, lookup: &Lookup<'_>) -> Option<&Arc<Route>> {
        let mut route = self.holding(lookup.name)?;
        // A zone's DS record is its parent's (RFC 4035 section 2.4).
        if lookup.record_type == RecordType::DS {
            route = lookup.name.parent().and_then(|it| self.holding(it)).unwrap_or(route);
        }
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
