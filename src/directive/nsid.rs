//! `nsid`: names this server to clients that ask (RFC 5001).

use std::sync::Arc;

use super::{BlockSettings, Directive, Startup, host_name};
use crate::chain::{Driver, Handler, Step};
use crate::corefile::{Located, Node, Problem, Problems};
use crate::wire::{Lookup, OptionCode};

/// An option that leaves no room in a datagram would never be sent.
const MAX_LENGTH: usize = 1024;

#[derive(Debug, Clone, PartialEq)]
pub struct Nsid(Arc<str>);

impl Directive for Nsid {
    const NAME: &'static str = "nsid";

    fn parse(node: &Node, _: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        match node.arguments().join(" ") {
            text if text.is_empty() => Ok(Self(host_name().into())),
            text if text.len() <= MAX_LENGTH => Ok(Self(text.into())),
            _ => Err(node.error(format!("the identifier may have {MAX_LENGTH} bytes at most"))),
        }
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        startup.add_handler(all[0].value.clone());
        Ok(())
    }
}

impl Handler for Nsid {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        driver.explain(|trace| trace.note(format!("`nsid` tells clients that ask `{}`", self.0)));
        if !lookup.edns.is_some_and(|edns| edns.has_option(OptionCode::NSID)) {
            return driver.next(lookup);
        }
        let identifier = self.0.clone();
        driver.next(lookup).map(move |mut reply| {
            reply.set_option(OptionCode::NSID, identifier.as_bytes());
            reply
        })
    }

    fn depends_on_client(&self) -> bool {
        false
    }

    fn sees_unusual_lookups(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn the_words_or_else_the_host_name() {
        assert_eq!(&*parsed::<Nsid>("nsid two  words").0, "two words");
        let host_name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        assert_eq!(&*parsed::<Nsid>("nsid").0, host_name.trim_end());
        assert_errors(&[(&format!("nsid {}", "x".repeat(1025)), "1024 bytes at most")]);
    }
}
