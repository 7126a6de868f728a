//! Zone-file text to entries of words.

use std::str::Chars;

use crate::files::excerpt;
use crate::wire::Name;

/// More than the longest record has, in hexadecimal with a space after each byte.
const MAX_WORDS: usize = 70_000;
/// The root name, in the wire format that origins have.
pub const ROOT: &[u8] = &[0];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Word {
    /// With its escapes, and without the quotes around it.
    pub text: String,
    pub is_quoted: bool,
}

/// In wire format, with its letter case.
pub(super) fn spelled_name(word: &Word, origin: &[u8]) -> Result<Vec<u8>, String> {
    Name::spelled(&word.text, origin)
        .map_err(|error| format!("`{}` is not a name: {error}", excerpt(&word.text)))
}

/// Whether data has the form of RFC 3597 section 5.
pub fn is_generic(data: &[Word]) -> bool {
    matches!(data, [Word { text, is_quoted: false }, ..] if text == "\\#")
}

/// A record or a `$` directive. Parentheses may carry it over several lines.
#[derive(Debug, PartialEq, Eq)]
pub struct Statement<'a> {
    pub line: u32,
    /// From the start of that line to the end of the file.
    pub text: &'a str,
    /// Never empty.
    pub words: Result<Vec<Word>, &'static str>,
}

/// After an entry with an error, the next begins on the next line.
pub fn entries(text: &str) -> impl Iterator<Item = Statement<'_>> {
    let mut lexer = Lexer { rest: Rest(text.chars()), line: 1 };
    std::iter::from_fn(move || {
        loop {
            // Files joined with `cat` may have byte order marks in the middle.
            lexer.rest.next_if(|next| *next == '\u{feff}');
            let (line, text) =
                (lexer.line, Some(lexer.rest.0.as_str()).filter(|it| !it.is_empty())?);
            let words = lexer.entry().inspect_err(|_| lexer.skip_to_line_end());
            if !words.as_ref().is_ok_and(Vec::is_empty) {
                return Some(Statement { line, text, words });
            }
        }
    })
}

struct Lexer<'a> {
    rest: Rest<'a>,
    line: u32,
}

/// The unread text. `Peekable` would not do, since it gives no access to the rest of the string.
struct Rest<'a>(Chars<'a>);

impl Rest<'_> {
    fn next_if(&mut self, is_wanted: impl FnOnce(&char) -> bool) -> Option<char> {
        self.0.clone().next().filter(is_wanted).and_then(|_| self.0.next())
    }
}

/// A carriage return alone also ends a line, as in files from old Macs.
fn ends_line(character: &char) -> bool {
    matches!(character, '\n' | '\r')
}

impl Lexer<'_> {
    fn skip_to_line_end(&mut self) {
        while self.rest.next_if(|next| !ends_line(next)).is_some() {}
    }

    fn entry(&mut self) -> Result<Vec<Word>, &'static str> {
        let (mut words, mut depth) = (Vec::new(), 0_u32);
        while let Some(character) = self.rest.0.next() {
            match character {
                '\r' if self.rest.0.as_str().starts_with('\n') => {}
                '\n' | '\r' => {
                    self.line += 1;
                    if depth == 0 {
                        break;
                    }
                }
                ';' => self.skip_to_line_end(),
                '(' => depth += 1,
                ')' => depth = depth.checked_sub(1).ok_or("this `)` closes nothing")?,
                _ if character.is_whitespace() => {}
                _ if words.len() == MAX_WORDS => return Err("this record has too many words"),
                _ => words.push(self.word(character)?),
            }
        }
        if depth == 0 { Ok(words) } else { Err("this `(` is never closed") }
    }

    /// Quotes within a word stay in it, as in `alpn="h2,h3"`.
    fn word(&mut self, first: char) -> Result<Word, &'static str> {
        let mut word = Word { text: String::new(), is_quoted: first == '"' };
        let (mut in_quotes, mut next) = (false, Some(first));
        while let Some(character) = next {
            match character {
                '\\' => {
                    let escaped = self.rest.next_if(|next| !ends_line(next));
                    word.text.extend(['\\', escaped.ok_or("a `\\` ends the line")?]);
                }
                '"' if word.is_quoted && in_quotes => return Ok(word),
                '"' => {
                    in_quotes = !in_quotes;
                    word.text.extend((!word.is_quoted).then_some('"'));
                }
                _ => word.text.push(character),
            }
            let ends_word = |it: &char| !in_quotes && (it.is_whitespace() || "();".contains(*it));
            next = self.rest.next_if(|next| !ends_line(next) && !ends_word(next));
        }
        if in_quotes { Err("this quote is never closed") } else { Ok(word) }
    }
}
