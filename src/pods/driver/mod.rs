//! The one task that owns the core and the kernel's maps. It reads the program's reports, takes commands, and carries
//! out the core's actions. It also renews the heartbeat, which therefore stops if the task is stuck.

mod accounts;
mod attached;
mod command;
mod forecast;
mod job;
mod learn;
mod observe;
mod prober;
mod publish;
mod reports;
mod resolvers;
mod run;
mod serve;
mod snapshot;
mod state;
mod sweeps;
mod usage;
mod waiting;

pub use command::Command;
pub use job::{HeldEntry, Holders, Job};
pub use snapshot::DriverSnapshot;
pub use state::PodDriver;
pub use usage::{Totals, UNKNOWN_NAMESPACE};
