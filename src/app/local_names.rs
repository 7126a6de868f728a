//! Lets the Kubernetes source find the API server among the local names.

use std::sync::Arc;

use super::{Instance, without_repeats};
use crate::cluster::LocalNames;
use crate::wire::NameRef;

/// Every address that a source has for the wanted names, best source first, as a client on loopback would get it.
pub fn local_names(instance: &Arc<Instance>) -> LocalNames {
    let instance = Arc::downgrade(instance);
    Arc::new(move |is_wanted: &dyn Fn(NameRef<'_>) -> bool| {
        let mut addresses = Vec::new();
        let pipeline =
            instance.upgrade().map(|instance| instance.pipeline.load_full()).unwrap_or_default();
        for binding in pipeline.bindings() {
            let snapshot = binding.feed().snapshot();
            for input in binding.inputs(&snapshot) {
                let records = input.records.iter();
                let wanted =
                    records.filter(|it| is_wanted(it.name) && binding.scope.covers(it.name));
                addresses
                    .extend(wanted.filter_map(|it| input.served(it, true)).map(|it| it.address));
            }
        }
        without_repeats(addresses)
    })
}
