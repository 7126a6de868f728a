//! `metadata`: turns on CoreDNS's metadata, such as `{/forward/upstream}` in `log`. Ours is always on.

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
