//! The Kubernetes client that every watch shares, and the watches of Services and network policies.
//!
//! `follow` lists and watches through kube's `Api`. Under that lies `api`, which gets credentials from `login`, and a
//! connection from `http` and `dial`.

mod api;
mod backoff;
mod changes;
mod corefile;
mod dial;
mod follow;
mod http;
mod login;
mod names;
mod partial;
mod policies;
mod proxy;
mod service;
mod url;

use std::sync::{Arc, Weak};

pub use api::{ApiServer, Caller, KnownEndpoints, LocalNames};
pub use backoff::Backoff;
pub use changes::{ChangeWatch, HARMLESS_GAP};
pub use corefile::{ConfigMapName, CorefileView, Revision, follow_corefile};
pub use follow::{Change, Selector, Subscriber, WatchState, follow};
pub use login::Kubeconfig;
pub use names::{SERVICE_LABEL, ServiceName, cluster_domain, cluster_in, object_name};
pub use policies::{PolicyChange, PolicyWatch};
pub use service::{ServiceEndpoint, ServiceState, ServiceView, ServiceWatch};

/// Hands out clients and watches, so that equal settings share one and a reload keeps it. Each ends with its last
/// user. A new watch runs on the current runtime.
pub struct Clusters {
    local_names: LocalNames,
    servers: Running<Option<Kubeconfig>, ApiServer>,
    services: Running<ServiceName, ServiceWatch>,
    changes: Running<Option<Kubeconfig>, ChangeWatch>,
}

impl Clusters {
    pub fn new(local_names: LocalNames) -> Self {
        Self {
            local_names,
            servers: Running(Vec::new()),
            services: Running(Vec::new()),
            changes: Running(Vec::new()),
        }
    }

    /// Without a `kubeconfig`, it logs in as the pod, or else by `$KUBECONFIG` or `~/.kube/config`.
    pub fn server(&mut self, kubeconfig: &Option<Kubeconfig>) -> Arc<ApiServer> {
        self.servers
            .get(kubeconfig, || ApiServer::new(kubeconfig.clone(), self.local_names.clone()))
    }

    pub fn service(&mut self, name: &ServiceName) -> Arc<ServiceWatch> {
        let server = self.server(&None);
        self.services.get(name, || ServiceWatch::start(name, server))
    }

    pub fn changes(&mut self, kubeconfig: &Option<Kubeconfig>) -> Arc<ChangeWatch> {
        let server = self.server(kubeconfig);
        self.changes.get(kubeconfig, || ChangeWatch::start(server))
    }
}

struct Running<K, V>(Vec<(K, Weak<V>)>);

impl<K: PartialEq + Clone, V> Running<K, V> {
    fn get(&mut self, key: &K, start: impl FnOnce() -> V) -> Arc<V> {
        self.0.retain(|(_, value)| value.strong_count() > 0);
        let running =
            self.0.iter().filter(|it| it.0 == *key).find_map(|(_, value)| value.upgrade());
        running.unwrap_or_else(|| {
            let value = Arc::new(start());
            self.0.push((key.clone(), Arc::downgrade(&value)));
            value
        })
    }
}
