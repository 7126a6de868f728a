//! Queries that were handed over and wait in the server.

use std::sync::Arc;

use crate::pods::core::{Origin, Quota};
use crate::pods::routing::{RoutePlan, View};
use crate::wire::{Lookup, Query};

const WAITING_FOR_POD: usize = 256;
const WAITING_FOR_NODE: usize = 6144;

pub struct HandedOver {
    pub quota: Quota,
    /// The queries that wait to learn whether their pod can reach the cluster's DNS.
    pub parked: Vec<Waiting>,
    pub is_stopping: bool,
}

impl Default for HandedOver {
    fn default() -> Self {
        let quota = Quota::new(WAITING_FOR_POD, WAITING_FOR_NODE);
        Self { quota, parked: Vec::new(), is_stopping: false }
    }
}

#[derive(Clone)]
pub struct Waiting {
    pub view: Arc<View>,
    pub origin: Origin,
    pub packet: Box<[u8]>,
}

impl Waiting {
    pub fn query(&self) -> Query<'_> {
        Query::parse(&self.packet).expect("it parsed before")
    }

    pub fn plan(&self) -> &RoutePlan {
        self.view.plan_for(&Lookup::of(&self.query())).expect("it had one before")
    }
}
