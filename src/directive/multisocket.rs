//! `multisocket`: sets the number of UDP workers, and lets another process share the server's ports.

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

const MAX_SOCKETS: usize = 64;

/// The number of sockets. `None` means one for each CPU.
#[derive(Debug, PartialEq)]
pub struct Multisocket(pub Option<usize>);

impl Directive for Multisocket {
    const NAME: &'static str = "multisocket";

    fn parse(node: &Node, _: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        let count = node.optional("[N]")?.map(|count| node.number(count, 1..=MAX_SOCKETS));
        count.transpose().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("multisocket", |it| it.all::<super::Multisocket>()[0].0.is_none()),
            ("multisocket 3", |it| it.all::<super::Multisocket>()[0].0 == Some(3)),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[("multisocket 0", "from 1 to 64")]);
    }
}
