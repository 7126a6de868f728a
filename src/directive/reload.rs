//! `reload`: applies a changed Corefile.

use std::time::Duration;

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reload {
    pub interval: Duration,
    pub jitter: Duration,
}

impl Directive for Reload {
    const NAME: &'static str = "reload";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        let (interval, jitter) = match node.arguments()[..] {
            [] => ("30s", "15s"),
            [interval] => (interval, "15s"),
            [interval, jitter] => (interval, jitter),
            _ => return Err(node.usage("[INTERVAL [JITTER]]")),
        };
        let interval = node.positive_duration(interval)?;
        Ok(Self { interval, jitter: node.duration(jitter)?.min(interval / 2) })
    }
}

impl Reload {
    /// Of several, the first counts, as in CoreDNS.
    pub fn of(block: &BlockSettings) -> Option<Self> {
        block.all::<Self>().first().map(|it| it.value)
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
            ("reload", |it| Reload::of(&it) == Some(Reload { interval: seconds(30.0), jitter: seconds(15.0) })),
            ("reload 10s", |it| Reload::of(&it) == Some(Reload { interval: seconds(10.0), jitter: seconds(5.0) })),
            ("reload 10s 1s", |it| Reload::of(&it) == Some(Reload { interval: seconds(10.0), jitter: seconds(1.0) })),
            ("reload 10s\nreload 4s", |it| Reload::of(&it).unwrap().interval == seconds(10.0)),
        ]);
    }

    #[test]
    fn errors() {
        assert_errors(&[
            ("reload 30", "`30` is not a duration"),
            ("reload 0", "at least 1ms"),
            ("reload 9000h", "up to a year"),
            ("reload 1s 1s 1s", "is written `reload [INTERVAL [JITTER]]`"),
        ]);
    }
}
