//! The image and the manifests, on a real kubelet.

mod daemonset;
mod full_node;
mod helm;
mod image;
mod ipv6;
mod kernel_cache;
mod modes;
mod oidc_discovery;
mod on_call;
mod plugin;
mod takeover;
mod transparent;
mod trial;
mod twins;
mod two_nodes;
mod world;
