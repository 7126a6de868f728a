//! `multisocket`: sets the number of UDP workers, and lets another process share our ports.

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

const MAX_SOCKETS: usize = 64;

#[derive(Debug, PartialEq)]
pub struct Multisocket;

impl Directive for Multisocket {
    const NAME: &'static str = "multisocket";

    fn parse(node: &Node, block: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        let count = node.optional("[N]")?.map(|count| node.number(count, 1..=MAX_SOCKETS));
        block.multisocket = Some(count.transpose()?);
        Ok(Self)
    }
}

#[cfg(test)]
mod tests {
    use crate::directive::testing::*;

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("multisocket", |it| it.multisocket == Some(None)),
            ("multisocket 3", |it| it.multisocket == Some(Some(3))),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[("multisocket 0", "from 1 to 64")]);
    }
}
