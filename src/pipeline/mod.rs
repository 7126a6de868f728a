//! What happens to a query, whatever its transport.
//!
//! [`Router::handle`] parses it and picks a route, [`Block::decide`] puts it through the directives in
//! their order, and `route` acts on the decision. Only a [`Miss`] has to wait.

mod block;
mod error_log;
mod flights;
mod general;
mod miss;
mod query_log;
mod resolver;
mod route;
mod router;

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

pub use block::{Block, Decision};
pub use miss::Miss;
pub use resolver::Resolver;
pub use route::Route;
pub use router::Router;

use crate::wire::Protocol;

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

pub enum Outcome {
    /// The reply has been appended to the caller's buffer.
    Replied,
    Silence,
    Wait(Miss),
}
