//! Parses one server block.

use std::collections::BTreeSet;

use crate::corefile::{Node, Problems};
use crate::directive::{BlockKey, BlockSettings, Row, TABLE, unknown_directive, used_by};

pub(super) fn parse(node: &Node, default_port: u16, problems: &mut Problems) -> BlockSettings {
    let mut block = BlockSettings { at: node.at.clone(), ..BlockSettings::default() };
    if node.body.is_none() || is_directive(node) {
        problems.add(node.at.error(format!(
            "`{}` stands outside a server block such as `.:1053 {{ ... }}`",
            node.name()
        )));
        return block;
    }
    block.keys = parse_keys(node, default_port, problems);
    let zones: BTreeSet<_> = block.keys.iter().map(|key| key.zone.clone()).collect();
    block.zones = zones.into_iter().collect();
    let mut own = Problems::default();
    parse_directives(&mut block, node.children(), &mut own);
    // Each address has a route for each key.
    let more_routes = block.keys.len() * block.bind.len().saturating_sub(1);
    if own.keep(node.count_zones(more_routes)).is_none() {
        block.keys.clear();
    }
    // What failed to parse is missing from the block, which would set off false alarms.
    if !own.has_errors() && !block.keys.is_empty() {
        validate(&block, &mut own);
    }
    problems.add_all(own);
    block
}

fn is_directive(node: &Node) -> bool {
    TABLE.iter().any(|row| row.name() == Some(node.name()))
}

fn parse_directives(block: &mut BlockSettings, nodes: &[Node], problems: &mut Problems) {
    for node in nodes.iter().filter(|node| !is_directive(node)) {
        problems.add(unknown_directive(node));
    }
    for directive in TABLE.iter().filter_map(Row::directive) {
        let own: Vec<_> = nodes.iter().filter(|node| node.name() == directive.name).collect();
        let parsed = (directive.parse)(&own, block, problems);
        block.directives.extend(parsed);
    }
}

fn validate(block: &BlockSettings, problems: &mut Problems) {
    if block.answering().next().is_none() {
        problems.add(block.at.warning(
            "this block has no `hosts`, `forward` or other directive that answers, so every query gets SERVFAIL",
        ));
    }
    used_by(block).for_each(|directive| (directive.validate)(block, problems));
}

fn parse_keys(node: &Node, default_port: u16, problems: &mut Problems) -> Vec<BlockKey> {
    let texts = node.words.iter().flat_map(|word| word.split(',')).filter(|text| !text.is_empty());
    if texts.clone().next().is_none() {
        problems.add(node.at.error("this server block has no zone"));
    }
    let mut keys = Vec::new();
    for text in texts {
        let parsed = BlockKey::parse(text, default_port).map_err(|cause| node.at.error(cause));
        let parsed = problems.keep(parsed).unwrap_or_default();
        if problems.keep(node.count_zones(parsed.len())).is_none() {
            return Vec::new();
        }
        keys.extend(parsed);
    }
    keys
}
