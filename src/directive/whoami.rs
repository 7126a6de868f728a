//! `whoami`: tells a client its own address and port.

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Driver, Handler, Reply, Resolution, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::wire::{Answer, Lookup, Name, RecordType, ResourceRecord, Sections};

#[derive(Debug, PartialEq)]
pub struct Whoami;

impl Directive for Whoami {
    const NAME: &'static str = "whoami";
    const REPEATS: bool = true;
    const ANSWERS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.bare().map(|()| Self)
    }

    fn start(_: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        startup.add_handler(Self);
        Ok(())
    }
}

impl Handler for Whoami {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let arrival = driver.arrival;
        let mut additional = vec![ResourceRecord::for_address(lookup.name, 0, arrival.client_ip())];
        // The longest names leave no room for this one.
        if let Ok(owner) = Name::from_zone_text(&format!("_{}", arrival.protocol), lookup.name) {
            // Priority, weight, port, and the root as the target.
            let data = [&[0; 4][..], &arrival.client.port().to_be_bytes(), &[0]].concat();
            additional.push(ResourceRecord::new(owner.view(), RecordType::SRV, 0, data));
        }
        driver.explain(|trace| {
            trace.conclude(
                Resolution::Local,
                "`whoami` puts the client's address in the additional section",
            );
        });
        let reply = Reply::new(Answer::authoritative(0, &[]), driver.plugin);
        Step::Reply(
            reply.with_sections(lookup.name, Sections { additional, ..Sections::default() }),
        )
    }

    fn role(&self) -> Role {
        Role::Decides(Zones::everything())
    }

    /// Its reply has the client's port.
    fn is_repeatable(&self, _: &Lookup<'_>) -> bool {
        false
    }

    fn depends_on_client(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn errors() {
        assert_errors(&[("whoami now", "`whoami` takes no arguments")]);
    }
}
