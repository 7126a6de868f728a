//! The running server's state, and when it takes queries that another server could answer.

pub mod banner;
mod comparison;
pub mod handover;
mod instance;
pub mod intercept;
mod lease;
pub mod local_names;

pub use instance::{DEAD_WORKER, Instance, Phase};
pub use intercept::Intercept;
pub use lease::Lease;

/// The items in their order, each once. It is for short lists.
pub fn without_repeats<T: PartialEq>(items: Vec<T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
