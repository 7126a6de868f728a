//! `cancel`: accepted, but has no effect. It gives CoreDNS's plugins a deadline, and the directives here have their
//! own.

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Cancel;

impl Directive for Cancel {
    const NAME: &'static str = "cancel";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        node.optional("[TIMEOUT]")?.map(|timeout| node.duration(timeout)).transpose()?;
        problems.add(node.no_effect());
        Ok(Self)
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn warnings() {
        assert_warning("cancel 1s", 2, "has no effect");
    }

    #[test]
    fn errors() {
        assert_errors(&[("cancel soon", "is not a duration")]);
    }
}
