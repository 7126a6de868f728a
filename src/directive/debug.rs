//! `debug`: logs more.

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Debug;

impl Directive for Debug {
    const NAME: &'static str = "debug";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.bare().map(|()| Self)
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("debug", |it| it.has::<super::Debug>() && !it.detect_loops),
            ("debug\ndebug", |it| it.has::<super::Debug>()),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[("debug on", "`debug` takes no arguments")]);
    }
}
