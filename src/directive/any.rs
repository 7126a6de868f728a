//! `any`: gives every ANY query one small record (RFC 8482 section 4.2).

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Driver, Handler, Resolution, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::wire::{Answer, Flags, Lookup, RecordType, append_record};

/// The record is CoreDNS's.
const TTL: u32 = 8482;
const HINFO: &[u8] = b"\x0dANY obsoleted\x0cSee RFC 8482";

#[derive(Debug, PartialEq)]
pub struct Any;

impl Directive for Any {
    const NAME: &'static str = "any";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.bare().map(|()| Self)
    }

    fn start(_: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let mut record = Vec::new();
        append_record(&mut record, RecordType::HINFO, TTL, HINFO);
        startup.add_handler(MinimalAny { record });
        Ok(())
    }
}

struct MinimalAny {
    record: Vec<u8>,
}

impl Handler for MinimalAny {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        if lookup.record_type != RecordType::ANY {
            return driver.next(lookup);
        }
        driver.explain(|trace| trace.conclude(Resolution::Local, "`any` answers every ANY query"));
        driver.reply(Answer { flags: Flags::NONE, ..Answer::authoritative(1, &self.record) })
    }

    fn role(&self) -> Role {
        Role::Decides(Zones::everything())
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn errors() {
        assert_errors(&[
            ("any thing", "`any` takes no arguments"),
            ("any { x }", "has no options"),
        ]);
    }
}
