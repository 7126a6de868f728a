//! Keeps the program's tables of servers and names in step with the Corefile and the cluster.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use aya::maps::lpm_trie::Key;
use zerocopy::transmute;

use super::layout::{MAX_NAME, NameKey, ServerKey, Shared, ViewId};
use super::view::View;
use super::{Intercepted, maps};
use crate::corefile::overlap;
use crate::node;
use crate::pipeline::{Router, Service};
use crate::zone::ZonePattern;

/// A [`NameKey`], and how many of its bits count.
type NamePrefix = (u32, [u8; size_of::<NameKey>()]);

pub struct Views {
    pub service: Arc<Service>,
    pub intercepted: Intercepted,
    /// Why the tables lack something.
    pub trouble: Option<String>,
    /// Our own addresses whose queries the packet rules send to the intercepted server for now.
    pub fallen_back: Vec<SocketAddr>,
    /// For each router, the view of its socket and then the intercepted one.
    views: Vec<Arc<View>>,
    /// For each forwarder, whether it asked only the intercepted server when the views were made.
    passing: Vec<bool>,
    servers: BTreeMap<SocketAddr, ViewId>,
    names: BTreeMap<NamePrefix, bool>,
    server_map: maps::Servers,
    name_map: maps::Names,
    shared: &'static Shared,
}

impl Views {
    pub fn new(
        intercepted: Intercepted,
        (server_map, name_map): (maps::Servers, maps::Names),
        shared: &'static Shared,
    ) -> Self {
        Self {
            service: Arc::default(),
            intercepted,
            trouble: None,
            fallen_back: Vec::new(),
            views: Vec::new(),
            passing: Vec::new(),
            servers: BTreeMap::new(),
            names: BTreeMap::new(),
            server_map,
            name_map,
            shared,
        }
    }

    pub fn get(&self, id: ViewId) -> Option<&Arc<View>> {
        self.views.get(usize::from(id.0))
    }

    /// Those that some address leads to.
    pub fn in_use(&self) -> impl Iterator<Item = (ViewId, &Arc<View>)> {
        let ids = (0..=u8::MAX).map(ViewId);
        ids.zip(&self.views).filter(|(id, _)| self.servers.values().any(|it| it == id))
    }

    pub fn replace(&mut self, service: Arc<Service>) {
        (self.service, self.trouble) = (service, None);
        self.views.clear();
        self.refresh();
    }

    /// Follows the Service's endpoints, the node's addresses and the forwarders' upstreams.
    pub fn refresh(&mut self) {
        let Self { service, intercepted, .. } = &*self;
        let passing: Vec<_> = service.forwarders().map(|it| intercepted.is_all_of(it)).collect();
        if self.views.is_empty() || passing != self.passing {
            let both = |router| [None, Some(intercepted)].map(|it| View::new(router, service, it));
            self.views = service.routers.iter().flat_map(both).map(Arc::new).collect();
            self.passing = passing;
            self.store_names();
        }
        self.store_servers();
    }

    fn view_id(&self, is_intercepted: bool, is_wanted: impl Fn(&Router) -> bool) -> Option<ViewId> {
        let index = self
            .views
            .iter()
            .position(|it| it.is_intercepted == is_intercepted && is_wanted(&it.router));
        index?.try_into().ok().map(ViewId)
    }

    fn view_at(&self, address: SocketAddr, is_intercepted: bool) -> Option<ViewId> {
        self.view_id(is_intercepted, |router| router.address == address)
            .or_else(|| self.view_id(is_intercepted, |router| overlap(router.address, address)))
    }

    fn wanted_servers(&self) -> BTreeMap<SocketAddr, ViewId> {
        let mut wanted = BTreeMap::new();
        for router in self.intercepted.with_sockets(&self.service) {
            let addresses = node::reachable_by_pods(router.address).into_iter();
            let view = |it| self.view_at(it, self.fallen_back.contains(&it));
            wanted.extend(addresses.filter_map(|it| Some((it, view(it)?))));
        }
        let addresses = self.intercepted.addresses().into_iter();
        let served: Vec<_> =
            addresses.filter_map(|it| Some((it, self.view_at(it, true)?))).collect();
        for endpoint in self.intercepted.endpoints() {
            let of_family = served.iter().find(|(it, _)| it.is_ipv4() == endpoint.is_ipv4());
            wanted.extend(of_family.map(|&(_, view)| (endpoint, view)));
        }
        wanted.extend(served);
        wanted
    }

    fn store_servers(&mut self) {
        let wanted = self.wanted_servers();
        let key = |address: SocketAddr| -> [u8; _] { transmute!(ServerKey::from(address)) };
        for (address, _) in self.servers.extract_if(.., |it, _| !wanted.contains_key(it)) {
            let _ = self.server_map.remove(&key(address));
        }
        for (address, view) in wanted {
            if self.servers.insert(address, view) != Some(view)
                && let Err(error) = self.server_map.insert(key(address), view.0, 0)
            {
                self.trouble = Some(format!("cannot add {address}: {}", maps::cause(&error)));
            }
        }
        let mask = self.servers.keys().fold(0, |mask, it| mask | 1 << (it.port() % 64));
        self.shared.port_mask.store(mask, Relaxed);
    }

    fn store_names(&mut self) {
        let mut wanted = BTreeMap::new();
        for (id, view) in (0..=u8::MAX).map(ViewId).zip(&self.views) {
            for (pattern, is_taken) in view.patterns() {
                *wanted.entry(name_prefix(id, &pattern)).or_default() |= is_taken;
            }
        }
        // New ones first, so that no name of ours passes meanwhile.
        for (&(bits, key), &is_taken) in &wanted {
            if let Err(error) = self.name_map.insert(&Key::new(bits, key), u8::from(is_taken), 0) {
                let cause = maps::cause(&error);
                self.trouble = Some(format!("cannot add all of {} zones: {cause}", wanted.len()));
            }
        }
        for &(bits, key) in self.names.keys().filter(|it| !wanted.contains_key(it)) {
            let _ = self.name_map.remove(&Key::new(bits, key));
        }
        self.names = wanted;
    }
}

fn name_prefix(view: ViewId, pattern: &ZonePattern) -> NamePrefix {
    let (ZonePattern::Zone(name) | ZonePattern::Prefix(name)) = pattern;
    let is_prefix = matches!(pattern, ZonePattern::Prefix(_));
    let mut bytes = name.view().wire().to_vec();
    bytes.pop();
    if !is_prefix {
        bytes.reverse();
    }
    bytes.truncate(MAX_NAME);
    let mut key = NameKey { view, is_prefix, padding: [0; _], name: [0; _] };
    key.name[..bytes.len()].copy_from_slice(&bytes);
    (8 * (size_of::<NameKey>() - MAX_NAME + bytes.len()) as u32, transmute!(key))
}
