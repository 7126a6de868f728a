//! The names that we answer for.

mod records;

pub use records::{Origin, Record, Records};
