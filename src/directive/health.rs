//! `health`: serves `/health`, and sets the lameduck.

use super::{BlockSettings, Directive, HealthProbe};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Health;

impl Directive for Health {
    const NAME: &'static str = "health";
    const REPEATS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        // A later line changes only what it names, as in CoreDNS.
        let earlier = block.health.take().map(|health| health.value);
        let mut lameduck = earlier.as_ref().map(|health| health.lameduck).unwrap_or_default();
        node.each_option(problems, |option| {
            if option.name() != "lameduck" {
                return Err(node.unknown_option(option, &["lameduck"]));
            }
            lameduck = option.duration(option.single("DURATION")?)?;
            Ok(())
        });
        let address = match earlier {
            Some(earlier) if node.arguments().is_empty() => earlier.address,
            _ => node.http_address(":8080")?,
        };
        block.health = Some(node.locate(HealthProbe { address, lameduck }));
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
            ("health", |it| it.health.unwrap().value == HealthProbe { address: address("[::]:8080"), lameduck: Duration::ZERO }),
            ("health [::1]:81 {\nlameduck 5s\n}", |it| it.health.unwrap().value == HealthProbe { address: address("[::1]:81"), lameduck: seconds(5.0) }),
            ("health :1 {\nlameduck 1s\n}\nhealth", |it| it.health.unwrap().value == HealthProbe { address: address("[::]:1"), lameduck: seconds(1.0) }),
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
