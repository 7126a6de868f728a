//! `bufsize`: caps the size of a reply over UDP, and of what upstreams are asked for.

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};
use crate::wire::{DEFAULT_DATAGRAM, MAX_DATAGRAM, MIN_DATAGRAM};

#[derive(Debug, PartialEq)]
pub struct Bufsize;

impl Directive for Bufsize {
    const NAME: &'static str = "bufsize";
    const REPEATS: bool = true;

    fn parse(node: &Node, block: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        let size = node.optional("[SIZE]")?;
        let size = size.map(|size| node.number(size, MIN_DATAGRAM..=MAX_DATAGRAM as u16));
        // Of several, the first counts, as in CoreDNS.
        block.bufsize.get_or_insert(size.transpose()?.unwrap_or(DEFAULT_DATAGRAM));
        Ok(Self)
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("bufsize", |it| it.bufsize == Some(1232)),
            ("bufsize 512", |it| it.bufsize == Some(512)),
            ("bufsize 512\nbufsize", |it| it.bufsize == Some(512)),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[
            ("bufsize 511", "`511` is not a number from 512 to 4096"),
            ("bufsize 4097", "from 512 to 4096"),
            ("bufsize 512 513", "is written `bufsize [SIZE]`"),
        ]);
        assert_option_errors("bufsize", &[("x", "`bufsize` has no options")]);
    }
}
