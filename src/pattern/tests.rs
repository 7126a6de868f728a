//! The `regex` crate, with its own translator and choice of engines, judges ours.

use proptest::prelude::*;
use proptest::sample::select;

use super::*;

const ATOMS: &[&str] = &[
    "a",
    "B",
    "1",
    "-",
    r"\.",
    ".",
    "^",
    "$",
    r"\A",
    r"\z",
    r"\b",
    r"\B",
    r"\d",
    r"\W",
    r"\s",
    "[a-c]",
    "[^a.]",
    r"[\d.]",
    "[^[:upper:]]",
    "[[:^alpha:]1]",
    "[[:punct:]]",
    "(?i)",
    "(?-i)",
    "(?m)",
    "(?s)",
    "(?U)",
];
/// `%` stands for a smaller expression.
const FORMS: &[&str] = &[
    "%%",
    "%%",
    "%|%",
    "(%)",
    "(%)%",
    "(?i:%)%",
    "(?:%)*%",
    "(%)+?%",
    "(%)?",
    "(?:%){2}",
    "(%){1,2}%",
    "(?:%){2,}",
];

fn expression() -> impl Strategy<Value = String> {
    select(ATOMS).prop_map(String::from).prop_recursive(3, 12, 2, |inner| {
        (select(FORMS), inner.clone(), inner)
            .prop_map(|(form, first, second)| form.replacen('%', &first, 1).replace('%', &second))
    })
}

fn text() -> impl Strategy<Value = String> {
    prop::collection::vec(select(&['a', 'A', 'b', 'B', '1', '-', '.', '\n']), 0..8)
        .prop_map(String::from_iter)
}

proptest! {
    #[test]
    fn patterns_and_sets_agree_with_the_regex_crate(
        expressions in prop::collection::vec(expression(), 1..4),
        texts in prop::collection::vec(text(), 8),
    ) {
        let patterns = Vec::from_iter(expressions.iter().map(|it| Pattern::new(it).unwrap()));
        let set = PatternSet::new(&patterns);
        for (index, pattern) in patterns.iter().enumerate() {
            let judge = regex::bytes::Regex::new(&format!("(?-u){pattern}")).unwrap();
            for text in &texts {
                let expected = judge.captures(text.as_bytes()).map(|groups| {
                    Vec::from_iter(groups.iter().map(|it| it.map_or(&[][..], |it| it.as_bytes())))
                });
                let found = pattern.groups(text).map(|groups| {
                    Vec::from_iter((0..groups.count()).map(|it| groups.numbered(it).as_bytes()))
                });
                prop_assert_eq!(set.matches(text).contains(index), expected.is_some());
                prop_assert_eq!(found, expected, "{} in {:?}", pattern, text);
            }
        }
    }
}

#[test]
fn classes_are_read_as_in_go() {
    for (pattern, text) in [(r"^[\w-.]+$", "a-b.c"), ("^[a-zä-ü]+$", "abc"), ("^ü$", "ü")] {
        assert!(Pattern::new(pattern).unwrap().is_match(text), "{pattern}");
    }
    // Go has no operators in a class, so to accept these would give them another meaning.
    for pattern in ["[a&&b]", "[a-z--b]", "[a[b]]", r"\pL", r"[\pL]"] {
        assert!(matches!(Pattern::new(pattern), Err(PatternError::Unsupported(_))), "{pattern}");
    }
}

#[test]
fn a_search_too_large_for_the_backtracker_still_finds_its_groups() {
    let (pattern, text) = (Pattern::new("(?:x{100}){50}|(?P<run>a+)b").unwrap(), "a".repeat(200));
    assert!(pattern.0.backtracker.max_haystack_len() < text.len());
    assert_eq!(pattern.groups(&format!("-{text}b")).unwrap().named("run"), text);
    assert!(!pattern.is_match(&text));
}

#[test]
fn a_set_stays_right_when_its_cache_fills() {
    // Its DFA has a state for each history of 16 letters.
    let set = PatternSet::new([&Pattern::new("a[ab]{15}$").unwrap()]);
    for _ in 0..200 {
        let text = String::from_iter((0..64).map(|_| if fastrand::bool() { 'a' } else { 'b' }));
        assert_eq!(set.matches(&text).contains(0), text.as_bytes()[48] == b'a', "{text}");
    }
}
