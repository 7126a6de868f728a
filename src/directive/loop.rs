//! `loop`: makes each `forward` probe for forwarding loops.

use super::{BlockSettings, Directive};
use crate::corefile::{Located, Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Loop;

impl Directive for Loop {
    const NAME: &'static str = "loop";

    fn parse(node: &Node, block: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.bare()?;
        block.detect_loops = true;
        Ok(Self)
    }

    fn validate(_: &[Located<Self>], block: &BlockSettings, problems: &mut Problems) {
        if block.forwards.is_empty() {
            problems.add(block.at.warning("`loop` has no `forward` in this block to watch"));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("loop", |it| it.detect_loops && !it.has::<crate::directive::Debug>()),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[("loop 1", "`loop` takes no arguments")]);
    }
}
