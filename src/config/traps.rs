//! Looks at a whole configuration for conflicts, and for what is valid but cannot do what it seems to.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use super::{Block, Config, Problems, Target, Zones, overlap};
use crate::wire::Name;

pub(super) fn inspect(config: &Config, problems: &mut Problems) {
    duplicate_zones(config, problems);
    http_on_dns_ports(config, problems);
    shared_state_files(config, problems);
    // What failed to parse is missing from its block, which would set off false alarms.
    for block in config.blocks.iter().filter(|it| !it.keys.is_empty() && !it.is_incomplete) {
        let has = |directive| block.directives.contains(directive);
        if !has("hosts") && !has("endpoints") && !has("forward") && !has("acl") {
            problems.add(block.at.warning(
                "this block has no `hosts`, `endpoints` or `forward`, so every query gets SERVFAIL",
            ));
        }
        if block.detect_loops && !has("forward") {
            problems.add(block.at.warning("`loop` has no `forward` in this block to watch"));
        }
        sources(block, problems);
        forwards(block, problems);
    }
}

fn duplicate_zones(config: &Config, problems: &mut Problems) {
    let mut seen = HashMap::new();
    for block in &config.blocks {
        for key in &block.keys {
            for address in block.addresses(key) {
                if let Some(first) = seen.insert((address.value, &key.zone), &block.at) {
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
    let mut dns = HashSet::new();
    for block in &config.blocks {
        dns.extend(block.all_addresses().map(|it| it.value));
    }
    for block in &config.blocks {
        let health = block.health.iter().map(|health| (health.address, &health.at));
        let ready = block.ready.iter().map(|ready| (ready.address, &ready.at));
        let metrics = block.prometheus.iter().map(|metrics| (metrics.value, &metrics.at));
        for (address, at) in health.chain(ready).chain(metrics) {
            if dns.iter().any(|dns| overlap(*dns, address)) {
                problems
                    .add(at.error(format!("cannot serve HTTP on {address}: DNS has that port")));
            }
        }
    }
}

fn shared_state_files(config: &Config, problems: &mut Problems) {
    let mut users = HashMap::new();
    for endpoints in config.blocks.iter().filter_map(|block| block.endpoints.as_ref()) {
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

fn sources(block: &Block, problems: &mut Problems) {
    let zones = block.zones();
    let has_reverse_zone = zones.0.iter().any(|zone| zone.view().is_reverse());
    for (scope, at) in block.scopes() {
        // A reverse zone's block must list the zones of the names that its PTR records give.
        let is_for_ptr = |zone: &Name| has_reverse_zone && !zone.view().is_reverse();
        let is_outside = |zone: &Name| zones.intersection(&Zones(vec![zone.clone()])).0.is_empty();
        for zone in scope.zones().filter(|zone| is_outside(zone) && !is_for_ptr(zone)) {
            problems.add(at.warning(format!(
                "`{zone}` is outside this block's zones, so no query for it comes here"
            )));
        }
        if !scope.fallthrough.0.is_empty() && !block.directives.contains("forward") {
            problems.add(at.warning("`fallthrough` has no `forward` to fall to, so unknown names get SERVFAIL; remove it for NXDOMAIN"));
        }
    }
    let unserved =
        |name: &Name| format!("`{name}` is outside this directive's zones, so it is not served");
    for hosts in &block.hosts {
        if hosts.inline.is_empty() && !hosts.file.path.exists() {
            problems
                .add(hosts.at.warning(format!("{} does not exist yet", hosts.file.path.display())));
        }
        for entry in hosts.inline.iter().filter(|entry| !hosts.scope.covers(entry.name.view())) {
            problems.add(entry.at.warning(unserved(&entry.name)));
        }
    }
    if let Some(endpoints) = &block.endpoints {
        let names = endpoints
            .watch
            .services
            .iter()
            .flat_map(|service| &service.names)
            .chain(&endpoints.watch.apiserver);
        for name in names.filter(|name| !endpoints.scope.covers(name.view())) {
            problems.add(endpoints.at.warning(unserved(name)));
        }
    }
}

fn forwards(block: &Block, problems: &mut Problems) {
    let zones = block.zones();
    for (index, forward) in block.forwards.iter().enumerate() {
        let reach = forward.from.intersection(&zones);
        let owner = block.scopes().find(|(scope, _)| {
            let owned = Zones(scope.zones().cloned().collect());
            reach.0.iter().all(|zone| owned.contains(zone.view()))
                && reach.intersection(&scope.fallthrough).0.is_empty()
        });
        let earlier = block.forwards[..index].iter().find(|earlier| {
            earlier.next.is_empty()
                && reach.0.iter().all(|zone| earlier.from.contains(zone.view()))
                && reach.intersection(&earlier.except).0.is_empty()
        });
        let unreachable = match (owner, earlier) {
            _ if reach.0.is_empty() => Some("its zone is outside the block's zones".to_owned()),
            (Some((_, at)), _) => Some(format!(
                "the source at {at} owns all its names; give that one zones or `fallthrough`"
            )),
            (_, Some(earlier)) => {
                Some(format!("the `forward` at {} takes all its names first", earlier.at))
            }
            _ => None,
        };
        if let Some(cause) = unreachable {
            problems.add(forward.at.warning(format!("nothing can reach this `forward`: {cause}")));
        }
        for target in &forward.targets {
            match target {
                Target::ResolvConf(path) if !path.exists() => {
                    problems.add(
                        forward.at.warning(format!(
                            "{target} does not exist yet, so it names no upstream"
                        )),
                    );
                }
                Target::Address(address) if listens_on(block, address.socket) => {
                    problems.add(forward.at.warning(format!(
                        "{target} is this block's own address, so queries would loop"
                    )));
                }
                _ => {}
            }
        }
    }
}

fn listens_on(block: &Block, address: SocketAddr) -> bool {
    block.all_addresses().any(|own| {
        own.port() == address.port()
            && (own.ip() == address.ip() || own.ip().is_unspecified() && address.ip().is_loopback())
    })
}
