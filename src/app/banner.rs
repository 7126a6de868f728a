//! The line that says what a block does.

use std::fmt::Display;

use indexmap::IndexSet;

use crate::pipeline::Block;
use crate::upstream::Target;
use crate::wire::NameRef;

const MAX_LISTED: usize = 20;

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let texts: IndexSet<_> = items.into_iter().map(|item| item.to_string()).collect();
    let shown = Vec::from_iter(texts.iter().take(MAX_LISTED).map(String::as_str)).join(", ");
    match texts.len().saturating_sub(MAX_LISTED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

pub fn describe(block: &Block) -> String {
    let config = &block.config;
    let services = config.bind_services.iter().map(|it| format!("Service {}", it.value));
    let addresses = list(config.all_addresses().map(|it| it.value.to_string()).chain(services));
    let mut clauses = Vec::new();
    for binding in block.bindings() {
        let feed = binding.feed();
        clauses.push(format!(
            "{} from {} {}",
            list(binding.scope.patterns()),
            feed.kind.as_str(),
            feed.label
        ));
    }
    for source in &block.engines.zone_files {
        clauses.push(format!("{} from file {}", source.origin, source.feed.label));
    }
    for forwarder in block.forwarders() {
        let settings = &forwarder.plan.settings;
        let names = match settings.from.only() {
            Some(NameRef::ROOT) if clauses.is_empty() => "everything".into(),
            Some(NameRef::ROOT) => "the rest".into(),
            _ => list(settings.from.iter()),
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
    let zones = match config.zones.only() {
        Some(NameRef::ROOT) => String::new(),
        _ => format!(" {}", list(config.zones.iter())),
    };
    format!(
        "sidecar-dns {} serves{zones} on {addresses}: {}",
        env!("CARGO_PKG_VERSION"),
        clauses.join("; ")
    )
}
