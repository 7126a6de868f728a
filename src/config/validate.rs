//! Finds conflicts between server blocks.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use super::Config;
use crate::cluster::ServiceName;
use crate::corefile::{Problems, overlap};
use crate::directive::Endpoints;

pub(super) fn find_conflicts(config: &Config, problems: &mut Problems) {
    duplicate_zones(config, problems);
    http_on_dns_ports(config, problems);
    shared_state_files(config, problems);
}

#[derive(PartialEq, Eq, Hash)]
enum Place<'a> {
    Address(SocketAddr),
    Service(&'a ServiceName),
}

fn duplicate_zones(config: &Config, problems: &mut Problems) {
    let mut seen = HashMap::new();
    for block in &config.blocks {
        for key in &block.keys {
            let addresses = block.addresses(key).into_iter().map(|it| Place::Address(it.value));
            for place in addresses.chain(block.bind_services.iter().map(|it| Place::Service(it))) {
                if let Some(first) = seen.insert((place, key), &block.at) {
                    problems.add(
                        block
                            .at
                            .error(format!("`{key}` is already served by the block at {first}")),
                    );
                }
            }
        }
    }
}

fn http_on_dns_ports(config: &Config, problems: &mut Problems) {
    let addresses = config.blocks.iter().flat_map(|block| block.all_addresses());
    let dns: HashSet<_> = addresses.map(|it| it.value).collect();
    for (_, address, at) in config.http_routes() {
        if dns.iter().any(|dns| overlap(*dns, address)) {
            problems.add(at.error(format!("cannot serve HTTP on {address}: DNS has that port")));
        }
    }
}

fn shared_state_files(config: &Config, problems: &mut Problems) {
    let mut users = HashMap::new();
    for endpoints in config.blocks.iter().flat_map(|block| block.all::<Endpoints>()) {
        let Some(path) = &endpoints.watch.state else { continue };
        let first = *users.entry(path).or_insert(endpoints);
        if first.watch != endpoints.watch {
            let message = format!(
                "the `endpoints` at {} watches something else and has the same `state` file",
                first.at
            );
            problems.add(endpoints.at.error(message));
        }
    }
}
