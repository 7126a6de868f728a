//! A row of the table, which hides its directive's type.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use super::{BlockSettings, Directive, Startup};
use crate::corefile::{Located, Node, Problems};

type Parser = fn(&[&Node], &mut BlockSettings, &mut Problems) -> Option<Arc<dyn Parsed>>;

pub enum Row {
    Directive {
        name: &'static str,
        parse: Parser,
    },
    /// Adds a handler that needs a place of its own in the order, if the block needs it.
    Stage(fn(&mut Startup<'_>)),
}

impl Row {
    pub(super) const fn of<D: Directive>() -> Self {
        Self::Directive { name: D::NAME, parse: parse::<D> }
    }

    pub fn name(&self) -> Option<&'static str> {
        match self {
            Self::Directive { name, .. } => Some(name),
            Self::Stage(_) => None,
        }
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

/// All the lines of one directive in one block. The methods are those of [`Directive`].
pub trait Parsed: Any + Debug + Send + Sync {
    fn name(&self) -> &'static str;
    fn answers(&self) -> bool;
    fn equals(&self, other: &dyn Any) -> bool;
    fn validate(&self, block: &BlockSettings, problems: &mut Problems);
    fn check_files(&self, problems: &mut Problems);
    fn start(&self, startup: &mut Startup<'_>) -> Result<(), Problems>;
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

    fn validate(&self, block: &BlockSettings, problems: &mut Problems) {
        D::validate(self, block, problems);
    }

    fn check_files(&self, problems: &mut Problems) {
        D::check_files(self, problems);
    }

    fn start(&self, startup: &mut Startup<'_>) -> Result<(), Problems> {
        D::start(self, startup)
    }
}

impl PartialEq for dyn Parsed {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}
