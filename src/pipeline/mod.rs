//! What happens to a query, whatever its transport.
//!
//! [`Router::handle`] parses it and picks a route, the driver puts it through that block's directives, and
//! `sender` writes the reply. Only a [`Miss`] has to wait.

mod general;
mod miss;
mod router;
mod sender;
mod service;

pub use miss::Miss;
pub use router::Router;
pub use service::{Block, Service};

pub use crate::chain::Arrival;

pub enum Outcome {
    /// The reply has been appended to the caller's buffer.
    Replied,
    Silence,
    Wait(Miss),
}
