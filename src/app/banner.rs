//! The line that says what a block does.

use std::fmt::Display;

use crate::admin::without_repeats;
use crate::pipeline::Block;
use crate::upstream::Target;

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    without_repeats(items.into_iter().map(|item| item.to_string()).collect()).join(", ")
}

pub(super) fn describe(block: &Block) -> String {
    let config = &block.config;
    let services = config.bind_services.iter().map(|it| format!("Service {}", it.value));
    let addresses = list(config.all_addresses().map(|it| it.value.to_string()).chain(services));
    let mut clauses = Vec::new();
    for binding in block.bindings() {
        let feed = binding.feed();
        clauses.push(format!(
            "{} from {} {}",
            list(&binding.scope.patterns),
            feed.kind.as_str(),
            feed.label
        ));
    }
    for source in &block.engines.zone_files {
        clauses.push(format!("{} from file {}", source.origin, source.feed.label));
    }
    for forwarder in block.forwarders() {
        let settings = &forwarder.plan.settings;
        let names = match &settings.from.0[..] {
            [zone] if zone.view().is_root() => {
                if clauses.is_empty() { "everything" } else { "the rest" }.to_owned()
            }
            zones => list(zones),
        };
        let mut clause = format!("{names} to {}", list(&settings.targets));
        if settings.targets.iter().any(|target| matches!(target, Target::ResolvConf(_))) {
            clause += &format!(
                " ({})",
                list(forwarder.upstreams().iter().map(|upstream| &upstream.address))
            );
        }
        clauses.push(clause);
    }
    if config.forwards.is_empty() {
        clauses.push("nothing is forwarded".into());
    }
    let zones = match &config.zones().0[..] {
        [zone] if zone.view().is_root() => String::new(),
        zones => format!(" {}", list(zones)),
    };
    format!(
        "sidecar-dns {} serves{zones} on {addresses}: {}",
        env!("CARGO_PKG_VERSION"),
        clauses.join("; ")
    )
}
