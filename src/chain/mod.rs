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
pub use routes::{MissCounts, PerRoute, Route, Routes};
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
    /// The client's address, with an IPv4-mapped address from a dual-stack socket turned into IPv4.
    pub fn client_ip(&self) -> IpAddr {
        self.client.ip().to_canonical()
    }
}

/// A directive's position in the table of directives, counted from one. It identifies which one made a reply.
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
    /// It may answer these names by a rule. An error rcode from it is intended, and does not count as a failure.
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

    /// Whether the transparent cache may repeat a reply to the same client without running this handler again.
    fn is_repeatable(&self, _lookup: &Lookup<'_>) -> bool {
        true
    }

    /// Adds the transparent cache's lookups to this handler's counters: hits of the given kind, or misses for `None`.
    fn count_lookups(&self, _route: &Route, _name: NameRef<'_>, _hit: Option<Kind>, _times: u64) {}

    /// Counts a negative answer that the BPF program has derived from one for a parent name.
    fn count_kernel_denial(&self, _route: &Route) {}

    /// Whether it is shown zone transfers, and classes other than IN. Those that nobody answers are refused.
    fn sees_unusual_lookups(&self) -> bool {
        false
    }

    /// Adds this handler's gauges to a scrape.
    fn scrape(&self, _page: &mut Page, _labels: &RouteLabels) {}
}

/// A directive that watches clients' queries and their replies. It sees no inner lookup.
pub trait Observer: Send + Sync + 'static {
    fn received(&self, _route: &Route, _query: &Query<'_>, _arrival: &Arrival) {}

    fn sent(&self, route: &Route, exchange: &Exchange<'_>);

    /// Called in place of `received` and `sent` for replies that the BPF program has given.
    fn repeated(&self, _route: &Route, _exchange: &Exchange<'_>, _times: u64) {}

    /// Whether the observer must see each such reply, and not just their count.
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

/// A callback that logs why a lookup got SERVFAIL.
pub type ErrorLog = Arc<dyn Fn(NameRef<'_>, RecordType, &dyn std::fmt::Display) + Send + Sync>;

pub struct Stage {
    pub plugin: Plugin,
    pub handler: Box<dyn Handler>,
}

/// The running directives of one server block. It holds only those that the block has.
pub struct Chain {
    /// The block's zones, and its location in the Corefile.
    pub title: String,
    pub stages: Vec<Stage>,
    pub observers: Vec<Box<dyn Observer>>,
    pub errors: ErrorLog,
    /// Caps a reply over UDP.
    pub bufsize: Option<u16>,
    pub serves_other_classes: bool,
}
