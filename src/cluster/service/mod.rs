//! Follows one DNS Service and its EndpointSlices, for `service://NAMESPACE/NAME`.

mod objects;
mod routing;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use parking_lot::Mutex;
use tokio::sync::watch::{Receiver, Sender};
use tokio::task::JoinSet;
use tracing::{info, warn};

use self::objects::{Objects, ServiceSlice, Spec};
use self::routing::Routing;
use super::api::ApiServer;
use super::follow::{Change, Selector, Subscriber, WatchState, follow};
use super::names::{SERVICE_LABEL, ServiceName};

/// What is known of a Service. Addresses and endpoints are kept while the API server is unreachable.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct ServiceView {
    /// The cluster IPs with the UDP port for DNS, the primary family's first.
    pub addresses: Vec<SocketAddr>,
    /// The endpoints, sorted and without duplicates. Starting and terminating ones are included.
    pub endpoints: Vec<ServiceEndpoint>,
    pub routing: Routing,
    pub state: ServiceState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServiceEndpoint {
    /// The endpoint's IP address and target port.
    pub address: SocketAddr,
    pub is_ready: bool,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub enum ServiceState {
    /// The first requests have neither succeeded nor failed.
    #[default]
    Waiting,
    Synced,
    NoSuchService,
    /// With its cause, in one line.
    Trouble(String),
}

impl ServiceView {
    pub fn ips(&self) -> Vec<IpAddr> {
        self.addresses.iter().map(SocketAddr::ip).collect()
    }
}

impl fmt::Display for ServiceState {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Waiting => "waiting for the API server",
            Self::Synced => "in sync",
            Self::NoSuchService => "there is no such Service",
            Self::Trouble(cause) => cause,
        })
    }
}

/// Watches until it is dropped.
pub struct ServiceWatch {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

struct Shared {
    name: ServiceName,
    objects: Mutex<Objects>,
    view: Sender<ServiceView>,
}

impl ServiceWatch {
    /// Runs on the current runtime, and never waits for the network.
    pub fn start(name: &ServiceName, server: Arc<ApiServer>) -> Self {
        let shared = Arc::new(Shared {
            name: name.clone(),
            objects: Mutex::default(),
            view: Sender::default(),
        });
        let ServiceName { namespace, name } = name;
        let selector =
            |labels, fields| Selector { namespace: Some(namespace.clone()), labels, fields };
        let mut tasks = JoinSet::new();
        let by_name = selector(None, Some(format!("metadata.name={name}")));
        tasks.spawn(follow(server.clone(), by_name, Specs(shared.clone())));
        let by_label = selector(Some(format!("{SERVICE_LABEL}={name}")), None);
        tasks.spawn(follow(server, by_label, Slices(shared.clone())));
        Self { shared, _tasks: tasks }
    }

    pub fn name(&self) -> &ServiceName {
        &self.shared.name
    }

    pub fn current(&self) -> ServiceView {
        self.shared.view.borrow().clone()
    }

    /// A receiver that wakes only when the view changes. It does not keep the watch running.
    pub fn subscribe(&self) -> Receiver<ServiceView> {
        self.shared.view.subscribe()
    }
}

impl Shared {
    fn update(&self, edit: impl FnOnce(&mut Objects)) {
        let mut objects = self.objects.lock();
        edit(&mut objects);
        let (name, new) = (&self.name, objects.view());
        self.view.send_if_modified(|old| {
            if (&old.state, &old.addresses) != (&new.state, &new.addresses) {
                match &new.state {
                    ServiceState::Waiting => {}
                    ServiceState::Synced => info!("Service {name} is at {:?}", new.addresses),
                    state => warn!("Service {name}: {state}"),
                }
            }
            std::mem::replace(old, new) != *old
        });
    }
}

struct Specs(Arc<Shared>);

impl Subscriber for Specs {
    type Object = Service;
    type Kept = Spec;

    async fn apply(&self, change: Change<Spec>) {
        self.0.update(|objects| objects.apply_spec(change));
    }

    async fn set_state(&self, state: WatchState) {
        self.0.update(|objects| objects.service_watch = state);
    }
}

struct Slices(Arc<Shared>);

impl Subscriber for Slices {
    type Object = EndpointSlice;
    type Kept = ServiceSlice;

    async fn apply(&self, change: Change<ServiceSlice>) {
        self.0.update(|objects| objects.apply_slices(change));
    }

    async fn set_state(&self, state: WatchState) {
        self.0.update(|objects| objects.slice_watch = state);
    }
}
