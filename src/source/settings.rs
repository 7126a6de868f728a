//! What the sources watch.

use std::path::PathBuf;
use std::time::Duration;

use crate::cluster::Kubeconfig;
use crate::wire::Name;

/// A file to watch. Directives with equal settings share one watcher, and a reload keeps it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WatchedFile {
    pub path: PathBuf,
    /// The time between polls. Without it the file is read once.
    pub reload: Option<Duration>,
}

/// The settings of an EndpointSlice watch. Blocks with equal settings share one watch, and a reload keeps it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterWatch {
    /// Learnt from the API server's OIDC issuer when absent.
    pub cluster: Option<Name>,
    /// Names for the `default/kubernetes` slice. Empty means `api.internal.<cluster>`.
    pub apiserver: Vec<Name>,
    pub services: Vec<ServiceNames>,
    /// Where the kOps label is trusted.
    pub namespaces: Vec<String>,
    /// When absent: in-cluster, else `$KUBECONFIG`, else `~/.kube/config`.
    pub kubeconfig: Option<Kubeconfig>,
    pub state: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceNames {
    pub namespace: String,
    pub service: String,
    pub names: Vec<Name>,
}
