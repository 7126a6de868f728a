//! What operators and probes see: HTTP routes and the control socket.

pub mod control;
mod explain;
pub mod http;
mod inventory;
pub mod report;
mod scrape;
mod watchers;
