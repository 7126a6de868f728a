//! The DNS wire format.

mod name;

pub use name::{Name, NameError, NameRef};
