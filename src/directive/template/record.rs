//! The template of one record.
//!
//! It is split into words when it is loaded, and values are put into those words later. So no value can add a
//! word, end a quote or begin a record.

use super::expression::Expression;
use crate::wire::{Name, ResourceRecord, is_escaped_text};
use crate::zone::file::record::{self, DEFAULT_TTL};
use crate::zone::file::words::{ROOT, Word, entries, is_generic};

/// While the text is split, expression N stands in it as this private-use character plus N.
const FIRST_MARK: u32 = 0xe000;
const MAX_EXPRESSIONS: usize = 256;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct RecordTemplate {
    /// As it was written, for the metrics.
    pub text: String,
    pub expressions: Vec<Expression>,
    /// Never empty.
    words: Vec<Word>,
}

/// Which of CoreDNS's two counters a failure goes to.
pub(super) enum Failure {
    Expression(String),
    Record(String),
}

fn expression_index(character: char) -> Option<usize> {
    Some(u32::from(character).checked_sub(FIRST_MARK)? as usize).filter(|it| *it < MAX_EXPRESSIONS)
}

impl RecordTemplate {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.chars().any(|character| expression_index(character).is_some()) {
            return Err("a private-use character must be written as `\\DDD` escapes".into());
        }
        let (mut marked, mut expressions, mut rest) = (String::new(), Vec::new(), text);
        while let Some((before, after)) = rest.split_once("{{") {
            let (inside, after) = after.split_once("}}").ok_or("a `{{` is never closed")?;
            // `{{- ` and ` -}}` take away the white space beside them.
            let (trimmed_before, trimmed_after) =
                (inside.strip_prefix("- "), inside.ends_with(" -"));
            marked += if trimmed_before.is_some() { before.trim_end() } else { before };
            rest = if trimmed_after { after.trim_start() } else { after };
            let inside = trimmed_before.unwrap_or(inside);
            if expressions.len() == MAX_EXPRESSIONS || marked.ends_with('\\') {
                return Err(format!(
                    "a record may have {MAX_EXPRESSIONS} expressions, and no `\\` before one"
                ));
            }
            marked.extend(char::from_u32(FIRST_MARK + expressions.len() as u32));
            expressions.push(Expression::parse(inside.strip_suffix(" -").unwrap_or(inside))?);
        }
        marked += rest;
        let mut entries = entries(&marked);
        let words = entries.next().ok_or("the record is empty")?.words?;
        match entries.next() {
            None => Ok(Self { text: text.into(), expressions, words }),
            Some(_) => Err("this is more than one record; quote each of them".into()),
        }
    }

    fn expressions_in<'a>(&'a self, word: &'a Word) -> impl Iterator<Item = &'a Expression> {
        word.text.chars().filter_map(expression_index).map(|index| &self.expressions[index])
    }

    /// Whether the owner is `{{ .Name }}` and nothing else.
    pub fn is_at_question(&self) -> bool {
        let owner = &self.words[0];
        owner.text.chars().count() == 1 && self.expressions_in(owner).eq([&Expression::Name])
    }

    /// The expressions after the owner.
    pub fn data_expressions(&self) -> impl Iterator<Item = &Expression> {
        self.words[1..].iter().flat_map(|word| self.expressions_in(word))
    }

    /// Checks the parts that no expression can change: the TTL, class and type, and the number of words.
    pub fn check_shape(&self) -> Result<(), String> {
        let words = &self.words[1..];
        let constant =
            words.iter().take_while(|it| self.expressions_in(it).next().is_none()).count();
        if constant == words.len() {
            return record::parse(Name::root(), words, ROOT, DEFAULT_TTL).map(drop);
        }
        match record::header(&words[..constant])? {
            Some((header, data)) if !is_generic(data) => {
                record::check_word_count(header.record_type, data.len() + words.len() - constant)
            }
            _ => Ok(()),
        }
    }

    /// `value` gives a field's text, with odd bytes as `\DDD`.
    pub fn render(
        &self,
        value: &impl Fn(&Expression) -> Result<String, String>,
    ) -> Result<ResourceRecord, Failure> {
        let words = self.words.iter().map(|word| self.fill(word, value));
        let words = words.collect::<Result<Vec<_>, _>>().map_err(Failure::Expression)?;
        let owner = record::name(&words[0], ROOT).map_err(Failure::Record)?;
        let parsed = record::parse(owner, &words[1..], ROOT, DEFAULT_TTL);
        parsed.map(|(record, _)| record).map_err(Failure::Record)
    }

    fn fill(
        &self,
        word: &Word,
        value: &impl Fn(&Expression) -> Result<String, String>,
    ) -> Result<Word, String> {
        let mut text = String::with_capacity(word.text.len());
        for character in word.text.chars() {
            let Some(index) = expression_index(character) else {
                text.push(character);
                continue;
            };
            let value = self.expressions[index].evaluate(value)?;
            // A partial `\DDD` escape would swallow the text that follows it.
            if !is_escaped_text(&value) {
                return Err(format!("the group `{value}` ends within an escaped byte"));
            }
            text += &value;
        }
        Ok(Word { text, is_quoted: word.is_quoted })
    }
}
