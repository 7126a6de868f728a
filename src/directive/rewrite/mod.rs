//! `rewrite`: changes a lookup's name, type or EDNS options, and its reply's names, aliases, TTLs or code.

mod edns;
mod names;
mod parse;
mod reply;

use std::sync::Arc;

use edns::OptionRule;
use names::{Matcher, Replacement};
use reply::Edit;

use super::{BlockSettings, Directive, Startup};
use crate::chain::{Driver, Handler, Role, Step};
use crate::corefile::{Located, Node, Problem, Problems};
use crate::wire::{DEFAULT_DATAGRAM, Edns, Lookup, MAX_DATAGRAM, Name, NameRef, RecordType};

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
    Option(OptionRule),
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
    /// Absent until a rule has changed them.
    options: Option<Vec<u8>>,
    edits: Vec<Edit>,
}

impl Rule {
    /// Returns whether the rule matched.
    fn apply(
        &self,
        lookup: &mut Rewritten,
        apply_option: impl Fn(&OptionRule, &mut Rewritten) -> bool,
    ) -> bool {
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
            Self::Option(rule) => return apply_option(rule, lookup),
            Self::Type { .. } | Self::Reply(..) => return false,
        }
        true
    }
}

impl Rewriter {
    /// `None` if no rule matches. Each is tried once, and the lookup then only goes on down the block, so rules
    /// cannot loop.
    fn rewrite(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Option<Rewritten> {
        let (name, record_type) = (lookup.name.fqdn(), lookup.record_type);
        let mut new = Rewritten { name, record_type, options: None, edits: Vec::new() };
        let mut has_matched = false;
        for Located { value: Rewrite { rule, stops }, at } in &self.0 {
            if !rule.apply(&mut new, |rule, new| rule.apply(new, lookup, driver)) {
                continue;
            }
            has_matched = true;
            driver.explain(|trace| {
                trace.note(match rule {
                    Rule::Reply(..) => format!("the `rewrite` at {at} edits the reply"),
                    Rule::Option(_) => format!("the `rewrite` at {at} changes an EDNS option"),
                    _ => format!("the `rewrite` at {at} makes it {} {}", new.name, new.record_type),
                });
            });
            // A name that has grown too long cannot come back.
            if *stops || new.name.len() > names::MAX_TEXT {
                break;
            }
        }
        has_matched.then_some(new)
    }

    fn option_rules(&self) -> impl Iterator<Item = &OptionRule> {
        self.0
            .iter()
            .filter_map(|it| if let Rule::Option(rule) = &it.rule { Some(rule) } else { None })
    }
}

impl Handler for Rewriter {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let Some(new) = self.rewrite(lookup, driver) else { return driver.next(lookup) };
        let Ok(name) = Name::from_zone_text(&new.name, NameRef::ROOT) else {
            return driver
                .fail(lookup, &format_args!("invalid name after rewrite: {:.300}", new.name));
        };
        if new.options.as_ref().is_some_and(|options| options.len() > MAX_DATAGRAM) {
            return driver.fail(lookup, &"the EDNS options are too long after rewrite");
        }
        // They are a part of the cache's key, so an answer for one subnet is never given for another.
        let with_options =
            |options| Edns { udp_size: DEFAULT_DATAGRAM, dnssec_ok: lookup.dnssec_ok(), options };
        let edns = new.options.as_deref().map(with_options).or(lookup.edns);
        let rewritten = Lookup { name: name.view(), record_type: new.record_type, edns, ..*lookup };
        let (edits, mut step) = (Arc::<[Edit]>::from(new.edits), driver.next(&rewritten));
        if edits.iter().any(|edit| matches!(edit, Edit::Alias(_))) {
            let edits = edits.clone();
            step = driver.then(&rewritten, step, move |it, lookup, driver| {
                reply::redirect(it, &edits, lookup, driver)
            });
        }
        let (original, asked) =
            (lookup.name.to_name(), Some(lookup.record_type).filter(|it| *it != new.record_type));
        step.map(move |it| reply::restore(it, name.view(), original.view(), asked, &edits))
    }

    fn role(&self) -> Role {
        Role::Edits
    }

    /// A TTL that is rewritten does not count down as the kernel would have it.
    fn is_repeatable(&self, lookup: &Lookup<'_>) -> bool {
        let (name, record_type) = (lookup.name.fqdn(), lookup.record_type);
        let mut new = Rewritten { name, record_type, options: None, edits: Vec::new() };
        // A rule for options may or may not be the last.
        let _ = self.0.iter().find(|it| {
            it.rule.apply(&mut new, |_, _| false) && (it.stops || new.name.len() > names::MAX_TEXT)
        });
        !new.edits.iter().any(|edit| matches!(edit, Edit::Ttl(_)))
            && !self.option_rules().any(OptionRule::differs_for_each_query)
    }

    fn depends_on_client(&self) -> bool {
        self.option_rules().any(OptionRule::depends_on_client)
    }

    fn sees_unusual_lookups(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests;
