//! A server block while its directives start.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::runtime::Handle;
use tracing::debug;

use super::BlockSettings;
use crate::cache::Cache;
use crate::chain::{Chain, ErrorLog, Handler, Observer, PerRoute, Plugin, Stage};
use crate::cluster::ChangeWatch;
use crate::metrics::RouteLabels;
use crate::shortcut::Shortcut;
use crate::source::{Binding, Pool, Sources, ZoneFile};
use crate::upstream::Resolver;

/// What a block's directives have started. A reload reuses these, and commands such as `status` inspect them.
#[derive(Default)]
pub struct Engines {
    pub sources: Option<Arc<Sources>>,
    pub zone_files: Vec<Arc<ZoneFile>>,
    pub cache: Option<Arc<Cache>>,
    pub service_watch: Option<Arc<ChangeWatch>>,
    pub search_shortcut: Option<Arc<Shortcut>>,
    pub resolver: Option<Arc<Resolver>>,
}

/// The block that served the same zone before a reload.
#[derive(Clone, Copy)]
pub struct Predecessor<'a> {
    pub settings: &'a BlockSettings,
    pub engines: &'a Engines,
}

pub struct Startup<'a> {
    pub(super) block: &'a BlockSettings,
    pub(super) predecessor: Option<Predecessor<'a>>,
    /// Where any block listens.
    pub(super) own_addresses: &'a [SocketAddr],
    pub(super) pool: &'a mut Pool,
    pub(super) runtime: &'a Handle,
    pub(super) engines: Engines,
    /// The sources that will make the block's name tables.
    pub(super) bindings: Vec<Binding>,
    pub(super) errors: ErrorLog,
    /// The directive that is starting.
    pub(super) plugin: Plugin,
    /// The routes to count queries for. It is empty unless the block has `prometheus`.
    routes: &'a [RouteLabels],
    stages: Vec<Stage>,
    observers: Vec<Box<dyn Observer>>,
}

impl<'a> Startup<'a> {
    pub fn new(
        block: &'a BlockSettings,
        routes: &'a [RouteLabels],
        predecessor: Option<Predecessor<'a>>,
        own_addresses: &'a [SocketAddr],
        pool: &'a mut Pool,
        runtime: &'a Handle,
    ) -> Self {
        Self {
            block,
            predecessor,
            own_addresses,
            pool,
            runtime,
            engines: Engines::default(),
            bindings: Vec::new(),
            errors: Arc::new(|name, kind, cause| debug!("{} {kind} failed: {cause}", name.fqdn())),
            routes,
            plugin: Plugin::NONE,
            stages: Vec::new(),
            observers: Vec::new(),
        }
    }

    pub(super) fn finish(self) -> (Chain, Engines) {
        let Self { block, stages, observers, errors, engines, .. } = self;
        let BlockSettings { bufsize, serves_other_classes, .. } = *block;
        let title = block.to_string();
        (Chain { title, stages, observers, errors, bufsize, serves_other_classes }, engines)
    }

    pub(super) fn add_handler(&mut self, handler: impl Handler) {
        self.stages.push(Stage { plugin: self.plugin, handler: Box::new(handler) });
    }

    pub(super) fn add_observer(&mut self, observer: impl Observer) {
        self.observers.push(Box::new(observer));
    }

    /// Makes a directive's counters for each route, if the block has `prometheus`.
    pub(super) fn counters<T>(&self, make: impl FnMut(&RouteLabels) -> T) -> PerRoute<T> {
        PerRoute(self.routes.iter().map(make).collect())
    }

    /// Like [`Self::counters`], for counters that all the zones of an address share.
    pub(super) fn server_counters<T: Clone>(&self, make: impl Fn(&str) -> T) -> PerRoute<T> {
        let mut made = HashMap::new();
        self.counters(|route| {
            made.entry(route.server.clone()).or_insert_with(|| make(&route.server)).clone()
        })
    }
}
