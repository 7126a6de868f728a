//! Hands out watchers, so that blocks with equal settings share one and a reload keeps it.

use std::sync::{Arc, Weak};

use super::endpoints::EndpointsSource;
use super::hosts::HostsSource;
use super::{ClusterWatch, Feed, WatchedFile, ZoneFile};
use crate::cluster::{Clusters, LocalNames};
use crate::corefile::Problems;
use crate::wire::Name;

/// Keeps a watcher running.
pub enum Watcher {
    Hosts(HostsSource),
    Endpoints(EndpointsSource),
}

impl Watcher {
    pub fn feed(&self) -> &Arc<Feed> {
        match self {
            Self::Hosts(source) => source.feed(),
            Self::Endpoints(source) => source.feed(),
        }
    }
}

#[derive(PartialEq)]
enum SourceKey {
    Hosts(WatchedFile),
    Cluster(ClusterWatch),
}

/// The running watchers, held by weak references: a watcher stops when the last block that uses it is gone.
pub struct Pool {
    watchers: Vec<(SourceKey, Weak<Watcher>)>,
    zone_files: Vec<Weak<ZoneFile>>,
    pub clusters: Clusters,
}

impl Pool {
    pub fn new(local_names: LocalNames) -> Self {
        Self { watchers: Vec::new(), zone_files: Vec::new(), clusters: Clusters::new(local_names) }
    }

    pub(super) fn hosts(&mut self, file: &WatchedFile) -> std::io::Result<Arc<Watcher>> {
        let watched = SourceKey::Hosts(file.clone());
        // A file that is not watched is read again at each reload.
        if let Some(watcher) = self.running(&watched).filter(|_| file.reload.is_some()) {
            return Ok(watcher);
        }
        let predecessor = self.watchers.iter().rev().find_map(|(watched, watcher)| match watched {
            SourceKey::Hosts(other) if other.path == file.path => watcher.upgrade(),
            _ => None,
        });
        let source =
            HostsSource::start(file, predecessor.map(|watcher| watcher.feed().snapshot()))?;
        Ok(self.add(watched, Watcher::Hosts(source)))
    }

    pub(super) fn cluster(&mut self, settings: &ClusterWatch) -> Arc<Watcher> {
        let watched = SourceKey::Cluster(settings.clone());
        self.running(&watched).unwrap_or_else(|| {
            let others: Vec<_> =
                self.watchers.iter().flat_map(|(_, other)| other.upgrade()).collect();
            let others = others.iter().filter_map(|other| match &**other {
                Watcher::Endpoints(source) => Some(source),
                Watcher::Hosts(_) => None,
            });
            let source = EndpointsSource::start(
                settings,
                self.clusters.server(&settings.kubeconfig),
                others,
            );
            self.add(watched, Watcher::Endpoints(source))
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

    fn running(&self, wanted: &SourceKey) -> Option<Arc<Watcher>> {
        self.watchers
            .iter()
            .filter(|(watched, _)| watched == wanted)
            .find_map(|(_, watcher)| watcher.upgrade())
    }

    fn add(&mut self, watched: SourceKey, watcher: Watcher) -> Arc<Watcher> {
        let watcher = Arc::new(watcher);
        self.watchers.retain(|(_, watcher)| watcher.strong_count() > 0);
        self.watchers.push((watched, Arc::downgrade(&watcher)));
        watcher
    }
}
