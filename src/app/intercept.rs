//! `--intercept`: the flag, and what it means for a Corefile.

use std::net::{IpAddr, SocketAddr};

use tracing::info;

use crate::cluster::ServiceName;
use crate::config::{Config, Loaded};
use crate::corefile::{Problem, overlap};
use crate::node::DNS_PORT;
use crate::pipeline::Pipeline;
use crate::pods::Intercepted;
use crate::source::Pool;

/// The cluster's DNS, by address, by Service or both. With both, the addresses are used until the Service has been
/// read, and must belong to it.
#[derive(Default)]
pub struct Intercept {
    pub addresses: Vec<IpAddr>,
    pub service: Option<ServiceName>,
}

impl Intercept {
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty() && self.service.is_none()
    }

    pub fn watch(&self, pool: &mut Pool) -> Intercepted {
        let service = self.service.as_ref().map(|name| pool.clusters.service(name));
        Intercepted { given: self.addresses.clone(), service }
    }

    /// Adds the problems that only the flag shows, and drops those that it settles.
    pub fn review(&self, mut loaded: Loaded) -> Loaded {
        let Loaded { config, problems, .. } = &mut loaded;
        // A list with errors stays whole, with its count of the problems that were left out.
        if !problems.has_errors() {
            *problems = problems.iter().filter(|problem| !self.settles(problem)).cloned().collect();
        }
        let bound = config.iter().flat_map(|it| &it.blocks).flat_map(|block| &block.bind_services);
        for service in bound.filter(|it| Some(&it.value) != self.service.as_ref()) {
            let name = &service.value;
            problems.add(
                service.at.error(format!("to bind the Service {name} takes `--intercept {name}`")),
            );
        }
        config.take_if(|_| problems.has_errors());
        loaded
    }

    /// Whether the flag clears this problem. Forwarding to an intercepted address that a block also binds is no loop,
    /// since the server has no socket there.
    fn settles(&self, problem: &Problem) -> bool {
        problem
            .loops_at
            .is_some_and(|it| it.port() == DNS_PORT && self.addresses.contains(&it.ip()))
    }
}

/// Gives `bind service://` the addresses that are known so far.
pub fn bind(config: &Config, intercepted: &Intercepted) -> Config {
    let ips: Vec<_> = intercepted.addresses().iter().map(SocketAddr::ip).collect();
    config.with_service_addresses(&ips)
}

pub fn announce(pipeline: &Pipeline, intercepted: &Intercepted) {
    for address in intercepted.addresses() {
        if !pipeline.routers.iter().any(|router| overlap(router.address, address)) {
            info!("no block binds {address}, so pods' queries to it stay with CoreDNS");
        }
    }
}
