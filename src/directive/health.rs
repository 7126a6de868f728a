//! `health`: serves `/health`, and sets the lameduck.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use super::{BlockSettings, Directive};
use crate::corefile::{Located, Node, Problem, Problems};

const DEFAULT_PORT: u16 = 8080;

/// One `health` line. A later line overrides only what it names, as in CoreDNS.
#[derive(Debug, PartialEq)]
pub struct Health {
    address: Option<SocketAddr>,
    lameduck: Option<Duration>,
}

impl Directive for Health {
    const NAME: &'static str = "health";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        let mut lameduck = None;
        node.each_option_named("lameduck", problems, |option| {
            lameduck = Some(option.duration(option.single("DURATION")?)?);
            Ok(())
        });
        let address =
            node.optional("[ADDRESS]")?.map(|text| node.http_address(text)).transpose()?;
        Ok(Self { address, lameduck })
    }
}

impl Health {
    pub fn address(block: &BlockSettings) -> Option<Located<SocketAddr>> {
        let all = block.all::<Self>();
        let given = all.iter().rev().find_map(|it| it.address);
        let value = given.unwrap_or((Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into());
        Some(Located { value, at: all.last()?.at.clone() })
    }

    pub fn lameduck(block: &BlockSettings) -> Duration {
        block.all::<Self>().iter().rev().find_map(|it| it.lameduck).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    fn probe(block: &BlockSettings) -> (SocketAddr, Duration) {
        (Health::address(block).unwrap().value, Health::lameduck(block))
    }

    #[test]
    fn settings() {
        #[rustfmt::skip]
assert_settings(&[
            ("health", |it| probe(&it) == (address("[::]:8080"), Duration::ZERO)),
            ("health [::1]:81 {\nlameduck 5s\n}", |it| probe(&it) == (address("[::1]:81"), seconds(5.0))),
            ("health :1 {\nlameduck 1s\n}\nhealth", |it| probe(&it) == (address("[::]:1"), seconds(1.0))),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[
            ("health 8080", "`8080` is not an address such as"),
            ("health :1 :2", "is written `health [ADDRESS]`"),
        ]);
        assert_option_errors(
            "health",
            &[
                ("lameduk 1s", "did you mean `lameduck`?"),
                ("lameduck", "is written `lameduck DURATION`"),
            ],
        );
    }
}
