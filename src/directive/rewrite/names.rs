//! Matching and replacing in a name's text, which is in lower case and has its last dot.

use crate::pattern::Pattern;
use crate::wire::{MAX_NAME, Name, NameRef};

/// The longest text of a valid name: every byte as `\DDD`.
pub(super) const MAX_TEXT: usize = 4 * MAX_NAME;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Matcher {
    Exact(String),
    Prefix(String),
    /// Matches the text, even from the middle of a label.
    Suffix(String),
    Substring(String),
    Regex(Pattern),
    /// A name, and those below it.
    Subtree(String),
}

impl Matcher {
    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Exact(text) => name == text,
            Self::Prefix(text) => name.starts_with(text),
            Self::Suffix(text) => name.ends_with(text),
            Self::Substring(text) => name.contains(text),
            Self::Regex(regex) => regex.is_match(name),
            Self::Subtree(text) => {
                name.strip_suffix(text).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Replacement {
    pub from: Matcher,
    /// For a regular expression it replaces the whole name, and `{1}` and so on stand for groups.
    pub to: String,
}

/// A piece of the text that replaces a regular expression's match.
pub(super) enum Piece<'a> {
    Text(&'a str),
    Group(usize),
}

pub(super) fn pieces(text: &str) -> impl Iterator<Item = Piece<'_>> {
    text.split_inclusive('}').flat_map(|piece| {
        let parts = piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{'));
        match parts.and_then(|(before, number)| Some((before, number.parse().ok()?))) {
            Some((before, group)) => [Piece::Text(before), Piece::Group(group)],
            None => [Piece::Text(piece), Piece::Text("")],
        }
    })
}

impl Replacement {
    /// Gives nothing if the name does not match.
    pub fn apply(&self, name: &str) -> Option<String> {
        let to = &self.to;
        match &self.from {
            Matcher::Regex(regex) => {
                let groups = regex.groups(name)?;
                let text = |piece| match piece {
                    Piece::Text(text) => text,
                    Piece::Group(index) => groups.numbered(index),
                };
                Some(pieces(to).map(text).collect())
            }
            from if !from.matches(name) => None,
            Matcher::Exact(_) => Some(to.clone()),
            Matcher::Prefix(from) => Some(format!("{to}{}", &name[from.len()..])),
            Matcher::Suffix(from) | Matcher::Subtree(from) => {
                Some(format!("{}{to}", &name[..name.len() - from.len()]))
            }
            Matcher::Substring(from) => Some(name.replace(from, to)),
        }
    }

    /// Returns the name unchanged if it does not match, and `None` if the result is not a valid name.
    pub fn rename(&self, name: &Name) -> Option<Name> {
        match self.apply(&name.view().fqdn()) {
            Some(text) => Name::from_zone_text(&text, NameRef::ROOT).ok(),
            None => Some(name.clone()),
        }
    }

    /// The inverse replacement for the reply, given that this one turned `old` into `new`.
    pub fn reversed(&self, old: &str, new: &str) -> Self {
        match &self.from {
            Matcher::Suffix(from) => {
                Self { from: Matcher::Suffix(self.to.clone()), to: from.clone() }
            }
            _ => Self { from: Matcher::Subtree(new.to_owned()), to: old.to_owned() },
        }
    }
}
