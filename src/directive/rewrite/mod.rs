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
use crate::pattern::{Pattern, PatternSet};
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
        startup.add_handler(Rewriter::new(all));
        Ok(())
    }
}

struct Rewriter {
    rules: Vec<Running>,
    /// The regular expressions that the rules match a lookup's name with.
    patterns: PatternSet,
}

struct Running {
    rewrite: Located<Rewrite>,
    /// The place of its regular expression in the set.
    pattern: Option<usize>,
}

/// A lookup as the rules so far have left it.
struct Rewritten {
    /// The name as text, with its trailing dot and with special bytes escaped.
    name: String,
    record_type: RecordType,
    /// The encoded EDNS options, or `None` until a rule has changed them.
    options: Option<Vec<u8>>,
    edits: Vec<Edit>,
}

impl Rule {
    fn pattern(&self) -> Option<&Pattern> {
        let matcher = match self {
            Self::Name { question, .. } => &question.from,
            Self::Reply(names, _) => names,
            Self::Type { .. } | Self::Option(_) => return None,
        };
        if let Matcher::Regex(pattern) = matcher { Some(pattern) } else { None }
    }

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
    fn new(all: &[Located<Rewrite>]) -> Self {
        let mut places = 0..;
        let start = |rewrite: &Located<Rewrite>| Running {
            rewrite: rewrite.clone(),
            pattern: rewrite.rule.pattern().and_then(|_| places.next()),
        };
        let patterns = PatternSet::new(all.iter().filter_map(|it| it.rule.pattern()));
        Self { rules: all.iter().map(start).collect(), patterns }
    }

    /// `None` if no rule matches. Each is tried once, and the lookup then only goes on down the block, so rules
    /// cannot loop.
    fn rewrite(
        &self,
        lookup: &Lookup<'_>,
        apply_option: impl Fn(&OptionRule, &mut Rewritten) -> bool,
        on_match: impl Fn(&Located<Rewrite>, &Rewritten),
    ) -> Option<Rewritten> {
        let (name, record_type) = (lookup.name.fqdn(), lookup.record_type);
        let mut new = Rewritten { name, record_type, options: None, edits: Vec::new() };
        let (mut has_matched, mut matches) = (false, None);
        for Running { rewrite, pattern } in &self.rules {
            let may_match = pattern.is_none_or(|index| {
                matches.get_or_insert_with(|| self.patterns.matches(&new.name)).contains(index)
            });
            if !may_match || !rewrite.rule.apply(&mut new, &apply_option) {
                continue;
            }
            has_matched = true;
            on_match(rewrite, &new);
            // Stop at a name that is too long to be valid, so that later rules cannot grow it further.
            if rewrite.stops || new.name.len() > names::MAX_TEXT {
                break;
            }
            if matches!(rewrite.rule, Rule::Name { .. }) {
                matches = None;
            }
        }
        has_matched.then_some(new)
    }

    fn option_rules(&self) -> impl Iterator<Item = &OptionRule> {
        let rules = self.rules.iter().map(|it| &it.rewrite.rule);
        rules.filter_map(|it| if let Rule::Option(rule) = it { Some(rule) } else { None })
    }
}

impl Handler for Rewriter {
    fn handle(&self, lookup: &Lookup<'_>, driver: &Driver<'_>) -> Step {
        let describe = |Located { value, at }: &Located<Rewrite>, new: &Rewritten| {
            driver.explain(|trace| {
                trace.note(match value.rule {
                    Rule::Reply(..) => format!("the `rewrite` at {at} edits the reply"),
                    Rule::Option(_) => format!("the `rewrite` at {at} changes an EDNS option"),
                    _ => format!("the `rewrite` at {at} makes it {} {}", new.name, new.record_type),
                });
            })
        };
        let new = self.rewrite(lookup, |rule, new| rule.apply(new, lookup, driver), describe);
        let Some(new) = new else { return driver.next(lookup) };
        let Ok(name) = Name::from_zone_text(&new.name, NameRef::ROOT) else {
            return driver
                .fail(lookup, &format_args!("invalid name after rewrite: {:.300}", new.name));
        };
        if new.options.as_ref().is_some_and(|options| options.len() > MAX_DATAGRAM) {
            return driver.fail(lookup, &"the EDNS options are too long after rewrite");
        }
        // The options are part of the cache key, so an answer for one subnet is never given for another.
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

    /// A rewritten TTL does not count down, as the TTLs of the BPF program's entries do.
    fn is_repeatable(&self, lookup: &Lookup<'_>) -> bool {
        // Whether an `edns0` rule matches can depend on the client, so assume that none does and ends the search.
        let new = self.rewrite(lookup, |_, _| false, |_, _| {});
        !new.is_some_and(|new| new.edits.iter().any(|edit| matches!(edit, Edit::Ttl(_))))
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
