//! Lines of words to a tree of server blocks, directives and options.

use std::rc::Rc;

use super::budget::Budget;
use super::lexer::{Line, Token};
use super::problem::suggestion;
use super::{Located, Location, Problem, Problems};

/// Real Corefiles go three deep.
const MAX_DEPTH: usize = 8;

/// A line's words, and what stands between the braces that follow them.
#[derive(Debug, Clone)]
pub struct Node {
    pub at: Location,
    /// Never empty.
    pub words: Vec<String>,
    pub body: Option<Vec<Node>>,
    pub(super) budget: Rc<Budget>,
}

pub(super) fn parse(lines: Vec<Line>, budget: &Rc<Budget>, problems: &mut Problems) -> Vec<Node> {
    // The nodes of each level that is open. A level's last node owns the next level.
    let mut levels: Vec<Vec<Node>> = vec![Vec::new()];
    let mut continued = false;
    for Line { at, tokens } in lines {
        let mut in_node = continued;
        for token in tokens {
            let depth = levels.len();
            let level = levels.last_mut().expect("the top level stays");
            continued = depth == 1 && matches!(&token, Token::Word(word) if word.ends_with(','));
            let is_word = matches!(token, Token::Word(_));
            match (token, level.last_mut()) {
                (Token::Word(word), Some(node)) if in_node => node.words.push(word),
                (Token::Word(word), _) => {
                    let (at, budget) = (at.clone(), budget.clone());
                    level.push(Node { at, words: vec![word], body: None, budget })
                }
                (Token::Open, Some(Node { body: None, .. })) if depth < MAX_DEPTH => {
                    levels.push(Vec::new())
                }
                (Token::Open, _) => {
                    problems.add(at.error(
                        "this `{` has no zone or directive before it, or is nested too deeply",
                    ));
                    return Vec::new();
                }
                (Token::Close, _) if depth == 1 => {
                    problems.add(at.error("this `}` closes nothing"))
                }
                (Token::Close, _) => close(&mut levels),
            }
            in_node = is_word;
        }
    }
    if let [.., owners, _] = &levels[..]
        && let Some(owner) = owners.last()
    {
        problems.add(owner.at.error("this `{` is never closed"));
    }
    while levels.len() > 1 {
        close(&mut levels);
    }
    levels.remove(0)
}

fn close(levels: &mut Vec<Vec<Node>>) {
    let body = levels.pop();
    if let Some(owner) = levels.last_mut().and_then(|level| level.last_mut()) {
        owner.body = body;
    }
}

impl Node {
    pub fn count_zones(&self, count: usize) -> Result<(), Problem> {
        self.budget.count_zones(&self.at, count)
    }

    pub fn count_file_zones(&self, count: usize) -> Result<(), Problem> {
        self.budget.count_file_zones(&self.at, count)
    }

    pub(super) fn count_pattern_memory(&self, bytes: usize) -> Result<(), Problem> {
        self.budget.count_pattern_memory(&self.at, bytes)
    }

    pub fn name(&self) -> &str {
        &self.words[0]
    }

    pub fn arguments(&self) -> Vec<&str> {
        self.words[1..].iter().map(String::as_str).collect()
    }

    pub fn children(&self) -> &[Node] {
        self.body.as_deref().unwrap_or_default()
    }

    pub fn error(&self, message: impl std::fmt::Display) -> Problem {
        self.at.error(format!("`{}`: {message}", self.name()))
    }

    pub fn usage(&self, arguments: &str) -> Problem {
        match arguments {
            "" => self.at.error(format!("`{}` takes no arguments", self.name())),
            _ => self.at.error(format!("`{0}` is written `{0} {arguments}`", self.name())),
        }
    }

    /// Parses an option that has no arguments, and is on if it is present.
    pub fn flag(&self) -> Result<bool, Problem> {
        if self.words.len() == 1 { Ok(true) } else { Err(self.usage("")) }
    }

    pub fn single(&self, usage: &str) -> Result<&str, Problem> {
        self.optional(usage)?.ok_or_else(|| self.usage(usage))
    }

    pub fn optional(&self, usage: &str) -> Result<Option<&str>, Problem> {
        if self.words.len() > 2 {
            Err(self.usage(usage))
        } else {
            Ok(self.words.get(1).map(String::as_str))
        }
    }

    pub fn at_least_one(&self, usage: &str) -> Result<Vec<&str>, Problem> {
        if self.words.len() > 1 { Ok(self.arguments()) } else { Err(self.usage(usage)) }
    }

    pub fn no_options(&self) -> Result<(), Problem> {
        match self.children().first() {
            Some(option) => Err(option.at.error(format!("`{}` has no options", self.name()))),
            None => Ok(()),
        }
    }

    /// For a directive that has neither arguments nor options.
    pub fn bare(&self) -> Result<(), Problem> {
        self.no_options().and_then(|()| self.flag()).map(drop)
    }

    pub fn locate<T>(&self, value: T) -> Located<T> {
        Located { value, at: self.at.clone() }
    }

    /// The warning for what only tunes CoreDNS's Go runtime.
    pub fn no_effect(&self) -> Problem {
        self.at.warning(format!("`{}` tunes Go's runtime, and has no effect here", self.name()))
    }

    /// Hands each option to `apply`, and goes on after one that is bad.
    pub fn each_option(
        &self,
        problems: &mut Problems,
        mut apply: impl FnMut(&Node) -> Result<(), Problem>,
    ) {
        for option in self.children() {
            problems.keep(option.no_options().and_then(|()| apply(option)));
        }
    }

    /// [`Self::each_option`] for a directive whose only option is `name`.
    pub fn each_option_named(
        &self,
        name: &str,
        problems: &mut Problems,
        mut apply: impl FnMut(&Node) -> Result<(), Problem>,
    ) {
        self.each_option(problems, |option| match option.name() == name {
            true => apply(option),
            false => Err(self.unknown_option(option, &[name])),
        });
    }

    pub fn unknown_option(&self, option: &Node, known: &[&str]) -> Problem {
        let mut hint = suggestion(option.name(), known);
        if hint.is_empty() {
            hint = format!("; it has {}", known.join(", "));
        }
        option.at.error(format!("`{}` has no option `{}`{hint}", self.name(), option.name()))
    }
}
