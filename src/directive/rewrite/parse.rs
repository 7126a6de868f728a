//! The syntax of a rule.

use std::sync::Arc;

use super::names::{MAX_TEXT, Matcher, Piece, Replacement, pieces};
use super::{Edit, OptionRule, Rewrite, Rule};
use crate::corefile::{Node, Problem, suggestion};
use crate::wire::{MAX_TTL, Name, NameRef, Rcode, Ttl};

const RULES: &[&str] = &["name", "type", "ttl", "rcode", "cname", "edns0"];
const KINDS: &str = "[exact|prefix|suffix|substring|regex]";

pub(super) fn rewrite(node: &Node) -> Result<Rewrite, Problem> {
    // Braces only spread one rule over several lines.
    let mut words = node.arguments();
    for line in node.children() {
        line.no_options()?;
        words.extend(line.words.iter().map(String::as_str));
    }
    let is =
        |index: usize, word: &str| words.get(index).is_some_and(|it| it.eq_ignore_ascii_case(word));
    let stops = !is(0, "continue");
    let [kind, rest @ ..] = &words[usize::from(!stops || is(0, "stop"))..] else {
        return Err(node.usage("[stop|continue] name|type|ttl|rcode|cname|edns0 ..."));
    };
    let rule = match (kind.to_ascii_lowercase().as_str(), rest) {
        ("name", _) => name_rule(node, rest)?,
        ("type", [from, to]) => Rule::Type {
            from: node.value(from, "a record type")?,
            to: node.value(to, "a record type")?,
        },
        ("type", _) => return Err(node.usage("type FROM TO")),
        ("ttl", [name @ .., ttl]) if matches!(name.len(), 1 | 2) => {
            Rule::Reply(matcher(node, name)?, Edit::Ttl(ttl_range(node, ttl)?))
        }
        ("ttl", _) => return Err(node.usage(&format!("ttl {KINDS} NAME SECONDS|MIN-MAX"))),
        ("rcode", [name @ .., from, to]) if matches!(name.len(), 1 | 2) => {
            let edit = Edit::Rcode { from: rcode(node, from)?, to: rcode(node, to)? };
            Rule::Reply(matcher(node, name)?, edit)
        }
        ("rcode", _) => return Err(node.usage(&format!("rcode {KINDS} NAME FROM TO"))),
        ("cname", [from @ .., to]) if matches!(from.len(), 1 | 2) => {
            // It counts as a match for every name, as in CoreDNS.
            Rule::Reply(Matcher::Prefix(String::new()), Edit::Alias(alias_rule(node, from, to)?))
        }
        ("cname", _) => return Err(node.usage(&format!("cname {KINDS} FROM TO"))),
        ("edns0", _) => Rule::Option(OptionRule::parse(node, rest)?),
        ("answer", _) => {
            return Err(
                node.error("`answer` must follow a `name` rule, on its line or within its braces")
            );
        }
        ("class", _) => {
            return Err(node.error(format!(
                "`{kind}` rules are not supported; there are {}",
                RULES.join(", ")
            )));
        }
        _ => {
            return Err(
                node.error(format!("`{kind}` is not a kind of rule{}", suggestion(kind, RULES)))
            );
        }
    };
    Ok(Rewrite { stops, rule })
}

/// The text in lower case and with a trailing dot. A whole name is escaped as the names of queries are.
fn normalized(text: &str) -> String {
    match Name::from_zone_text(text, NameRef::ROOT) {
        Ok(name) if !text.contains(['{', '@']) => name.view().fqdn(),
        _ => format!("{}.", text.strip_suffix('.').unwrap_or(text).to_lowercase()),
    }
}

/// `words` are a name, with or without a kind before it.
fn matcher(node: &Node, words: &[&str]) -> Result<Matcher, Problem> {
    let (kind, text) = if let [kind, text] = words { (*kind, *text) } else { ("exact", words[0]) };
    Ok(match kind.to_ascii_lowercase().as_str() {
        "exact" => {
            let name = Name::from_zone_text(text, NameRef::ROOT);
            name.map_err(|error| node.error(format!("`{text}` is not a name: {error}")))?;
            Matcher::Exact(normalized(text))
        }
        "prefix" => Matcher::Prefix(normalized(text)),
        "suffix" => Matcher::Suffix(normalized(text)),
        "substring" => Matcher::Substring(normalized(text)),
        "regex" => Matcher::Regex(node.pattern(text)?),
        _ => return Err(node.error(format!("`{kind}` is not one of {KINDS}"))),
    })
}

