//! Keeps the addresses of an upstream that is given as a Kubernetes Service.

use std::sync::Arc;

use super::UpstreamAddress;
use super::set::{FirstLookup, UpstreamSet};
use crate::source::{ServiceState, ServiceWatch};

pub(super) async fn follow(
    service: Arc<ServiceWatch>,
    target: usize,
    set: Arc<UpstreamSet>,
    first: FirstLookup,
) {
    let (mut views, mut first) = (service.subscribe(), Some(first));
    let source = set.plan.settings.source_address;
    views.mark_changed();
    while views.changed().await.is_ok() {
        let mut view = views.borrow_and_update().clone();
        view.addresses.retain(|to| source.is_none_or(|source| source.is_ipv4() == to.is_ipv4()));
        let is_settled = !view.addresses.is_empty() || view.state != ServiceState::Waiting;
        set.set_target(target, view.addresses.into_iter().map(UpstreamAddress::plain).collect());
        first.take_if(|_| is_settled);
    }
}
