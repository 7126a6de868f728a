//! From a regular expression's text to the form that is compiled. Classes hold bytes, and letter case is ASCII's.
//!
//! regex-syntax has a translator for this, but it would bring the Unicode tables into the binary.

use regex_syntax::ast::{
    self, AssertionKind, Ast, ClassAsciiKind, ClassPerlKind, ClassSet, ClassSetItem, Flag,
    GroupKind, RepetitionKind, RepetitionRange,
};
use regex_syntax::hir::{Capture, Class, ClassBytes, ClassBytesRange, Dot, Hir, Look, Repetition};

use super::PatternError::{self, Syntax, Unsupported};

/// Bounds the recursion here and in the compiler.
const MAX_NESTING: u32 = 100;
const UNICODE_CLASSES: PatternError = Unsupported("Unicode classes");

pub(super) fn parse(text: &str) -> Result<Hir, PatternError> {
    let mut parser = ast::parse::ParserBuilder::new().nest_limit(MAX_NESTING).build();
    let ast = parser.parse(&escape_hyphens(text)).map_err(|error| Syntax(error.kind().clone()))?;
    Flags::default().translate(&ast)
}

/// In Go, a hyphen after a class such as `\w` stands for itself, as in `[\w-.]`. It starts no range.
fn escape_hyphens(pattern: &str) -> String {
    let (mut text, mut rest) = (String::new(), pattern.chars().peekable());
    while let Some(character) = rest.next() {
        text.push(character);
        if let Some(escaped) = rest.next_if(|_| character == '\\') {
            text.push(escaped);
            if "dswDSW".contains(escaped) && rest.peek() == Some(&'-') {
                text.push('\\');
            }
        }
    }
    text
}

/// Those of `(?imsU)`. They hold to the end of the group that they stand in.
#[derive(Default, Clone, Copy)]
struct Flags {
    ignores_case: bool,
    is_multi_line: bool,
    dot_matches_newline: bool,
    swaps_greed: bool,
}

impl Flags {
    fn set(&mut self, flags: &ast::Flags) {
        for (flag, value) in [
            (Flag::CaseInsensitive, &mut self.ignores_case),
            (Flag::MultiLine, &mut self.is_multi_line),
            (Flag::DotMatchesNewLine, &mut self.dot_matches_newline),
            (Flag::SwapGreed, &mut self.swaps_greed),
        ] {
            *value = flags.flag_state(flag).unwrap_or(*value);
        }
    }

    fn translate(&mut self, ast: &Ast) -> Result<Hir, PatternError> {
        let class = |bytes| Hir::class(Class::Bytes(bytes));
        Ok(match ast {
            Ast::Empty(_) => Hir::empty(),
            Ast::Flags(it) => {
                self.set(&it.flags);
                Hir::empty()
            }
            Ast::Literal(it) if it.c.is_ascii() => class(self.finish(range(it.c, it.c), false)),
            Ast::Literal(it) => Hir::literal(it.c.to_string().into_bytes()),
            Ast::Dot(_) if self.dot_matches_newline => Hir::dot(Dot::AnyByte),
            Ast::Dot(_) => Hir::dot(Dot::AnyByteExceptLF),
            Ast::Assertion(it) => Hir::look(self.look(&it.kind)),
            Ast::ClassUnicode(_) => return Err(UNICODE_CLASSES),
            Ast::ClassPerl(it) => class(self.perl_class(it)),
            Ast::ClassBracketed(it) => match &it.kind {
                ClassSet::Item(item) => class(self.finish(self.class_item(item)?, it.negated)),
                ClassSet::BinaryOp(_) => return Err(Unsupported("`&&`, `--` and `~~` in a class")),
            },
            Ast::Repetition(it) => {
                let (min, max) = bounds(&it.op.kind);
                let (greedy, sub) =
                    (it.greedy != self.swaps_greed, self.translate(&it.ast)?.into());
                Hir::repetition(Repetition { min, max, greedy, sub })
            }
            Ast::Group(it) => self.group(it)?,
            Ast::Alternation(it) => Hir::alternation(self.translate_all(&it.asts)?),
            Ast::Concat(it) => Hir::concat(self.translate_all(&it.asts)?),
        })
    }

    fn translate_all(&mut self, asts: &[Ast]) -> Result<Vec<Hir>, PatternError> {
        asts.iter().map(|ast| self.translate(ast)).collect()
    }

    fn group(mut self, group: &ast::Group) -> Result<Hir, PatternError> {
        let (index, name) = match &group.kind {
            GroupKind::CaptureIndex(index) => (*index, None),
            GroupKind::CaptureName { name, .. } => (name.index, Some(name.name.as_str().into())),
            GroupKind::NonCapturing(flags) => {
                self.set(flags);
                return self.translate(&group.ast);
            }
        };
        Ok(Hir::capture(Capture { index, name, sub: self.translate(&group.ast)?.into() }))
    }