fn replacement(node: &Node, from: Matcher, to: &str) -> Result<Arc<Replacement>, Problem> {
    if to.len() > MAX_TEXT {
        return Err(node.error("the replacement is longer than any name"));
    }
    match &from {
        Matcher::Exact(_) => drop(matcher(node, &[to])?),
        Matcher::Regex(regex) => {
            let is_missing =
                |it: &Piece<'_>| matches!(it, Piece::Group(it) if *it >= regex.group_count());
            if let Some(Piece::Group(group)) = pieces(to).find(is_missing) {
                return Err(node.error(format!("`{regex}` has no group for `{{{group}}}`")));
            }
        }
        _ => {}
    }
    Ok(Arc::new(Replacement { from, to: normalized(to) }))
}

/// Parses a `cname` rule. Unlike in a `name` rule, a prefix or a substring may end within a label.
fn alias_rule(node: &Node, from: &[&str], to: &str) -> Result<Arc<Replacement>, Problem> {
    let mut rule = replacement(node, matcher(node, from)?, to)?;
    if let Replacement { from: Matcher::Prefix(text) | Matcher::Substring(text), to: new } =
        Arc::make_mut(&mut rule)
    {
        (*text, *new) = (from[1].to_lowercase(), to.to_lowercase());
    }
    Ok(rule)
}

fn name_rule(node: &Node, words: &[&str]) -> Result<Rule, Problem> {
    let usage = || {
        node.usage(&format!("name {KINDS} FROM TO [answer auto|name REGEX TO|value REGEX TO]..."))
    };
    let (from, to, mut rest) = match words {
        [_, to] | [_, to, "answer", ..] => (&words[..1], to, &words[2..]),
        [_, _, to, rest @ ..] => (&words[..2], to, rest),
        _ => return Err(usage()),
    };
    let question = replacement(node, matcher(node, from)?, to)?;
    let (mut is_automatic, mut answers) = (false, Vec::new());
    if rest.first().is_some_and(|first| *first != "answer") {
        return Err(usage());
    }
    while !rest.is_empty() {
        // After the first, the word `answer` may be left out.
        rest = match rest.strip_prefix(&["answer"]).unwrap_or(rest) {
            ["auto", rest @ ..] => {
                is_automatic = true;
                rest
            }
            [part @ ("name" | "value"), from, to, rest @ ..] => {
                let rule = replacement(node, Matcher::Regex(node.pattern(from)?), to)?;
                answers.push(if *part == "name" { Edit::Owners(rule) } else { Edit::Values(rule) });
                rest
            }
            _ => return Err(usage()),
        };
    }
    if is_automatic && answers.iter().any(|edit| matches!(edit, Edit::Owners(_))) {
        return Err(node.error("`answer auto` cannot go with `answer name`"));
    }
    is_automatic |= matches!(question.from, Matcher::Exact(_));
    Ok(Rule::Name { question, is_automatic, answers })
}

/// `SECONDS`, `MIN-MAX`, `MIN-` or `-MAX`.
fn ttl_range(node: &Node, text: &str) -> Result<Ttl, Problem> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let bound = |text: &str, default| match text {
        "" => Some(default),
        _ => text.parse().ok().map(|ttl: u32| ttl.min(MAX_TTL)),
    };
    match (bound(least, 0), bound(most, MAX_TTL)) {
        (Some(least), Some(most)) if least <= most && !matches!(text, "" | "-") => {
            Ok(Ttl::Between(least, most))
        }
        _ => Err(node.error(format!("`{text}` is not a TTL such as 30, 10-30, -30 or 10-"))),
    }
}

fn rcode(node: &Node, text: &str) -> Result<Rcode, Problem> {
    match text.parse() {
        Ok(code @ 0..=23) => Ok(Rcode(code)),
        _ => node.value(text, "a response code"),
    }
}
