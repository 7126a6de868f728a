//! A block's sources, and the tables that follow them.

use std::num::NonZeroU32;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::pool::Watcher;
use super::{Feed, Pool, Snapshot, SourceKind, Subscriber};
use crate::config::{self, Hosts, Loopback, Problem, Scope};
use crate::wire::{NameRef, RecordType};
use crate::zone::{Authority, Finding, Input, Layer, Origin, Record, Records};

/// One directive and the watcher behind it.
pub struct Binding {
    pub scope: Scope,
    loopback: Loopback,
    inline: Records,
    watcher: Arc<Watcher>,
}

impl Binding {
    fn for_hosts(hosts: &Hosts, watcher: Arc<Watcher>) -> Self {
        let mut inline = Records::default();
        inline.extend(hosts.inline.iter().map(|entry| Record {
            name: entry.name.view(),
            address: entry.address,
            origin: Origin { place: &entry.at.file, line: NonZeroU32::new(entry.at.line) },
        }));
        Self { scope: hosts.scope.clone(), loopback: hosts.loopback, inline, watcher }
    }

    pub fn feed(&self) -> &Arc<Feed> {
        self.watcher.feed()
    }

    /// Whether the first records are there. Inline entries count, since their file may never be meant to exist.
    pub fn has_started(&self) -> bool {
        self.feed().snapshot().complete || !self.inline.is_empty()
    }

    /// `snapshot` is one of this binding's feed.
    pub fn inputs<'a>(&'a self, snapshot: &'a Snapshot) -> [Input<'a>; 2] {
        [&snapshot.records, &self.inline].map(|records| Input {
            records,
            scope: &self.scope,
            loopback: self.loopback,
        })
    }
}

/// The table of one kind of source, replaced whole whenever one of them changes.
pub struct LiveLayer {
    pub kind: SourceKind,
    pub bindings: Vec<Binding>,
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

impl Subscriber for LiveLayer {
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
    }
}

pub struct Sources {
    authority: Authority,
    /// In their order of precedence.
    layers: [Option<Arc<LiveLayer>>; 2],
}

impl Sources {
    /// Hosts files and the state file are read before this returns.
    pub fn start(block: &config::Block, pool: &mut Pool) -> Result<Self, Problem> {
        let endpoints = block.endpoints.iter().map(|endpoints| Binding {
            scope: endpoints.scope.clone(),
            loopback: Loopback::Keep,
            inline: Records::default(),
            watcher: pool.cluster(&endpoints.watch),
        });
        let endpoints = LiveLayer::start(SourceKind::Endpoints, endpoints.collect());
        let hosts = block.hosts.iter().map(|hosts| {
            let watcher = pool
                .hosts(&hosts.file)
                .map_err(|error| hosts.at.error(format!("cannot start a watcher: {error}")))?;
            Ok(Binding::for_hosts(hosts, watcher))
        });
        let layers = [
            endpoints,
            LiveLayer::start(SourceKind::Hosts, hosts.collect::<Result<_, Problem>>()?),
        ];
        let scopes = layers
            .iter()
            .flatten()
            .flat_map(|layer| layer.bindings.iter().map(|binding| (layer.kind, &binding.scope)));
        Ok(Self { authority: Authority::new(scopes), layers })
    }

    /// In their order of precedence.
    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.layers.iter().flatten().flat_map(|layer| &layer.bindings)
    }

    /// Takes no lock and writes nothing that another thread reads on its own queries.
    #[inline]
    pub fn tables(&self) -> Tables<'_> {
        let layers = self
            .layers
            .each_ref()
            .map(|layer| layer.as_ref().map(|layer| (layer.kind, layer.table.load())));
        Tables { authority: &self.authority, layers }
    }
}

/// A block's tables, held still for one query.
pub struct Tables<'a> {
    authority: &'a Authority,
    layers: [Option<(SourceKind, Guard<Arc<Layer>>)>; 2],
}

impl Tables<'_> {
    #[inline]
    pub fn find(
        &self,
        name: NameRef<'_>,
        record_type: RecordType,
        client_on_loopback: bool,
    ) -> Option<Finding<'_>> {
        let layers = self.layers.iter().flatten().map(|(kind, layer)| (*kind, &***layer));
        self.authority.find(layers, name, record_type, client_on_loopback)
    }
}