    fn look(self, kind: &AssertionKind) -> Look {
        use AssertionKind::*;
        match kind {
            StartLine if self.is_multi_line => Look::StartLF,
            EndLine if self.is_multi_line => Look::EndLF,
            StartLine | StartText => Look::Start,
            EndLine | EndText => Look::End,
            WordBoundary => Look::WordAscii,
            NotWordBoundary => Look::WordAsciiNegate,
            WordBoundaryStart | WordBoundaryStartAngle => Look::WordStartAscii,
            WordBoundaryEnd | WordBoundaryEndAngle => Look::WordEndAscii,
            WordBoundaryStartHalf => Look::WordStartHalfAscii,
            WordBoundaryEndHalf => Look::WordEndHalfAscii,
        }
    }

    fn class_item(self, item: &ClassSetItem) -> Result<ClassBytes, PatternError> {
        Ok(match item {
            ClassSetItem::Empty(_) => ClassBytes::empty(),
            ClassSetItem::Literal(it) => range(it.c, it.c),
            ClassSetItem::Range(it) => range(it.start.c, it.end.c),
            ClassSetItem::Ascii(it) => self.finish(named_class(&it.kind), it.negated),
            ClassSetItem::Perl(it) => self.perl_class(it),
            ClassSetItem::Unicode(_) => return Err(UNICODE_CLASSES),
            ClassSetItem::Bracketed(_) => return Err(Unsupported("classes within classes")),
            ClassSetItem::Union(it) => {
                let mut all = ClassBytes::empty();
                for item in &it.items {
                    all.union(&self.class_item(item)?);
                }
                all
            }
        })
    }

    fn perl_class(self, class: &ast::ClassPerl) -> ClassBytes {
        let kind = match class.kind {
            ClassPerlKind::Digit => ClassAsciiKind::Digit,
            ClassPerlKind::Space => ClassAsciiKind::Space,
            ClassPerlKind::Word => ClassAsciiKind::Word,
        };
        self.finish(named_class(&kind), class.negated)
    }

    /// Case comes first, so that `(?i)[^a]` matches neither `a` nor `A`.
    fn finish(self, mut class: ClassBytes, is_negated: bool) -> ClassBytes {
        if self.ignores_case {
            class.case_fold_simple();
        }
        if is_negated {
            class.negate();
        }
        class
    }
}

fn bounds(kind: &RepetitionKind) -> (u32, Option<u32>) {
    match *kind {
        RepetitionKind::ZeroOrOne => (0, Some(1)),
        RepetitionKind::ZeroOrMore => (0, None),
        RepetitionKind::OneOrMore => (1, None),
        RepetitionKind::Range(RepetitionRange::Exactly(count)) => (count, Some(count)),
        RepetitionKind::Range(RepetitionRange::AtLeast(min)) => (min, None),
        RepetitionKind::Range(RepetitionRange::Bounded(min, max)) => (min, Some(max)),
    }
}

/// The ASCII part of a range.
fn range(first: char, last: char) -> ClassBytes {
    let bytes = || ClassBytesRange::new(first as u8, last.min('\x7f') as u8);
    ClassBytes::new(first.is_ascii().then(bytes))
}

fn named_class(kind: &ClassAsciiKind) -> ClassBytes {
    let holds = |byte: &u8| match kind {
        ClassAsciiKind::Alnum => byte.is_ascii_alphanumeric(),
        ClassAsciiKind::Alpha => byte.is_ascii_alphabetic(),
        ClassAsciiKind::Ascii => true,
        ClassAsciiKind::Blank => b" \t".contains(byte),
        ClassAsciiKind::Cntrl => byte.is_ascii_control(),
        ClassAsciiKind::Digit => byte.is_ascii_digit(),
        ClassAsciiKind::Graph => byte.is_ascii_graphic(),
        ClassAsciiKind::Lower => byte.is_ascii_lowercase(),
        ClassAsciiKind::Print => byte.is_ascii_graphic() || *byte == b' ',
        ClassAsciiKind::Punct => byte.is_ascii_punctuation(),
        ClassAsciiKind::Space => b" \t\n\x0b\x0c\r".contains(byte),
        ClassAsciiKind::Upper => byte.is_ascii_uppercase(),
        ClassAsciiKind::Word => byte.is_ascii_alphanumeric() || *byte == b'_',
        ClassAsciiKind::Xdigit => byte.is_ascii_hexdigit(),
    };
    ClassBytes::new((0..0x80).filter(holds).map(|byte| ClassBytesRange::new(byte, byte)))
}
