//! Lets the Kubernetes source find the API server in our own tables.

use std::net::IpAddr;
use std::sync::Arc;

use crate::admin::Instance;
use crate::cluster::LocalNames;
use crate::wire::NameRef;

/// Every address that a source has for the wanted names, best source first, as a client on loopback would get it.
pub(super) fn local_names(instance: &Arc<Instance>) -> LocalNames {
    let instance = Arc::downgrade(instance);
    Arc::new(move |is_wanted: &dyn Fn(NameRef<'_>) -> bool| {
        let mut addresses: Vec<IpAddr> = Vec::new();
        let service =
            instance.upgrade().map(|instance| instance.service.load_full()).unwrap_or_default();
        for binding in service.bindings() {
            let snapshot = binding.feed().snapshot();
            for input in binding.inputs(&snapshot) {
                for record in input
                    .records
                    .iter()
                    .filter(|record| is_wanted(record.name) && binding.scope.covers(record.name))
                    .filter_map(|record| input.served(record, true))
                {
                    if !addresses.contains(&record.address) {
                        addresses.push(record.address);
                    }
                }
            }
        }
        addresses
    })
}
