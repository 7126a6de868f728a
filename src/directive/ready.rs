//! `ready`: serves `/ready`.

use super::{BlockSettings, Directive, ReadyProbe};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Ready;

impl Directive for Ready {
    const NAME: &'static str = "ready";

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        let mut continuously = false;
        node.each_option(problems, |option| {
            continuously = match (option.name(), &option.arguments()[..]) {
                ("monitor", ["until-ready"]) => false,
                ("monitor", ["continuously"]) => true,
                ("monitor", _) => return Err(option.usage("until-ready|continuously")),
                _ => return Err(node.unknown_option(option, &["monitor"])),
            };
            Ok(())
        });
        let address = node.http_address(":8181")?;
        block.ready = Some(node.locate(ReadyProbe { address, continuously }));
        Ok(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directive::testing::*;

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("ready", |it| it.ready.unwrap().value == ReadyProbe { address: address("[::]:8181"), continuously: false }),
            ("ready {\nmonitor continuously\n}", |it| it.ready.unwrap().continuously),
            ("ready {\nmonitor until-ready\n}", |it| !it.ready.unwrap().continuously),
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
