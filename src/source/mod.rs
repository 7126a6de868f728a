//! Where our records come from: watchers that publish snapshots, and the tables kept in step with them.

mod feed;
pub mod hosts;
pub mod kube;
mod live;
mod pool;
mod report;
mod service_name;
mod settings;
mod zone_file;

pub use feed::{Condition, Feed, Snapshot, Subscriber};
pub use kube::changes::ChangeWatch;
pub use kube::service::{ServiceEndpoint, ServiceState, ServiceView, ServiceWatch};
pub use live::{Binding, Sources};
pub use pool::Pool;
pub use report::{RecordReport, age_seconds};
pub use service_name::{ServiceName, ServiceNameError, cluster_domain, object_name};
pub use settings::{ClusterWatch, Kubeconfig, ServiceNames, WatchedFile};
pub use zone_file::ZoneFile;

pub use crate::zone::SourceKind;
