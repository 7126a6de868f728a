//! The sources of local names: watchers that publish snapshots, and the tables kept in step with them.

pub mod endpoints;
mod feed;
pub mod hosts;
mod live;
mod pool;
mod report;
mod settings;
mod zone_file;

pub use feed::{Dependent, Feed, Snapshot};
pub use live::{Binding, Sources};
pub use pool::Pool;
pub use report::{RecordReport, age_seconds};
pub use settings::{ClusterWatch, ServiceNames, WatchedFile};
pub use zone_file::ZoneFile;

pub use crate::zone::SourceKind;
