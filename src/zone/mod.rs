//! The local names: their records, the immutable tables made of them, and the rules of authority.

mod addresses;
mod apex;
mod authority;
pub mod file;
pub mod hosts_file;
pub mod hosts_line;
mod index;
mod layer;
mod records;
mod scope;
mod table;

pub use authority::{Authority, Finding, Reason};
pub use layer::{Input, Layer, SourceKind};
pub use records::{Provenance, Record, Records};
pub use scope::{Loopback, Scope, ZonePattern};
