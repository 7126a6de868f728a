//! Corefile text to lines of words.

use std::sync::Arc;

use super::placeholders::{self, Variables};
use super::{Location, Problems};

/// Once parsed, a short word can cost a kilobyte, so a limit on bytes would not bound memory.
pub(super) const MAX_WORDS: usize = 30_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Token {
    Word(String),
    Open,
    Close,
}

/// A line that has tokens. A quoted word may carry it on over further lines of the file.
pub(super) struct Line {
    pub at: Location,
    pub tokens: Vec<Token>,
}

pub(super) fn lex(
    text: &str,
    file: &str,
    environment: Variables<'_>,
    problems: &mut Problems,
) -> Vec<Line> {
    let file: Arc<str> = file.into();
    let mut lines = Vec::new();
    let mut rest = text;
    let mut number = 1;
    let mut earlier_words = 0;
    while !rest.is_empty() {
        let start = rest;
        let shown = rest.lines().next().unwrap_or_default();
        let empty_variables = Arc::default();
        let mut at =
            Location { file: file.clone(), line: number, text: shown.into(), empty_variables };
        let mut empty = Vec::new();
        let mut tokens = Vec::new();
        loop {
            if earlier_words + tokens.len() > MAX_WORDS {
                problems.add(at.error(format!("the file has more than {MAX_WORDS} words")));
                return Vec::new();
            }
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
            if rest.is_empty() || rest.starts_with(['\n', '#']) {
                rest = rest.split_once('\n').map_or("", |(_, next)| next);
                break;
            }
            if let Some(inside) = rest.strip_prefix('"') {
                let Some((word, after)) = quoted(inside) else {
                    problems.add(at.error("this quote is never closed"));
                    return lines;
                };
                tokens.push(Token::Word(substitute(&word, environment, &mut empty)));
                rest = after;
                continue;
            }
            let word;
            (word, rest) = rest
                .split_at(rest.find(|c: char| c.is_whitespace() || c == '#').unwrap_or(rest.len()));
            match word {
                "{" => tokens.push(Token::Open),
                "}" => tokens.push(Token::Close),
                "{}" => tokens.extend([Token::Open, Token::Close]),
                // An unset variable leaves no word behind, and a value is one word whatever it holds.
                _ => {
                    let word = substitute(word, environment, &mut empty);
                    let word = placeholders::fill(word, environment, &at, problems);
                    tokens.extend((!word.is_empty()).then_some(Token::Word(word)));
                }
            }
        }
        number += start[..start.len() - rest.len()].matches('\n').count() as u32;
        earlier_words += tokens.len();
        if !tokens.is_empty() {
            at.empty_variables = empty.into();
            lines.push(Line { at, tokens });
        }
    }
    lines
}

/// The word up to the closing quote, and the text after it. Only a quote can be escaped, as in CoreDNS.
fn quoted(text: &str) -> Option<(String, &str)> {
    let mut word = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next()? {
            '"' => return Some((word, characters.as_str())),
            '\\' => match characters.next()? {
                '"' => word.push('"'),
                other => word.extend(['\\', other]),
            },
            other => word.push(other),
        }
    }
}

/// Replaces `{$NAME}` and `{%NAME%}`, and adds the first few names that give no text to `empty`.
fn substitute(word: &str, environment: Variables<'_>, empty: &mut Vec<String>) -> String {
    let mut result = String::new();
    for piece in word.split_inclusive('}') {
        let reference = piece.strip_suffix('}').and_then(|piece| {
            let (before, inside) = piece.rsplit_once('{')?;
            let name =
                inside.strip_prefix('$').or_else(|| inside.strip_prefix('%')?.strip_suffix('%'))?;
            Some((before, name)).filter(|_| !name.is_empty())
        });
        match reference {
            Some((before, name)) => {
                let value = environment(name).unwrap_or_default();
                if value.is_empty() && empty.len() < 4 && !empty.iter().any(|known| known == name) {
                    empty.push(name.to_owned());
                }
                result.extend([before, &value]);
            }
            None => result += piece,
        }
    }
    result
}

/// `text` as one word of a Corefile, or `None` if the syntax has no way to write it.
pub fn quote(text: &str) -> Option<String> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:*[]%@+=~".contains(c);
    let word = match !text.is_empty() && text.chars().all(is_plain) {
        true => text.to_owned(),
        false => format!("\"{}\"", text.replace('"', "\\\"")),
    };
    let lines = lex(&word, "", &|_| None, &mut Problems::default());
    let reads_back = matches!(&lines[..], [line] if line.tokens == [Token::Word(text.to_owned())]);
    (reads_back && !text.contains(char::is_control)).then_some(word)
}
