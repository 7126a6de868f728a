//! What a directive is at run time, and the driver that puts a lookup through a block's directives.

mod driver;
mod reply;
mod routes;
mod trace;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

pub use driver::{Driver, DryRun, Step, within};
pub use reply::Reply;
pub use routes::{Misses, PerRoute, Route, Routes};
pub use trace::{Resolution, Trace};

use crate::cache::Kind;
use crate::corefile::Zones;
use crate::metrics::{Page, RouteLabels};
use crate::wire::{Lookup, NameRef, Protocol, Query, RecordType, Written};
use crate::zone::ZonePattern;

/// How and when a query came.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub client: SocketAddr,
    /// The address that was asked.
    pub local: IpAddr,
    pub protocol: Protocol,
    pub time: Instant,
}

impl Arrival {
    /// An IPv4 client of a dual-stack socket is an IPv4 client.
    pub fn client_ip(&self) -> IpAddr {
        self.client.ip().to_canonical()
    }
}

/// A directive's place in the table, counted from one. It says who made a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Plugin(pub u8);

impl Plugin {
    pub const NONE: Self = Self(0);
}

/// How a directive bears on a query that would otherwise go to the block's upstream.
#[derive(Debug, PartialEq)]
pub enum Role {
    /// The client gets what the upstream says.
    Relays,
    /// The same, with the addresses in another order.
    Shuffles,
    /// It may have data for these names.
    Serves(Vec<ZonePattern>),
    /// It may answer these names by a rule. An error from it is meant, and no failure.
    Decides(Zones),
    /// It may change any query or reply.
    Edits,
}

/// A directive that takes part in resolving.
pub trait Handler: Send + Sync + 'static {
    /// Answers, drops, waits, or passes the lookup on with [`Driver::next`]. It must not block.
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step;

    /// Whether two clients that send the same query can get different replies.
    fn depends_on_client(&self) -> bool;

    fn role(&self) -> Role {
        Role::Relays
    }

    /// Whether a reply that it has had a part in may be given to the same client again without it.
    fn is_repeatable(&self, _lookup: &Lookup<'_>) -> bool {
        true
    }

    /// Counts lookups in the kernel cache as its own: hits of this kind, or misses.
    fn count_lookups(&self, _route: &Route, _name: NameRef<'_>, _hit: Option<Kind>, _times: u64) {}

    /// Counts a reply that the kernel has made from the denial of a parent name.
    fn count_kernel_denial(&self, _route: &Route) {}

    /// Whether it is shown zone transfers, and classes other than IN. Those that nobody answers are refused.
    fn sees_unusual_lookups(&self) -> bool {
        false
    }

    /// Adds the metrics that are states, and not counts.
    fn scrape(&self, _page: &mut Page, _labels: &RouteLabels) {}
}

/// A directive that watches clients' queries and their replies. It sees no inner lookup.
pub trait Observer: Send + Sync + 'static {
    fn received(&self, _route: &Route, _query: &Query<'_>, _arrival: &Arrival) {}

    fn sent(&self, route: &Route, exchange: &Exchange<'_>);

    /// Stands for both methods above, for replies that the kernel has given.
    fn repeated(&self, _route: &Route, _exchange: &Exchange<'_>, _times: u64) {}

    /// Whether a count of such replies is not enough.
    fn needs_each(&self, _exchange: &Exchange<'_>) -> bool {
        false
    }
}

/// A query, and the reply that was written for it.
pub struct Exchange<'a> {
    pub query: &'a Query<'a>,
    pub arrival: &'a Arrival,
    pub reply: &'a Reply,
    pub written: &'a Written,
}

/// Is told why a lookup got SERVFAIL.
pub type ErrorLog = Arc<dyn Fn(NameRef<'_>, RecordType, &dyn std::fmt::Display) + Send + Sync>;

pub struct Stage {
    pub plugin: Plugin,
    pub handler: Box<dyn Handler>,
}

/// The running directives of one server block. It holds only those that the block has.
pub struct Chain {
    /// The block's zones and place.
    pub title: String,
    pub stages: Vec<Stage>,
    pub observers: Vec<Box<dyn Observer>>,
    pub errors: ErrorLog,
    /// Caps a reply over UDP.
    pub bufsize: Option<u16>,
    pub serves_other_classes: bool,
}
