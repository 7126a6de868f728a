//! `metadata`: accepted for CoreDNS's sake. Metadata such as `{/forward/upstream}` in `log` is always available here.

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Metadata;

impl Directive for Metadata {
    const NAME: &'static str = "metadata";

    fn parse(node: &Node, _: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        Ok(Self)
    }
}
