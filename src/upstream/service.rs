//! Keeps the upstreams that are given as a Kubernetes Service: one for each ready replica.

use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock};

use foldhash::quality::RandomState;

use super::UpstreamAddress;
use super::set::{FirstLookup, UpstreamSet};
use crate::cluster::{ServiceState, ServiceView, ServiceWatch};

const MAX_REPLICAS: usize = 15;
const DNS_PORT: u16 = 53;

pub(super) async fn follow(
    service: Arc<ServiceWatch>,
    target: usize,
    set: Arc<UpstreamSet>,
    first: FirstLookup,
) {
    let (mut views, mut first) = (service.subscribe(), Some(first));
    let presumed = service.name().address_in_environment().map(|ip| SocketAddr::new(ip, DNS_PORT));
    views.mark_changed();
    while views.changed().await.is_ok() {
        let view = views.borrow_and_update().clone();
        let upstreams = choose(&view, presumed, set.plan.settings.source_address);
        let is_settled = !upstreams.is_empty() || view.state != ServiceState::Waiting;
        set.set_target(target, upstreams);
        first.take_if(|_| is_settled);
    }
}

/// Picks ready replicas of one IP family, since a dual-stack replica has an address in both. If there are none, falls
/// back to the Service's own address.
fn choose(
    view: &ServiceView,
    presumed: Option<SocketAddr>,
    source: Option<IpAddr>,
) -> Vec<UpstreamAddress> {
    // A random order for each process: nodes pick different subsets, which stay stable as replicas come and go.
    static ORDER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    let mut addresses = view.addresses.iter().copied().chain(presumed);
    let own = addresses.find(|to| source.is_none_or(|source| source.is_ipv4() == to.is_ipv4()));
    let is_usable =
        |address: &SocketAddr| own.is_some_and(|own| own.is_ipv4() == address.is_ipv4());
    let mut replicas: Vec<_> = view
        .endpoints
        .iter()
        .filter(|it| it.is_ready)
        .map(|it| it.address)
        .filter(is_usable)
        .collect();
    replicas.sort_by_cached_key(|address| ORDER.hash_one(address));
    replicas.truncate(MAX_REPLICAS);
    replicas.sort();
    if replicas.is_empty() {
        return own.into_iter().map(UpstreamAddress::plain).collect();
    }
    replicas
        .into_iter()
        .map(|socket| UpstreamAddress { is_replica: true, ..UpstreamAddress::plain(socket) })
        .collect()
}
