//! Records from Kubernetes EndpointSlices.
//!
//! A watch for each `scope` reports to the `publisher`, whose `inventory` turns slices into records.

mod discovery;
mod inventory;
mod label;
mod publisher;
mod scope;
mod slice;
pub mod state;

use std::sync::Arc;

use tokio::task::JoinSet;

use self::publisher::{Publisher, ScopeSlices};
use self::scope::WatchScope;
use super::{ClusterWatch, Feed, SourceKind};
use crate::cluster::{ApiServer, Kubeconfig, Selector, follow};

/// Watches one cluster until it is dropped.
pub struct EndpointsSource {
    feed: Arc<Feed>,
    publisher: Arc<Publisher>,
    _tasks: JoinSet<()>,
}

impl EndpointsSource {
    /// Publishes the state file's records before it returns, and never waits for the network.
    ///
    /// If one of the `running` sources watches the same cluster, its records are taken instead, so
    /// that a reload which changes the settings leaves no gap.
    pub fn start<'a>(
        settings: &ClusterWatch,
        server: Arc<ApiServer>,
        mut running: impl Iterator<Item = &'a Self>,
    ) -> Self {
        let inherited = running.find_map(|source| source.publisher.state_for(settings));
        let feed = Feed::new(SourceKind::Endpoints, feed_label(settings));
        let (publisher, publishing) = Publisher::new(settings, feed.clone(), inherited);
        server.learn_from(Arc::<Publisher>::downgrade(&publisher));

        let mut tasks = JoinSet::new();
        tasks.spawn(publishing);
        if let Some(path) = &settings.state {
            tasks.spawn(state::keep_saved(path.clone(), publisher.states()));
        }
        if settings.cluster.is_none() {
            tasks.spawn(discovery::follow(server.clone(), publisher.clone()));
        }
        for scope in WatchScope::all(settings) {
            let (namespace, labels) = (Some(scope.namespace.clone()), Some(scope.label_selector()));
            let slices = ScopeSlices { scope: scope.into(), publisher: publisher.clone() };
            tasks.spawn(follow(
                server.clone(),
                Selector { namespace, labels, fields: None },
                slices,
            ));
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
