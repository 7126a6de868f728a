//! The expressions between `{{` and `}}`: the subset of Go's templates that CoreDNS's own fields need.

use std::iter::Peekable;

const SUPPORTED: &str = "there are .Name, .Zone, .Class, .Type, .Regex, .Remote, .Group.NAME, `index .Match N` and `parseInt`";
const MAX_DEPTH: usize = 8;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Expression {
    Name,
    Zone,
    Class,
    Type,
    Regex,
    Remote,
    Group(Group),
    /// Go's `strconv.ParseUint`, which gives the number in decimal.
    ParseInt {
        text: Box<Self>,
        base: u32,
        bits: u32,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Group {
    Numbered(usize),
    Named(String),
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, String> {
        let spaced = text.replace('(', " ( ").replace(')', " ) ");
        let mut words = spaced.split_whitespace().peekable();
        let parsed = Self::call(&mut words, 0).and_then(|it| words.next().map_or(Ok(it), Err));
        parsed.map_err(|word| match word {
            "" => format!("`{{{{{text}}}}}` is not complete"),
            _ => format!("`{word}` is not supported in `{{{{{text}}}}}`; {SUPPORTED}"),
        })
    }

    /// An error is the word at fault, or empty at the end of the text.
    fn call<'a>(
        words: &mut Peekable<impl Iterator<Item = &'a str>>,
        depth: usize,
    ) -> Result<Self, &'a str> {
        let number = |word: Option<&'a str>, is_valid: fn(&u32) -> bool| {
            word.and_then(|word| word.parse().ok().filter(is_valid)).ok_or(word.unwrap_or_default())
        };
        match words.next_if(|word| matches!(*word, "index" | "parseInt")) {
            Some("index") => match words.next().unwrap_or_default() {
                ".Match" => {
                    Ok(Self::Group(Group::Numbered(number(words.next(), |_| true)? as usize)))
                }
                ".Group" => {
                    let word = words.next().unwrap_or_default();
                    let name =
                        word.strip_prefix('"').and_then(|it| it.strip_suffix('"')).ok_or(word)?;
                    Ok(Self::Group(
                        name.parse().map_or_else(|_| Group::Named(name.into()), Group::Numbered),
                    ))
                }
                other => Err(other),
            },
            Some(_) => Ok(Self::ParseInt {
                text: Self::operand(words, depth)?.into(),
                base: number(words.next(), |base| matches!(base, 0 | 2..=36))?,
                bits: number(words.next(), |bits| *bits <= 64)?,
            }),
            None => Self::operand(words, depth),
        }
    }

    fn operand<'a>(
        words: &mut Peekable<impl Iterator<Item = &'a str>>,
        depth: usize,
    ) -> Result<Self, &'a str> {
        Ok(match words.next().unwrap_or_default() {
            "(" if depth < MAX_DEPTH => {
                let inner = Self::call(words, depth + 1)?;
                return match words.next().unwrap_or_default() {
                    ")" => Ok(inner),
                    other => Err(other),
                };
            }
            ".Name" => Self::Name,
            ".Zone" => Self::Zone,
            ".Class" => Self::Class,
            ".Type" => Self::Type,
            ".Regex" => Self::Regex,
            ".Remote" => Self::Remote,
            word => Self::Group(Group::Named(word.strip_prefix(".Group.").ok_or(word)?.into())),
        })
    }

    /// The field that it is made from.
    pub fn field(&self) -> &Self {
        match self {
            Self::ParseInt { text, .. } => text.field(),
            field => field,
        }
    }

    /// `value` gives a field's text.
    pub fn evaluate(
        &self,
        value: &impl Fn(&Self) -> Result<String, String>,
    ) -> Result<String, String> {
        let Self::ParseInt { text, base, bits } = self else { return value(self) };
        let text = text.evaluate(value)?;
        let (digits, radix) = match (base, text.split_at_checked(2)) {
            (0, Some(("0x", digits))) => (digits, 16),
            (0, Some(("0o", digits))) => (digits, 8),
            (0, Some(("0b", digits))) => (digits, 2),
            (0, _) => (&*text, if text.starts_with('0') { 8 } else { 10 }),
            _ => (&*text, *base),
        };
        let fits = |number: &u64| *bits == 0 || u64::BITS - number.leading_zeros() <= *bits;
        let number = u64::from_str_radix(digits, radix).ok().filter(fits);
        number
            .map(|it| it.to_string())
            .ok_or_else(|| format!("`{text}` is not a number of {bits} bits in base {radix}"))
    }
}
