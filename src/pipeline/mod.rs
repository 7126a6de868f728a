//! What happens to a query, whatever its transport.
//!
//! [`Router::handle`] parses it and picks a route, the driver puts it through that block's directives, and
//! `sender` writes the reply. Only a [`Miss`] has to wait.

mod general;
mod miss;
mod router;
mod running;
mod sender;

pub use miss::Miss;
pub use router::Router;
pub use running::{Block, Pipeline};

pub use crate::chain::Arrival;

pub enum Outcome {
    /// The reply has been appended to the caller's buffer.
    Replied,
    Silence,
    Wait(Miss),
}
