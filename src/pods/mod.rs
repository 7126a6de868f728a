//! The transparent cache: a program on each pod's own interface repeats the replies that this pod has had.
//!
//! A pod gets only local names, and what the cluster's DNS would tell it. Every other query goes on its way as the
//! pod's own. Each module here imports only from those before it: `kernel`, `attach`, `core`, `routing`, `status`,
//! `driver`, `handle`, `inspect`.

pub mod attach;
mod core;
mod driver;
mod handle;
mod inspect;
mod kernel;
mod routing;
mod status;
#[cfg(test)]
mod tests;

pub use attach::LoadedProgram;
pub use core::Help;
pub use driver::{Totals, UNKNOWN_NAMESPACE};
pub use handle::{PodCache, Reach};
pub use inspect::{Destination, KernelWatch, PodQuestion};
pub use routing::Intercepted;
pub use status::{HeldAnswer, KernelCacheStatus, PodAddresses, PodEntry, PodQueries, UNSEEN};
