//! `loadbalance`: puts aliases first, and addresses and MX records in a random order.

use std::sync::Arc;

use ipnet::IpNet;
use rand::seq::SliceRandom;

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Driver, Handler, Reply, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems};
use crate::wire::{Answer, Lookup, NameRef, Rcode, RecordType, ResourceRecord};

#[derive(Debug, Clone, PartialEq)]
pub struct Loadbalance {
    /// Addresses in the first of these come first, and so on.
    prefer: Vec<IpNet>,
}

impl Directive for Loadbalance {
    const NAME: &'static str = "loadbalance";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, problems: &mut Problems) -> Result<Self, Problem> {
        if !matches!(node.arguments()[..], [] | ["round_robin"]) {
            return Err(node.usage("[round_robin]"));
        }
        let mut prefer = Vec::new();
        node.each_option_named("prefer", problems, |option| {
            prefer.extend(option.values::<IpNet>(&option.arguments(), "a CIDR")?);
            Ok(())
        });
        Ok(Self { prefer })
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        let prefer: Arc<[_]> = all.iter().flat_map(|it| it.prefer.iter().copied()).collect();
        startup.add_handler(Shuffle { prefer: (!prefer.is_empty()).then_some(prefer) });
        Ok(())
    }
}

struct Shuffle {
    /// `None` if empty, so that a plain hit does not touch a shared reference count.
    prefer: Option<Arc<[IpNet]>>,
}

impl Handler for Shuffle {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let prefer = self.prefer.clone();
        driver.explain(|trace| {
            trace.note("`loadbalance` gives the addresses another order each time")
        });
        driver.then(lookup, driver.next(lookup), move |mut reply, lookup, _| {
            let is_simple = prefer.is_none() && needs_only_a_shuffle(reply.answer());
            if is_simple || reply.rcode != Rcode::NOERROR {
                reply.is_shuffled = true;
                return Step::Reply(reply);
            }
            Step::Reply(reorder(reply, lookup.name, prefer.as_deref().unwrap_or_default()))
        })
    }

    fn role(&self) -> Role {
        Role::Shuffles
    }

    /// The BPF program can only rotate addresses, so it cannot apply `prefer` or shuffle MX records.
    fn is_repeatable(&self, lookup: &Lookup<'_>) -> bool {
        self.prefer.is_none() && !matches!(lookup.record_type, RecordType::MX | RecordType::ANY)
    }

    fn depends_on_client(&self) -> bool {
        false
    }
}

/// Whether the writer can do the job in place. It only shuffles runs of addresses.
fn needs_only_a_shuffle(answer: Answer<'_>) -> bool {
    let is_alias =
        |it: &RecordType| matches!(*it, RecordType::CNAME | RecordType::DNAME | RecordType::RRSIG);
    answer.counts.answer < 2
        || answer
            .types()
            .skip_while(is_alias)
            .all(|it| !matches!(it, RecordType::CNAME | RecordType::MX))
}

fn reorder(reply: Reply, name: NameRef<'_>, prefer: &[IpNet]) -> Reply {
    let preference = |record: &ResourceRecord| {
        let address = record.address()?;
        Some(prefer.iter().position(|network| network.contains(&address)).unwrap_or(prefer.len()))
    };
    let mut sections = reply.sections(name);
    for records in [&mut sections.answer, &mut sections.additional] {
        // glibc finds nothing unless an alias stands before its target's records.
        let rank = |record: &ResourceRecord| match record.record_type {
            RecordType::CNAME | RecordType::DNAME => Rank::Alias,
            RecordType::A | RecordType::AAAA => Rank::Address(preference(record)),
            RecordType::MX => Rank::Mail,
            _ => Rank::Other,
        };
        records.sort_by_key(rank);
        for run in records.chunk_by_mut(|a, b| rank(a) == rank(b)) {
            if rank(&run[0]) > Rank::Other {
                run.shuffle(&mut rand::rng());
            }
        }
    }
    reply.with_sections(name, sections)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Alias,
    Other,
    /// Holds the index of the first `prefer` network that contains the address.
    Address(Option<usize>),
    Mail,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn options() {
        for (text, networks) in [
            ("loadbalance", 0),
            ("loadbalance round_robin\nloadbalance", 0),
            ("loadbalance { prefer 192.0.2.0/24 ::/0 }", 2),
        ] {
            assert_eq!(parsed::<Loadbalance>(text).prefer.len(), networks, "{text}");
        }
    }

    #[test]
    fn errors() {
        assert_errors(&[("loadbalance weighted", "is written `loadbalance [round_robin]`")]);
        assert_option_errors("loadbalance", &[("prefer 192.0.2.1", "is not a CIDR")]);
    }
}
