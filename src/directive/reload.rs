//! `reload`: applies a changed Corefile.

use super::{BlockSettings, Directive, ReloadPoll};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Reload;

impl Directive for Reload {
    const NAME: &'static str = "reload";
    const REPEATS: bool = true;

    fn parse(node: &Node, block: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        let (interval, jitter) = match node.arguments()[..] {
            [] => ("30s", "15s"),
            [interval] => (interval, "15s"),
            [interval, jitter] => (interval, jitter),
            _ => return Err(node.usage("[INTERVAL [JITTER]]")),
        };
        let interval = node.positive_duration(interval)?;
        let jitter = node.duration(jitter)?.min(interval / 2);
        // Of several, the first counts, as in CoreDNS.
        block.reload.get_or_insert(ReloadPoll { interval, jitter });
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
            ("reload", |it| it.reload == Some(ReloadPoll { interval: seconds(30.0), jitter: seconds(15.0) })),
            ("reload 10s", |it| it.reload == Some(ReloadPoll { interval: seconds(10.0), jitter: seconds(5.0) })),
            ("reload 10s 1s", |it| it.reload == Some(ReloadPoll { interval: seconds(10.0), jitter: seconds(1.0) })),
            ("reload 10s\nreload 4s", |it| it.reload.unwrap().interval == seconds(10.0)),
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
