//! `rewrite`: changes a lookup's name or type, and its reply's names, TTLs or code.

mod names;
mod parse;

use std::sync::Arc;

use names::{Matcher, Replacement};

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Driver, Handler, Reply, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems};
use crate::wire::{Flags, Lookup, Name, NameRef, Rcode, RecordType, Sections, Ttl};

#[derive(Debug, Clone, PartialEq)]
pub struct Rewrite {
    /// If this rule matches, no later one is tried.
    stops: bool,
    rule: Rule,
}

#[derive(Debug, Clone, PartialEq)]
enum Rule {
    Name {
        question: Arc<Replacement>,
        /// Whether the reply's names are mapped back.
        is_automatic: bool,
        answers: Vec<Edit>,
    },
    Type {
        from: RecordType,
        to: RecordType,
    },
    /// Leaves the lookup alone.
    Reply(Matcher, Edit),
}

/// A change to the reply.
#[derive(Debug, Clone, PartialEq)]
enum Edit {
    Owners(Arc<Replacement>),
    /// The name in the data of CNAME, DNAME, MX, NAPTR, NS, PTR, SOA and SRV records.
    Values(Arc<Replacement>),
    Ttl(Ttl),
    Rcode {
        from: Rcode,
        to: Rcode,
    },
}

impl Directive for Rewrite {
    const NAME: &'static str = "rewrite";
    const REPEATS: bool = true;

    fn parse(node: &Node, _: &mut BlockSettings, _: &mut Problems) -> Result<Self, Problem> {
        parse::rewrite(node)
    }

    fn start(all: &[Located<Self>], startup: &mut Startup<'_>) -> Result<(), Problems> {
        startup.add_handler(Rewriter(all.to_vec()));
        Ok(())
    }
}

struct Rewriter(Vec<Located<Rewrite>>);

/// A lookup as the rules so far have left it.
struct Rewritten {
    /// With its last dot, and its odd bytes escaped.
    name: String,
    record_type: RecordType,
    edits: Vec<Edit>,
}

impl Rule {
    /// Returns whether the rule matched.
    fn apply(&self, lookup: &mut Rewritten) -> bool {
        match self {
            Self::Name { question, is_automatic, answers } => {
                let Some(name) = question.apply(&lookup.name) else { return false };
                if *is_automatic {
                    let back = Arc::new(question.reversed(&lookup.name, &name));
                    lookup.edits.extend([Edit::Owners(back.clone()), Edit::Values(back)]);
                }
                lookup.edits.extend_from_slice(answers);
                lookup.name = name;
            }
            Self::Type { from, to } if *from == lookup.record_type => lookup.record_type = *to,
            Self::Reply(names, edit) if names.matches(&lookup.name) => {
                lookup.edits.push(edit.clone())
            }
            Self::Type { .. } | Self::Reply(..) => return false,
        }
        true
    }
}

impl Rewriter {
    /// `None` if no rule matches. Each is tried once, and the lookup then only goes on down the block, so rules
    /// cannot loop.
    fn rewrite(
        &self,
        lookup: &Lookup<'_>,
        matched: impl Fn(&Located<Rewrite>, &Rewritten),
    ) -> Option<Rewritten> {
        let mut new = Rewritten {
            name: lookup.name.fqdn(),
            record_type: lookup.record_type,
            edits: Vec::new(),
        };
        let mut has_matched = false;
        for rewrite in &self.0 {
            if !rewrite.rule.apply(&mut new) {
                continue;
            }
            has_matched = true;
            matched(rewrite, &new);
            // A name that has grown too long cannot come back.
            if rewrite.stops || new.name.len() > names::MAX_TEXT {
                break;
            }
        }
        has_matched.then_some(new)
    }
}

impl Handler for Rewriter {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let explain = |Located { value: Rewrite { rule, .. }, at }: &Located<Rewrite>,
                       new: &Rewritten| {
            driver.explain(|trace| {
                trace.note(match rule {
                    Rule::Reply(..) => format!("the `rewrite` at {at} edits the reply"),
                    _ => format!("the `rewrite` at {at} makes it {} {}", new.name, new.record_type),
                });
            });
        };
        let Some(new) = self.rewrite(lookup, explain) else { return driver.next(lookup) };
        let Ok(name) = Name::from_zone_text(&new.name, NameRef::ROOT) else {
            return driver
                .fail(lookup, &format_args!("invalid name after rewrite: {:.300}", new.name));
        };
        let step =
            driver.next(&Lookup { name: name.view(), record_type: new.record_type, ..*lookup });
        let original = lookup.name.to_name();
        step.map(move |reply| restore(reply, name.view(), original.view(), &new.edits))
    }

    fn role(&self) -> Role {
        Role::Edits
    }

    /// A TTL that is rewritten does not count down as the kernel would have it.
    fn is_repeatable(&self, lookup: &Lookup<'_>) -> bool {
        let edits = self.rewrite(lookup, |_, _| {}).map(|it| it.edits).unwrap_or_default();
        !edits.iter().any(|edit| matches!(edit, Edit::Ttl(_)))
    }

    fn depends_on_client(&self) -> bool {
        false
    }

    fn sees_unusual_lookups(&self) -> bool {
        true
    }
}

/// Turns the reply for the `rewritten` name into one for the `original`. Edits run last to first.
fn restore(
    mut reply: Reply,
    rewritten: NameRef<'_>,
    original: NameRef<'_>,
    edits: &[Edit],
) -> Reply {
    let changes_names = edits.iter().any(|edit| matches!(edit, Edit::Owners(_) | Edit::Values(_)));
    if rewritten != original || changes_names {
        let mut sections = reply.sections(rewritten);
        if edits.iter().rev().try_for_each(|edit| edit.rename(&mut sections)).is_none() {
            return Reply::empty(Rcode::SERVFAIL, reply.plugin);
        }
        // Nobody has validated these records for this name.
        reply.flags = reply.flags.without(Flags::AD);
        reply = reply.with_sections(original, &sections);
    }
    for edit in edits.iter().rev() {
        match *edit {
            Edit::Ttl(ttl) => reply.ttl = reply.ttl.followed_by(ttl),
            Edit::Rcode { from, to } if reply.rcode == from => reply.rcode = to,
            _ => {}
        }
    }
    reply
}

impl Edit {
    /// Gives nothing if it makes a name that is not valid.
    fn rename(&self, sections: &mut Sections) -> Option<()> {
        use RecordType as Type;
        const HAVE_VALUES: [Type; 8] = [
            Type::CNAME,
            Type::DNAME,
            Type::MX,
            Type::NAPTR,
            Type::NS,
            Type::PTR,
            Type::SOA,
            Type::SRV,
        ];
        for record in sections.all_mut() {
            match self {
                Self::Owners(rule) => record.owner = rule.rename(&record.owner)?,
                Self::Values(rule) if HAVE_VALUES.contains(&record.record_type) => {
                    record.set_name(0, rule.rename(&record.target()?)?.view());
                }
                _ => {}
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests;
