//! Turns EndpointSlices into records. Nothing here waits, logs or does I/O.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::label;
use super::scope::{APISERVER_NAMESPACE, APISERVER_SERVICE, SliceSelection, WatchScope};
use super::slice::{KOPS_LABEL, Slice, usable};
use super::state::{Listing, State};
use crate::cluster::Change;
use crate::source::{ClusterWatch, Snapshot};
use crate::wire::Name;
use crate::zone::{Provenance, Record, Records};

#[derive(Default)]
struct Held {
    slices: BTreeMap<String, Slice>,
    /// The scope has been listed, so a slice that is not here does not exist.
    is_whole: bool,
}

pub struct Inventory {
    settings: ClusterWatch,
    cluster: Option<Name>,
    awaits_cluster: bool,
    scopes: BTreeMap<WatchScope, Held>,
    /// The `default/kubernetes` slices as they last were with addresses.
    apiserver: Vec<Slice>,
    /// While `apiserver` is empty: the labelled slices with the API server's names, as they last were
    /// with addresses.
    stand_ins: Vec<Slice>,
}

impl Inventory {
    pub fn new(settings: &ClusterWatch) -> Self {
        Self {
            settings: settings.clone(),
            cluster: settings.cluster.clone(),
            awaits_cluster: settings.cluster.is_none(),
            scopes: WatchScope::all(settings)
                .into_iter()
                .map(|scope| (scope, Held::default()))
                .collect(),
            apiserver: Vec::new(),
            stand_ins: Vec::new(),
        }
    }

    /// Restores the parts of `state` that the current settings still ask for.
    pub fn restore(&mut self, state: State) {
        self.set_cluster(self.cluster.clone().or(state.cluster));
        for (scope, held) in &mut self.scopes {
            if let Some(stored) = state.watches.iter().find(|stored| stored.scope.is_like(scope)) {
                let slices = by_name(stored.slices.clone());
                *held = Held { slices, is_whole: stored.scope.covers(scope) };
            }
        }
        self.apiserver = state.apiserver;
        self.stand_ins = state.stand_ins;
        self.stand_ins.retain(|slice| self.settings.namespaces.contains(&slice.namespace));
    }

    /// The state to save, or `None` while too little is known to help a later start.
    pub fn state(&self) -> Option<State> {
        let listings = self.scopes.iter().filter(|(_, held)| held.is_whole).map(|(scope, held)| {
            Listing { scope: scope.clone(), slices: held.slices.values().cloned().collect() }
        });
        let watches: Vec<_> = listings.collect();
        (!self.awaits_cluster && !watches.is_empty()).then(|| State {
            cluster: self.cluster.clone(),
            apiserver: self.apiserver.clone(),
            stand_ins: self.stand_ins.clone(),
            watches,
        })
    }

    pub fn is_same_cluster(&self, settings: &ClusterWatch) -> bool {
        settings.kubeconfig == self.settings.kubeconfig
            && settings.cluster.as_ref().zip(self.cluster()).is_none_or(|(new, old)| new == old)
    }

    pub fn cluster(&self) -> Option<&Name> {
        self.cluster.as_ref()
    }

    /// Sets the cluster's name. `None` means that it cannot be learnt, and ends the wait for it.
    pub fn set_cluster(&mut self, cluster: Option<Name>) {
        self.cluster = cluster;
        self.awaits_cluster = false;
        self.remember_apiserver();
    }

    pub fn apply(&mut self, scope: &WatchScope, change: Change<Slice>) {
        let Some(held) = self.scopes.get_mut(scope) else { return };
        let touched = match change {
            Change::Listed(listed) => {
                *held = Held { slices: by_name(listed), is_whole: true };
                return self.remember_apiserver();
            }
            Change::Applied(new) => [held.slices.insert(new.name.clone(), new.clone()), Some(new)],
            Change::Deleted(gone) => [held.slices.remove(&gone.name), None],
        };
        // `remember_apiserver` scans every slice, so skip it for events about unrelated slices.
        let names = self.apiserver_names();
        if touched.iter().flatten().any(|slice| {
            slice.service.as_deref() == Some(APISERVER_SERVICE)
                || self.label_name(slice).is_some_and(|name| names.contains(&name))
        }) {
            self.remember_apiserver();
        }
    }

