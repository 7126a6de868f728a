//! `pprof`: accepted, but has no effect. In CoreDNS it serves Go's profiler.

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Pprof;

impl Directive for Pprof {
    const NAME: &'static str = "pprof";

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        node.optional("[ADDRESS]")?;
        node.each_option_named("block", problems, |option| option.optional("[RATE]").map(drop));
        problems.add(node.no_effect());
        Ok(Self)
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn warnings() {
        assert_warning(
            "pprof :6053 {\nblock 1\n}",
            2,
            "`pprof` tunes Go's runtime, and has no effect",
        );
    }

    #[test]
    fn errors() {
        assert_errors(&[("pprof a b", "is written `pprof [ADDRESS]`")]);
    }
}
