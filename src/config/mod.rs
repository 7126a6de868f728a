//! Corefile text to a typed, validated model.

mod endpoints;

pub use endpoints::{ClusterWatch, Kubeconfig, ServiceNames};
