//! Records from Kubernetes EndpointSlices.
//!
//! kube's watcher follows each `scope` (see `watch`) and reports to the `publisher`, whose
//! `inventory` turns slices into records. Under kube's client lies `api`, which asks `login` who we
//! are and `dial` for a connection. `service` follows one Service by the same means.

mod api;
mod backoff;
pub(super) mod changes;
mod dial;
mod discovery;
mod http;
mod inventory;
mod label;
mod login;
mod proxy;
mod publisher;
mod scope;
pub(super) mod service;
mod slice;
pub mod state;
mod watch;

use std::net::IpAddr;
use std::sync::Arc;

use kube::runtime::watcher;
use tokio::task::JoinSet;

use self::api::ApiServer;
use self::login::Login;
use self::publisher::{Publisher, ScopeSlices};
use self::scope::WatchScope;
use super::{Feed, SourceKind};
use crate::source::{ClusterWatch, Kubeconfig};
use crate::wire::NameRef;

/// Looks up the names that pass a test in the tables that this server serves, so that reaching the API server never
/// takes a DNS query to ourselves. It should give every source's addresses, not only the winner's:
/// when all the endpoints that we remember are gone, the hosts file is the way back.
pub type LocalNames = Arc<dyn Fn(&dyn Fn(NameRef<'_>) -> bool) -> Vec<IpAddr> + Send + Sync>;

/// Watches one cluster until it is dropped.
pub struct KubeSource {
    feed: Arc<Feed>,
    publisher: Arc<Publisher>,
    _tasks: JoinSet<()>,
}

impl KubeSource {
    /// Publishes the state file's records before it returns, and never waits for the network.
    ///
    /// If one of the `running` sources watches the same cluster, its records are taken instead, so
    /// that a reload which changes the settings leaves no gap.
    pub fn start<'a>(
        settings: &ClusterWatch,
        local_names: LocalNames,
        mut running: impl Iterator<Item = &'a Self>,
    ) -> Self {
        let inherited = running.find_map(|source| source.publisher.state_for(settings));
        let feed = Feed::new(SourceKind::Endpoints, feed_label(settings));
        let (publisher, publishing) = Publisher::new(settings, feed.clone(), inherited);
        let login = Login::new(settings.kubeconfig.clone());
        let server = Arc::new(ApiServer::new(login, local_names, Some(publisher.clone())));

        let mut tasks = JoinSet::new();
        tasks.spawn(publishing);
        if let Some(path) = &settings.state {
            tasks.spawn(state::keep_saved(path.clone(), publisher.states()));
        }
        if settings.cluster.is_none() {
            tasks.spawn(discovery::follow(server.clone(), publisher.clone()));
        }
        for scope in WatchScope::all(settings) {
            let selector = watcher::Config::default().labels(&scope.label_selector());
            let namespace = scope.namespace.clone();
            let slices = ScopeSlices { scope: scope.into(), publisher: publisher.clone() };
            tasks.spawn(watch::follow(Some(namespace), selector, server.clone(), slices));
        }
        Self { feed, publisher, _tasks: tasks }
    }

    pub fn feed(&self) -> &Arc<Feed> {
        &self.feed
    }
}

fn feed_label(settings: &ClusterWatch) -> String {
    match &settings.kubeconfig {
        None => "kubernetes".into(),
        Some(Kubeconfig { path, context: None }) => path.display().to_string(),
        Some(Kubeconfig { path, context: Some(context) }) => {
            format!("{} ({context})", path.display())
        }
    }
}

/// Runs work that may block away from the control plane's thread.
async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller.
        Err(Err(_)) => std::future::pending().await,
    }
}
