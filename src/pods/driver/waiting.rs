//! A query that was handed over and waits in the server.

use std::sync::Arc;

use crate::pods::core::Origin;
use crate::pods::routing::{RoutePlan, View};
use crate::wire::{Lookup, Query};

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
