//! `chaos`: answers the TXT queries of class CH that ask a server what it is (RFC 4892).

use super::{BlockSettings, Directive, Startup, host_name};
use crate::chain::{Driver, Handler, Reply, Resolution, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems, Zones};
use crate::wire::{Class, Lookup, Rcode, RecordType, ResourceRecord, Sections};

#[derive(Debug, Clone, PartialEq)]
pub struct Chaos {
    version: String,
    authors: Vec<String>,
    host_name: String,
}

impl Directive for Chaos {
    const NAME: &'static str = "chaos";
    const REPEATS: bool = true;
    const ANSWERS: bool = true;

    fn parse(node: &Node, block: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        node.no_options()?;
        block.serves_other_classes = true;
        let mut words = node.arguments().into_iter().map(str::to_owned);
        let version =
            words.next().unwrap_or(concat!("sidecar-dns-", env!("CARGO_PKG_VERSION")).into());
        let mut authors: Vec<_> = words.collect();
        authors.sort();
        authors.dedup();
        Ok(Self { version, authors, host_name: host_name() })
    }

    /// Of several, the first counts, as in CoreDNS.
    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        startup.add_handler(all[0].value.clone());
        Ok(())
    }
}

impl Handler for Chaos {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let texts = match lookup.name.wire() {
            _ if (lookup.class, lookup.record_type) != (Class::CH, RecordType::TXT) => {
                return driver.next(lookup);
            }
            b"\x07version\x04bind\0" | b"\x07version\x06server\0" => {
                std::slice::from_ref(&self.version)
            }
            b"\x08hostname\x04bind\0" | b"\x02id\x06server\0" => {
                std::slice::from_ref(&self.host_name)
            }
            b"\x07authors\x04bind\0" => &self.authors,
            _ => return driver.next(lookup),
        };
        let record = |text: &String| {
            let text = &text[..text.floor_char_boundary(u8::MAX.into())];
            let data = [&[text.len() as u8], text.as_bytes()].concat();
            ResourceRecord {
                class: Class::CH,
                ..ResourceRecord::new(lookup.name, RecordType::TXT, 0, data)
            }
        };
        driver.explain(|trace| trace.conclude(Resolution::Local, "`chaos` answers for this name"));
        let sections =
            Sections { answer: texts.iter().map(record).collect(), ..Sections::default() };
        Step::Reply(
            Reply::empty(Rcode::NOERROR, driver.plugin).with_sections(lookup.name, sections),
        )
    }

    fn role(&self) -> Role {
        Role::Decides(Zones::from_iter(
            ["bind", "server"].map(|it| it.parse().expect("a valid name")),
        ))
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
    fn arguments() {
        let it: Chaos = parsed("chaos v1 b a b");
        assert_eq!((it.version, it.authors), ("v1".into(), vec!["a".into(), "b".into()]));
        assert!(parsed::<Chaos>("chaos").version.starts_with("sidecar-dns-"));
        assert_option_errors("chaos", &[("x", "has no options")]);
    }
}
