//! `$GENERATE`, as BIND has it: one line that stands for a record for each number of a range.

use super::words::{Word, entries};

const USAGE: &str = "expected `$GENERATE START-STOP[/STEP] NAME [TTL] TYPE DATA`";
/// As in CoreDNS.
const MAX_COUNT: usize = 65_536;
const MAX_TEMPLATE: usize = 4096;
const MAX_WIDTH: usize = 255;

pub(super) fn numbers(range: &Word) -> Result<impl Iterator<Item = u32> + use<>, String> {
    let parse = || {
        let (ends, step) = range.text.split_once('/').unwrap_or((&range.text, "1"));
        let (start, stop) = ends.split_once('-')?;
        let step = step.parse().ok().filter(|step| *step > 0)?;
        Some((start.parse::<u32>().ok()?..=stop.parse().ok()?).step_by(step))
    };
    let numbers = parse().ok_or(USAGE)?;
    match numbers.size_hint().0 {
        0 => Err(USAGE.into()),
        1..=MAX_COUNT => Ok(numbers),
        _ => Err(format!("one `$GENERATE` may make {MAX_COUNT} records at most")),
    }
}

/// The words of the record for `number`.
pub(super) fn record(template: &[Word], number: u32) -> Result<Vec<Word>, String> {
    if template.iter().map(|word| word.text.len() + 1).sum::<usize>() > MAX_TEMPLATE {
        return Err(format!("the record of a `$GENERATE` may have {MAX_TEMPLATE} bytes at most"));
    }
    let fill = |word: &Word| Ok(Word { text: fill(&word.text, number)?, ..*word });
    let mut words = template.iter().map(fill).collect::<Result<Vec<_>, String>>()?;
    let is_text = |word: &Word| ["TXT", "SPF"].iter().any(|it| word.text.eq_ignore_ascii_case(it));
    match &words[..] {
        [] | [_] | [_, _] => return Err(USAGE.into()),
        // Data of several words may stand in one pair of quotes, as in `MX "0 mail$"`.
        [_, header @ .., data]
            if data.is_quoted && !header.iter().any(|it| it.is_quoted || is_text(it)) =>
        {
            let inner = entries(&data.text).next().ok_or(USAGE)?.words?;
            words.splice(words.len() - 1.., inner);
        }
        _ => {}
    }
    Ok(words)
}

fn fill(template: &str, number: u32) -> Result<String, String> {
    let (mut text, mut rest) = (String::new(), template);
    while let Some(at) = rest.find(['\\', '$']) {
        text += &rest[..at];
        rest = &rest[at..];
        let taken = if rest.starts_with("$$") {
            text += "\\$";
            2
        } else if let Some(after) = rest.strip_prefix("${") {
            let modifiers = after.split_once('}').map(|(inside, _)| inside);
            let value = modifiers.and_then(|it| formatted(it, number));
            text += &value
                .ok_or("expected `${OFFSET[,WIDTH[,d|o|x|X|n|N]]}`, with a sum of 0 or more")?;
            modifiers.map_or(0, str::len) + 3
        } else if rest.starts_with('$') {
            text += &number.to_string();
            1
        } else {
            let escape = rest.ceil_char_boundary(2);
            text += &rest[..escape];
            escape
        };
        rest = &rest[taken..];
    }
    Ok(text + rest)
}

fn formatted(modifiers: &str, number: u32) -> Option<String> {
    let mut parts = modifiers.splitn(3, ',');
    let value = number.checked_add_signed(parts.next()?.parse().ok()?)?;
    let width = parts.next().unwrap_or("0").parse().ok().filter(|width| *width <= MAX_WIDTH)?;
    // Labels of one digit, the lowest first. The dots count toward the width.
    let nibbles = |digits: String| {
        let text: String = digits.chars().rev().flat_map(|digit| [digit, '.']).collect();
        format!("{text}{}", "0.".repeat(width))[..width.max(text.len() - 1)].to_owned()
    };
    Some(match parts.next().unwrap_or("d") {
        "d" => format!("{value:0width$}"),
        "o" => format!("{value:0width$o}"),
        "x" => format!("{value:0width$x}"),
        "X" => format!("{value:0width$X}"),
        "n" => nibbles(format!("{value:x}")),
        "N" => nibbles(format!("{value:X}")),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_modifier_gives_what_bind_gives() {
        for (template, expected) in [
            ("h$-$", "h26-26"),
            (r"a\$b$$", r"a\$b\$"),
            ("${-20}", "6"),
            ("${0,4}", "0026"),
            ("${0,3,o}${1,0,x}${1,3,X}", "0321b01B"),
            ("${0,0,n}", "a.1"),
            ("${0,7,N}", "A.1.0.0"),
        ] {
            assert_eq!(fill(template, 26).as_deref(), Ok(expected));
        }
        for template in ["${-27}", "${0,256}", "${0,1,z}", "${", "${}"] {
            assert!(fill(template, 26).is_err(), "{template}");
        }
    }
}
