//! Builds a running service from a configuration.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::runtime::Handle;

use crate::admin::{Instance, Service};
use crate::config::{Config, Problem};
use crate::pipeline::{Block, Router};
use crate::source::Pool;
use crate::source::kube::LocalNames;
use crate::wire::NameRef;

/// Binds nothing, and leaves `previous` as it is, so that a reload which fails has changed nothing.
pub fn assemble(
    config: &Config,
    pool: &mut Pool,
    previous: &Service,
    runtime: &Handle,
) -> Result<Service, Problem> {
    let mut blocks = Vec::new();
    let mut zones = BTreeMap::<_, Vec<_>>::new();
    for settings in &config.blocks {
        let block = Arc::new(Block::start(settings.clone(), pool, &previous.blocks, runtime)?);
        for key in &settings.keys {
            for address in settings.addresses(key) {
                zones.entry(address.value).or_default().push((key.zone.clone(), block.clone()));
            }
        }
        blocks.push(block);
    }
    let routers =
        zones.into_iter().map(|(address, zones)| Arc::new(Router::new(address, zones))).collect();
    Ok(Service { blocks, routers })
}

/// Every address that a source has for a name, best source first, as a client on loopback would get it.
pub(super) fn local_names(instance: &Arc<Instance>) -> LocalNames {
    let instance = Arc::downgrade(instance);
    Arc::new(move |name: NameRef<'_>| {
        let mut addresses: Vec<IpAddr> = Vec::new();
        let service =
            instance.upgrade().map(|instance| instance.service.load_full()).unwrap_or_default();
        for binding in service.bindings().filter(|binding| binding.scope.covers(name)) {
            let snapshot = binding.feed().snapshot();
            for input in binding.inputs(&snapshot) {
                for record in input
                    .records
                    .iter()
                    .filter(|record| record.name == name)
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
