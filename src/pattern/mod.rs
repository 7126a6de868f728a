//! Regular expressions with Go's syntax, for ASCII text such as a name's.
//!
//! A [`PatternSet`] finds the expressions that match in one pass over the text, and a [`Pattern`] then finds the
//! groups. The `regex` crate would keep several engines and their caches for each expression, which takes more
//! memory than the rest of the server once a Corefile has a few hundred.

mod set;
mod syntax;

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use regex_automata::nfa::thompson::backtrack::{self, BoundedBacktracker};
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{self, NFA};
use regex_automata::util::captures::Captures;
use regex_automata::{Input, PatternID};
pub use set::PatternSet;

pub const MAX_COMPILED_SIZE: usize = 1 << 20;
/// The backtracker takes a bit for each pair of a state and a byte of text. Larger searches use the slower PikeVM.
const MAX_VISITED_BYTES: usize = 32 << 10;

thread_local! {
    /// All patterns share it, so that memory does not grow with their number.
    static SCRATCH: RefCell<Option<backtrack::Cache>> = const { RefCell::new(None) };
}

#[derive(Debug, thiserror::Error)]
pub enum PatternError {
    #[error("{0}")]
    Syntax(regex_syntax::ast::ErrorKind),
    #[error("{0} are not supported")]
    Unsupported(&'static str),
    #[error("it takes more than {} MiB when compiled", MAX_COMPILED_SIZE >> 20)]
    TooLarge,
}

/// A regular expression. It equals another with the same text.
#[derive(Clone)]
pub struct Pattern(Arc<Compiled>);

struct Compiled {
    text: String,
    backtracker: BoundedBacktracker,
}

/// The groups of one match. Group 0 is the whole match.
pub struct Groups<'a> {
    text: &'a str,
    captures: Captures,
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, PatternError> {
        let config = NFA::config().utf8(false).nfa_size_limit(Some(MAX_COMPILED_SIZE));
        let nfa = thompson::Compiler::new().configure(config).build_from_hir(&syntax::parse(text)?);
        let mut builder = BoundedBacktracker::builder();
        builder.configure(BoundedBacktracker::config().visited_capacity(MAX_VISITED_BYTES));
        let backtracker = nfa.ok().and_then(|nfa| builder.build_from_nfa(nfa).ok());
        let backtracker = backtracker.ok_or(PatternError::TooLarge)?;
        Ok(Self(Arc::new(Compiled { text: text.into(), backtracker })))
    }

    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    pub fn compiled_size(&self) -> usize {
        self.nfa().memory_usage()
    }

    /// The number of groups, including group 0.
    pub fn group_count(&self) -> usize {
        self.nfa().group_info().group_len(PatternID::ZERO)
    }

    pub fn has_group_named(&self, name: &str) -> bool {
        self.nfa().group_info().to_index(PatternID::ZERO, name).is_some()
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.groups(text).is_some()
    }

    /// The groups of the leftmost match.
    pub fn groups<'a>(&self, text: &'a str) -> Option<Groups<'a>> {
        let captures = self.search(&Input::new(text));
        captures.is_match().then_some(Groups { text, captures })
    }

    /// The places of the matches that are not empty and do not overlap.
    pub fn find_all(&self, text: &str) -> Vec<Range<usize>> {
        let from = |start| {
            let found = self.search(&Input::new(text).range(start..)).get_match();
            found.map(|it| it.range()).filter(|it| !it.is_empty())
        };
        std::iter::successors(from(0), |last| from(last.end)).collect()
    }

    fn nfa(&self) -> &NFA {
        self.0.backtracker.get_nfa()
    }

    fn search(&self, input: &Input<'_>) -> Captures {
        let backtracker = &self.0.backtracker;
        let mut captures = backtracker.create_captures();
        let searched = SCRATCH.with_borrow_mut(|scratch| {
            let scratch = scratch.get_or_insert_with(|| backtracker.create_cache());
            scratch.reset(backtracker);
            backtracker.try_search(scratch, input, &mut captures)
        });
        if searched.is_err() {
            let engine =
                PikeVM::new_from_nfa(self.nfa().clone()).expect("the PikeVM takes any NFA");
            engine.search(&mut engine.create_cache(), input, &mut captures);
        }
        captures
    }
}

impl<'a> Groups<'a> {
    pub fn count(&self) -> usize {
        self.captures.group_len()
    }

    /// Empty if the group took no part in the match.
    pub fn numbered(&self, index: usize) -> &'a str {
        self.captures.get_group(index).and_then(|it| self.text.get(it.range())).unwrap_or_default()
    }

    /// Empty if the group took no part in the match.
    pub fn named(&self, name: &str) -> &'a str {
        let index = self.captures.group_info().to_index(PatternID::ZERO, name);
        index.map_or("", |index| self.numbered(index))
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.as_str())
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Pattern({:?})", self.as_str())
    }
}

#[cfg(test)]
mod tests;
