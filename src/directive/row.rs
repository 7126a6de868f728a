//! A row of the table, which hides its directive's type.

use std::any::Any;
use std::sync::Arc;

use super::block::Parsed;
use super::{BlockSettings, Directive, Startup};
use crate::corefile::{Located, Node, Problems};

type Parser = fn(&[&Node], &mut BlockSettings, &mut Problems) -> Option<Arc<dyn Parsed>>;

pub enum Row {
    Directive(Methods),
    /// Adds a handler that needs a place of its own in the order, if the block needs it.
    Stage(fn(&mut Startup<'_>)),
}

/// The methods of one [`Directive`]. All but `parse` are only for a block that has the directive.
pub struct Methods {
    pub name: &'static str,
    pub parse: Parser,
    pub validate: fn(&BlockSettings, &mut Problems),
    pub check_files: fn(&BlockSettings, &mut Problems),
    pub(super) start: fn(&mut Startup<'_>) -> Result<(), Problems>,
}

impl Row {
    pub(super) const fn of<D: Directive>() -> Self {
        Self::Directive(Methods {
            name: D::NAME,
            parse: parse::<D>,
            validate: |block, problems| D::validate(block.all(), block, problems),
            check_files: |block, problems| D::check_files(block.all(), problems),
            start: |startup| D::start(startup.block.all(), startup),
        })
    }

    pub fn directive(&self) -> Option<&Methods> {
        match self {
            Self::Directive(methods) => Some(methods),
            Self::Stage(_) => None,
        }
    }

    pub fn name(&self) -> Option<&'static str> {
        self.directive().map(|it| it.name)
    }
}

impl Methods {
    pub(super) fn is_in(&self, block: &BlockSettings) -> bool {
        block.names().any(|name| name == self.name)
    }
}

/// `nodes` are a block's lines with this directive's name. Gives nothing if none of them parses.
fn parse<D: Directive>(
    nodes: &[&Node],
    block: &mut BlockSettings,
    problems: &mut Problems,
) -> Option<Arc<dyn Parsed>> {
    let mut all = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let result = match index == 0 || D::REPEATS {
            true => D::parse(node, block, problems),
            false => Err(node.error("it may stand only once in a server block")),
        };
        all.extend(problems.keep(result).map(|value| node.locate(value)));
    }
    (!all.is_empty()).then(|| Arc::new(all) as Arc<dyn Parsed>)
}

impl<D: Directive> Parsed for Vec<Located<D>> {
    fn name(&self) -> &'static str {
        D::NAME
    }

    fn answers(&self) -> bool {
        D::ANSWERS
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}
