//! Hands out watchers, so that blocks with equal settings share one and a reload keeps it.

use std::sync::{Arc, Weak};

use super::hosts::HostsSource;
use super::kube::{KubeSource, LocalNames};
use super::{
    ChangeWatch, ClusterWatch, Feed, Kubeconfig, ServiceName, ServiceWatch, WatchedFile, ZoneFile,
};
use crate::corefile::Problems;
use crate::wire::Name;

/// Keeps a watcher running.
pub enum Watcher {
    Hosts(HostsSource),
    Kube(KubeSource),
}

impl Watcher {
    pub fn feed(&self) -> &Arc<Feed> {
        match self {
            Self::Hosts(source) => source.feed(),
            Self::Kube(source) => source.feed(),
        }
    }
}

#[derive(PartialEq)]
enum Watched {
    Hosts(WatchedFile),
    Cluster(ClusterWatch),
}

/// Holds no watcher itself: one stops when the last block that uses it is gone.
pub struct Pool {
    watchers: Vec<(Watched, Weak<Watcher>)>,
    zone_files: Vec<Weak<ZoneFile>>,
    services: Vec<Weak<ServiceWatch>>,
    changes: Vec<Weak<ChangeWatch>>,
    local_names: LocalNames,
}

impl Pool {
    pub fn new(local_names: LocalNames) -> Self {
        let (watchers, zone_files, services, changes) = Default::default();
        Self { watchers, zone_files, services, changes, local_names }
    }

    pub(super) fn hosts(&mut self, file: &WatchedFile) -> std::io::Result<Arc<Watcher>> {
        let watched = Watched::Hosts(file.clone());
        // A file that is not watched is read again at each reload.
        if let Some(watcher) = self.running(&watched).filter(|_| file.reload.is_some()) {
            return Ok(watcher);
        }
        let predecessor = self.watchers.iter().rev().find_map(|(watched, watcher)| match watched {
            Watched::Hosts(other) if other.path == file.path => watcher.upgrade(),
            _ => None,
        });
        let source =
            HostsSource::start(file, predecessor.map(|watcher| watcher.feed().snapshot()))?;
        Ok(self.add(watched, Watcher::Hosts(source)))
    }

    pub(super) fn cluster(&mut self, settings: &ClusterWatch) -> Arc<Watcher> {
        let watched = Watched::Cluster(settings.clone());
        self.running(&watched).unwrap_or_else(|| {
            let others: Vec<_> =
                self.watchers.iter().flat_map(|(_, other)| other.upgrade()).collect();
            let others = others.iter().filter_map(|other| match &**other {
                Watcher::Kube(source) => Some(source),
                Watcher::Hosts(_) => None,
            });
            let source = KubeSource::start(settings, self.local_names.clone(), others);
            self.add(watched, Watcher::Kube(source))
        })
    }

    /// Logs in as the pod, or else by `$KUBECONFIG`. A new watch runs on the current runtime.
    pub fn service(&mut self, name: &ServiceName) -> Arc<ServiceWatch> {
        self.services.retain(|watch| watch.strong_count() > 0);
        let running = self.services.iter().filter_map(Weak::upgrade).find(|it| it.name() == name);
        running.unwrap_or_else(|| {
            let watch = Arc::new(ServiceWatch::start(name, None, self.local_names.clone()));
            self.services.push(Arc::downgrade(&watch));
            watch
        })
    }

    pub fn changes(&mut self, kubeconfig: &Option<Kubeconfig>) -> Arc<ChangeWatch> {
        self.changes.retain(|watch| watch.strong_count() > 0);
        let running =
            self.changes.iter().filter_map(Weak::upgrade).find(|it| it.kubeconfig == *kubeconfig);
        running.unwrap_or_else(|| {
            let watch = Arc::new(ChangeWatch::start(kubeconfig.clone(), self.local_names.clone()));
            self.changes.push(Arc::downgrade(&watch));
            watch
        })
    }

    pub fn zone_file(
        &mut self,
        file: &WatchedFile,
        origin: &Name,
    ) -> Result<Arc<ZoneFile>, Problems> {
        self.zone_files.retain(|source| source.strong_count() > 0);
        let running = self.zone_files.iter().rev().filter_map(Weak::upgrade);
        let mut same = running.filter(|it| it.file.path == file.path && it.origin == *origin);
        // A file that is not watched is read again at each reload.
        if let Some(source) = same.clone().find(|it| it.file == *file && file.reload.is_some()) {
            return Ok(source);
        }
        let source = ZoneFile::start(file, origin, same.next().as_deref())?;
        self.zone_files.push(Arc::downgrade(&source));
        Ok(source)
    }

    fn running(&self, wanted: &Watched) -> Option<Arc<Watcher>> {
        self.watchers
            .iter()
            .filter(|(watched, _)| watched == wanted)
            .find_map(|(_, watcher)| watcher.upgrade())
    }

    fn add(&mut self, watched: Watched, watcher: Watcher) -> Arc<Watcher> {
        let watcher = Arc::new(watcher);
        self.watchers.retain(|(_, watcher)| watcher.strong_count() > 0);
        self.watchers.push((watched, Arc::downgrade(&watcher)));
        watcher
    }
}
