//! Many regular expressions, matched in one pass.

use std::cell::RefCell;

use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{Compiler, NFA, WhichCaptures};
use regex_automata::{Input, MatchKind, PatternID};
use thread_local::ThreadLocal;

use super::{Pattern, syntax};

/// A thread's cache of DFA states may grow to this many times the size of the NFA, within the bounds below.
/// A full cache is emptied, so odd names can slow a search to the NFA's speed but cannot take more memory.
const CACHE_FACTOR: usize = 8;
const MIN_CACHE: usize = 32 << 10;
const MAX_CACHE: usize = 1 << 20;

/// A search costs about the same for any number of patterns. The DFA's states are made as searches reach them.
pub struct PatternSet(Option<Box<Automaton>>);

struct Automaton {
    dfa: DFA,
    caches: ThreadLocal<RefCell<Cache>>,
}

/// Which patterns of a set match a text.
pub struct Matches(regex_automata::PatternSet);

impl PatternSet {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a Pattern>) -> Self {
        let parse = |pattern: &Pattern| syntax::parse(pattern.as_str()).expect("it parsed before");
        let parsed = Vec::from_iter(patterns.into_iter().map(parse));
        if parsed.is_empty() {
            return Self(None);
        }
        let config = NFA::config().utf8(false).which_captures(WhichCaptures::None);
        let nfa = Compiler::new().configure(config).build_many_from_hir(&parsed);
        let nfa = nfa.expect("each pattern compiled before");
        let config = DFA::config()
            .match_kind(MatchKind::All)
            .cache_capacity((CACHE_FACTOR * nfa.memory_usage()).clamp(MIN_CACHE, MAX_CACHE))
            // A very large NFA then gets the smallest cache that works.
            .skip_cache_capacity_check(true);
        let dfa = DFA::builder().configure(config).build_from_nfa(nfa);
        let dfa = dfa.expect("no pattern has a Unicode word boundary");
        Self(Some(Box::new(Automaton { dfa, caches: ThreadLocal::new() })))
    }

    pub fn matches(&self, text: &str) -> Matches {
        let count = self.0.as_ref().map_or(0, |it| it.dfa.pattern_len());
        let mut found = regex_automata::PatternSet::new(count);
        if let Some(Automaton { dfa, caches }) = self.0.as_deref() {
            let mut cache = caches.get_or(|| dfa.create_cache().into()).borrow_mut();
            dfa.try_which_overlapping_matches(&mut cache, &Input::new(text), &mut found)
                .expect("this DFA never gives up");
        }
        Matches(found)
    }
}

impl Matches {
    /// `index` is the pattern's place in the set.
    pub fn contains(&self, index: usize) -> bool {
        self.0.contains(PatternID::must(index))
    }
}
