//! The one task that owns the core and the kernel's maps. It reads the program's reports, takes commands, and carries
//! out the core's actions. It also gives the heartbeat, so that stops if the task is stuck.

mod command;
mod job;
mod learn;
mod observe;
mod prober;
mod reports;
mod run;
mod serve;
mod snapshot;
mod state;
mod sweeps;
mod waiting;

pub use command::Command;
pub use job::{HeldEntry, Holders, Job};
pub use snapshot::Snapshot;
pub use state::Driver;