    /// Keeps the API server's last addresses. The last one to stop empties its slice, just when its name is needed
    /// most.
    fn remember_apiserver(&mut self) {
        let current: Vec<_> = self
            .of_service(APISERVER_NAMESPACE, APISERVER_SERVICE)
            .filter(|slice| slice.has_addresses())
            .cloned()
            .collect();
        if !current.is_empty() {
            self.apiserver = current;
        }
        if !self.apiserver.is_empty() {
            return self.stand_ins.clear();
        }
        let is_listed = self.scopes.iter().any(|(scope, held)| {
            scope.has_service(APISERVER_NAMESPACE, APISERVER_SERVICE) && held.is_whole
        });
        let names = self.apiserver_names();
        let stand_ins: Vec<_> = self
            .labelled()
            .filter(|slice| slice.has_addresses())
            .filter(|slice| self.label_name(slice).is_some_and(|name| names.contains(&name)))
            .cloned()
            .collect();
        if is_listed && !stand_ins.is_empty() {
            self.stand_ins = stand_ins;
        }
    }

    pub fn apiserver_addresses(&self) -> Vec<SocketAddr> {
        let addresses = usable(&Vec::from_iter(&self.apiserver)).into_iter();
        addresses.filter_map(|(address, slice)| Some((address, slice.port?).into())).collect()
    }

    pub fn snapshot(&self) -> Snapshot {
        let apiserver_names = self.apiserver_names();
        let mut sources = BTreeMap::<Name, Vec<&Slice>>::new();
        for name in &apiserver_names {
            sources.entry(name.clone()).or_default().extend(&self.apiserver);
        }
        for named in &self.settings.services {
            for name in &named.names {
                let slices = self.of_service(&named.namespace, &named.service);
                sources.entry(name.clone()).or_default().extend(slices);
            }
        }
        let complete = !self.awaits_cluster && self.scopes.values().all(|held| held.is_whole);
        let expected = if complete { Vec::new() } else { sources.keys().cloned().collect() };

        let named = |slice| Some((self.label_name(slice)?, slice));
        let labelled = self.labelled().filter_map(named);
        let labelled = labelled.filter(|(name, _)| !apiserver_names.contains(name));
        for (name, slice) in labelled.chain(self.stand_ins.iter().filter_map(named)) {
            sources.entry(name).or_default().push(slice);
        }

        let mut records = Records::default();
        for (name, slices) in &sources {
            for (address, slice) in usable(slices) {
                let provenance = Provenance { place: &slice.to_string(), line: None };
                records.push(Record { name: name.view(), address, provenance });
            }
        }
        Snapshot { records, complete, expected, skipped: self.faults().len() }
    }

    /// One sentence for each slice that is left out.
    pub fn faults(&self) -> BTreeSet<String> {
        let slices = self.slices(|_| true);
        let bad_addresses = slices.filter_map(|slice| Some((slice, slice.fault.clone()?)));
        let bad_labels =
            self.labelled().filter(|slice| slice.fault.is_none()).filter_map(|slice| {
                let value = slice.label.as_ref()?;
                let error = label::name(value, self.cluster()?).err()?;
                Some((slice, format!("its label {KOPS_LABEL}={value:?} {error}")))
            });
        let faults = bad_addresses.chain(bad_labels);
        faults.map(|(slice, fault)| format!("skipping {slice}: {fault}")).collect()
    }

    pub fn apiserver_names(&self) -> Vec<Name> {
        if !self.settings.apiserver.is_empty() {
            return self.settings.apiserver.clone();
        }
        self.cluster.iter().flat_map(|name| label::under_cluster("api.internal", name)).collect()
    }

    fn label_name(&self, slice: &Slice) -> Option<Name> {
        label::name(slice.label.as_ref()?, self.cluster()?).ok()
    }

    fn labelled(&self) -> impl Iterator<Item = &Slice> {
        self.slices(|scope| scope.select == SliceSelection::Labelled)
    }

    fn of_service(&self, namespace: &str, service: &str) -> impl Iterator<Item = &Slice> {
        self.slices(move |scope| scope.has_service(namespace, service))
            .filter(move |slice| slice.service.as_deref() == Some(service))
    }

    fn slices(&self, wanted: impl Fn(&WatchScope) -> bool) -> impl Iterator<Item = &Slice> {
        let scopes = self.scopes.iter().filter(move |(scope, _)| wanted(scope));
        scopes.flat_map(|(_, held)| held.slices.values())
    }
}

fn by_name(slices: Vec<Slice>) -> BTreeMap<String, Slice> {
    slices.into_iter().map(|slice| (slice.name.clone(), slice)).collect()
}
