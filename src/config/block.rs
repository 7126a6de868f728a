//! One server block, parsed.

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use crate::corefile::{Located, Node, Problems};
use crate::directive::{BlockKey, BlockSettings, Directive, Parsed, Row, TABLE, unknown_directive};

#[derive(Debug, Clone, PartialEq)]
pub struct BlockConfig {
    pub settings: BlockSettings,
    /// In the table's order.
    pub directives: Vec<Arc<dyn Parsed>>,
}

impl Deref for BlockConfig {
    type Target = BlockSettings;
    fn deref(&self) -> &BlockSettings {
        &self.settings
    }
}

fn is_directive(node: &Node) -> bool {
    TABLE.iter().any(|row| row.name() == Some(node.name()))
}

impl BlockConfig {
    /// The block's lines of one directive.
    pub fn all<D: Directive>(&self) -> &[Located<D>] {
        let mut directives = self.directives.iter().map(|parsed| &**parsed as &dyn Any);
        directives.find_map(|it| it.downcast_ref::<Vec<Located<D>>>()).map_or(&[], Vec::as_slice)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.directives.iter().map(|parsed| parsed.name())
    }

    pub(super) fn parse(node: &Node, default_port: u16, problems: &mut Problems) -> Self {
        let settings = BlockSettings { at: node.at.clone(), ..BlockSettings::default() };
        let mut block = Self { settings, directives: Vec::new() };
        if node.body.is_none() || is_directive(node) {
            problems.add(node.at.error(format!(
                "`{}` stands outside a server block such as `.:1053 {{ ... }}`",
                node.name()
            )));
            return block;
        }
        block.settings.keys = parse_keys(node, default_port, problems);
        let zones: BTreeSet<_> = block.keys.iter().map(|key| key.zone.clone()).collect();
        block.settings.zones = zones.into_iter().collect();
        let mut own = Problems::default();
        block.parse_directives(node.children(), &mut own);
        // Each address has a route for each key.
        if own
            .keep(node.count_zones(block.keys.len() * block.bind.len().saturating_sub(1)))
            .is_none()
        {
            block.settings.keys.clear();
        }
        // What failed to parse is missing from the block, which would set off false alarms.
        if !own.has_errors() && !block.keys.is_empty() {
            block.validate(&mut own);
        }
        problems.add_all(own);
        block
    }

    fn parse_directives(&mut self, nodes: &[Node], problems: &mut Problems) {
        for node in nodes.iter().filter(|node| !is_directive(node)) {
            problems.add(unknown_directive(node));
        }
        for row in TABLE {
            if let Row::Directive { name, parse } = row {
                let own: Vec<_> = nodes.iter().filter(|node| node.name() == *name).collect();
                self.directives.extend(parse(&own, &mut self.settings, problems));
            }
        }
    }

    fn validate(&self, problems: &mut Problems) {
        if self.answering.is_empty() {
            problems.add(self.at.warning(
                "this block has no `hosts`, `forward` or other directive that answers, so every query gets SERVFAIL",
            ));
        }
        self.directives.iter().for_each(|parsed| parsed.validate(&self.settings, problems));
    }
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
