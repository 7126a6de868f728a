//! Where our records come from: watchers that publish snapshots, and the tables kept in step with them.

mod feed;
pub mod hosts;
pub mod kube;
mod live;
mod pool;

pub use feed::{Condition, Feed, Snapshot, Subscriber, Trouble};
pub use live::{Binding, LiveLayer, Sources, Tables};
pub use pool::Pool;

pub use crate::zone::SourceKind;
