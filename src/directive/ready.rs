//! `ready`: serves `/ready`.

use std::net::SocketAddr;

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Ready {
    pub address: SocketAddr,
    /// Become unready again while a source is out of sync.
    pub continuously: bool,
}

impl Directive for Ready {
    const NAME: &'static str = "ready";

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        let mut continuously = false;
        node.each_option_named("monitor", problems, |option| {
            continuously = match option.arguments()[..] {
                ["until-ready"] => false,
                ["continuously"] => true,
                _ => return Err(option.usage("until-ready|continuously")),
            };
            Ok(())
        });
        Ok(Self { address: node.http_address(":8181")?, continuously })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("ready", |it| it.all::<Ready>()[0].value == Ready { address: address("[::]:8181"), continuously: false }),
            ("ready {\nmonitor continuously\n}", |it| it.all::<Ready>()[0].continuously),
            ("ready {\nmonitor until-ready\n}", |it| !it.all::<Ready>()[0].continuously),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[("ready :0", "is not an address")]);
        assert_option_errors(
            "ready",
            &[("monitor always", "until-ready|continuously"), ("x", "it has monitor")],
        );
    }
}
