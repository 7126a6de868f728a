//! A block's sources, and the tables that follow them.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::pool::Watcher;
use super::{ClusterWatch, Dependent, Feed, Pool, Snapshot, SourceKind, WatchedFile};
use crate::changes;
use crate::wire::{NameRef, RecordType};
use crate::zone::{Authority, Finding, Input, Layer, Loopback, Records, Scope};

/// One directive and the watcher behind it.
pub struct Binding {
    pub scope: Scope,
    loopback: Loopback,
    inline: Records,
    watcher: Arc<Watcher>,
}

impl Binding {
    /// The file is read before this returns.
    pub fn for_hosts(
        file: &WatchedFile,
        scope: Scope,
        loopback: Loopback,
        inline: Records,
        pool: &mut Pool,
    ) -> std::io::Result<Self> {
        Ok(Self { scope, loopback, inline, watcher: pool.hosts(file)? })
    }

    /// The state file is read before this returns.
    pub fn for_cluster(watch: &ClusterWatch, scope: Scope, pool: &mut Pool) -> Self {
        let watcher = pool.cluster(watch);
        Self { scope, loopback: Loopback::Keep, inline: Records::default(), watcher }
    }

    pub fn feed(&self) -> &Arc<Feed> {
        self.watcher.feed()
    }

    pub fn depends_on_client(&self) -> bool {
        matches!(self.loopback, Loopback::Replace { always: false, .. })
    }

    /// Whether the first records have loaded. With inline entries or `fallthrough`, a hosts file need not ever exist.
    pub fn has_started(&self) -> bool {
        let is_optional = !self.inline.is_empty() || self.scope.always_falls_through();
        self.feed().is_served() || self.feed().kind == SourceKind::Hosts && is_optional
    }

    /// The inputs for a table: the records of `snapshot`, which must be from this binding's feed, and the inline ones.
    pub fn inputs<'a>(&'a self, snapshot: &'a Snapshot) -> [Input<'a>; 2] {
        [&snapshot.records, &self.inline].map(|records| Input {
            records,
            scope: &self.scope,
            loopback: self.loopback,
        })
    }
}

/// The table of one kind of source, replaced whole whenever one of them changes.
struct LiveLayer {
    kind: SourceKind,
    bindings: Vec<Binding>,
    table: ArcSwap<Layer>,
    /// Keeps an older build from being stored over a newer one.
    building: Mutex<()>,
}

impl LiveLayer {
    fn start(kind: SourceKind, bindings: Vec<Binding>) -> Option<Arc<Self>> {
        if bindings.is_empty() {
            return None;
        }
        let layer = Arc::new(Self {
            kind,
            bindings,
            table: ArcSwap::default(),
            building: Mutex::default(),
        });
        for binding in &layer.bindings {
            binding.feed().subscribe(Arc::<Self>::downgrade(&layer));
        }
        layer.refresh();
        Some(layer)
    }
}

impl Dependent for LiveLayer {
    fn refresh(&self) {
        let _building = self.building.lock();
        let snapshots: Vec<_> =
            self.bindings.iter().map(|binding| binding.feed().snapshot()).collect();
        let inputs: Vec<_> = self
            .bindings
            .iter()
            .zip(&snapshots)
            .flat_map(|(binding, snapshot)| binding.inputs(snapshot))
            .collect();
        // A missing hosts file may be missing for good, so only Kubernetes is waited for.
        let incomplete = snapshots
            .iter()
            .find(|snapshot| self.kind == SourceKind::Endpoints && !snapshot.complete);
        self.table.store(Arc::new(Layer::build(
            &inputs,
            incomplete.map(|snapshot| snapshot.expected.clone()),
        )));
        changes::announce();
    }
}

pub struct Sources {
    authority: Authority,
    /// Endpoints and then hosts, which is their order of precedence.
    layers: [Option<Arc<LiveLayer>>; 2],
}

impl Sources {
    pub fn new(bindings: Vec<Binding>) -> Self {
        let (endpoints, hosts) =
            bindings.into_iter().partition(|binding| binding.feed().kind == SourceKind::Endpoints);
        let layers = [
            LiveLayer::start(SourceKind::Endpoints, endpoints),
            LiveLayer::start(SourceKind::Hosts, hosts),
        ];
        let scopes = layers
            .iter()
            .flatten()
            .flat_map(|layer| layer.bindings.iter().map(|binding| (layer.kind, &binding.scope)));
        Self { authority: Authority::new(scopes), layers }
    }

    /// The bindings, in their order of precedence.
    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.layers.iter().flatten().flat_map(|layer| &layer.bindings)
    }

    /// Loads the current tables. It takes no lock, and writes no memory that other threads' queries read.
    #[inline(always)]
    pub fn tables(&self) -> Tables<'_> {
        let load = |layer: &Option<Arc<LiveLayer>>| layer.as_ref().map(|layer| layer.table.load());
        Tables {
            authority: &self.authority,
            endpoints: load(&self.layers[0]),
            hosts: load(&self.layers[1]),
        }
    }
}

/// A snapshot of a block's tables, for one query.
pub struct Tables<'a> {
    authority: &'a Authority,
    endpoints: Option<Guard<Arc<Layer>>>,
    hosts: Option<Guard<Arc<Layer>>>,
}

impl Tables<'_> {
    #[inline]
    pub fn find(
        &self,
        name: NameRef<'_>,
        record_type: RecordType,
        client_on_loopback: bool,
    ) -> Option<Finding<'_>> {
        let endpoints = self.endpoints.as_ref().map(|layer| (SourceKind::Endpoints, &***layer));
        let hosts = self.hosts.as_ref().map(|layer| (SourceKind::Hosts, &***layer));
        let layers = endpoints.into_iter().chain(hosts);
        self.authority.find(layers, name, record_type, client_on_loopback)
    }
}
