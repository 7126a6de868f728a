//! Which slices to ask for. The API server does the filtering, so other Services cost nothing here.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::slice::KOPS_LABEL;
use crate::cluster::SERVICE_LABEL;
use crate::source::ClusterWatch;

pub const APISERVER_NAMESPACE: &str = "default";
pub const APISERVER_SERVICE: &str = "kubernetes";

/// The subject of one watch.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WatchScope {
    pub namespace: String,
    pub select: SliceSelection,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SliceSelection {
    /// Slices with the kOps label.
    Labelled,
    Services(BTreeSet<String>),
}

impl WatchScope {
    pub fn all(settings: &ClusterWatch) -> BTreeSet<Self> {
        let named = settings.services.iter().map(|named| (&*named.namespace, &*named.service));
        let mut services = BTreeMap::<&str, BTreeSet<String>>::new();
        for (namespace, service) in named.chain([(APISERVER_NAMESPACE, APISERVER_SERVICE)]) {
            services.entry(namespace).or_default().insert(service.into());
        }
        let labelled = settings.namespaces.iter().map(|name| (&**name, SliceSelection::Labelled));
        services
            .into_iter()
            .map(|(namespace, services)| (namespace, SliceSelection::Services(services)))
            .chain(labelled)
            .map(|(namespace, select)| Self { namespace: namespace.into(), select })
            .collect()
    }

    pub fn has_service(&self, namespace: &str, service: &str) -> bool {
        self.namespace == namespace
            && matches!(&self.select, SliceSelection::Services(services) if services.contains(service))
    }

    /// Whether both are the same watch, apart from which Services they name.
    pub fn is_like(&self, other: &Self) -> bool {
        self.namespace == other.namespace
            && (self.select == SliceSelection::Labelled)
                == (other.select == SliceSelection::Labelled)
    }

    /// Whether a list of this scope holds everything that a list of `other` would.
    pub fn covers(&self, other: &Self) -> bool {
        match &other.select {
            SliceSelection::Labelled => self == other,
            SliceSelection::Services(services) => {
                services.iter().all(|service| self.has_service(&other.namespace, service))
            }
        }
    }

    pub fn label_selector(&self) -> String {
        match &self.select {
            SliceSelection::Labelled => KOPS_LABEL.to_owned(),
            SliceSelection::Services(services) => {
                let services: Vec<_> = services.iter().map(String::as_str).collect();
                format!("{SERVICE_LABEL} in ({})", services.join(","))
            }
        }
    }
}
