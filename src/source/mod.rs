//! Where our records come from: watchers that publish snapshots.

mod feed;
pub mod kube;

pub use feed::{Condition, Feed, Snapshot, SourceKind, Subscriber, Trouble};
