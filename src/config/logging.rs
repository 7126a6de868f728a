//! The `log` and `errors` directives.

use std::time::Duration;

use tracing::Level;

use super::problem::suggestion;
use super::syntax::Node;
use super::{Problem, Problems, Zones};

const COMMON: &str = r#"{remote}:{port} - {>id} "{type} {class} {name} {proto} {size} {>do} {>bufsize}" {rcode} {>rflags} {rsize} {duration}"#;

#[derive(Debug, Clone, PartialEq)]
pub struct QueryLog {
    pub names: Zones,
    /// Empty for all.
    pub classes: Vec<LogClass>,
    pub format: Vec<LogPart>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogClass {
    Success,
    Denial,
    Error,
}

#[derive(Debug, Clone, PartialEq)]
pub enum LogPart {
    Text(String),
    Field(LogField),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogField {
    Remote,
    Port,
    Local,
    Id,
    Opcode,
    Type,
    Class,
    Name,
    Protocol,
    Size,
    DnssecOk,
    Bufsize,
    Rcode,
    ReplyFlags,
    ReplySize,
    Duration,
}

impl LogField {
    pub const PLACEHOLDERS: [(&str, Self); 16] = [
        ("{remote}", Self::Remote),
        ("{port}", Self::Port),
        ("{local}", Self::Local),
        ("{>id}", Self::Id),
        ("{>opcode}", Self::Opcode),
        ("{type}", Self::Type),
        ("{class}", Self::Class),
        ("{name}", Self::Name),
        ("{proto}", Self::Protocol),
        ("{size}", Self::Size),
        ("{>do}", Self::DnssecOk),
        ("{>bufsize}", Self::Bufsize),
        ("{rcode}", Self::Rcode),
        ("{>rflags}", Self::ReplyFlags),
        ("{rsize}", Self::ReplySize),
        ("{duration}", Self::Duration),
    ];
}

impl QueryLog {
    pub(super) fn parse(node: &Node, problems: &mut Problems) -> Result<Self, Problem> {
        let mut classes = Vec::new();
        node.each_option(problems, |option| {
            const USAGE: &str = "all|success|denial|error...";
            if option.name() != "class" {
                return Err(node.unknown_option(option, &["class"]));
            }
            for word in option.at_least_one(USAGE)? {
                classes.extend_from_slice(match word {
                    "all" => &[LogClass::Success, LogClass::Denial, LogClass::Error],
                    "success" => &[LogClass::Success],
                    "denial" => &[LogClass::Denial],
                    "error" => &[LogClass::Error],
                    _ => return Err(option.usage(USAGE)),
                });
            }
            Ok(())
        });
        let mut names = node.arguments();
        let format = names.pop_if(|last| last.contains('{')).unwrap_or(COMMON);
        let format =
            format.replace("{combined}", r#"{common} "{>opcode}""#).replace("{common}", COMMON);
        Ok(Self {
            names: Zones::parse(node, &names, &Zones::everything())?,
            classes,
            format: parts(node, &format)?,
        })
    }
}

/// Braces around anything but a placeholder's kind of word are text, so that a format can be JSON.
fn parts(node: &Node, format: &str) -> Result<Vec<LogPart>, Problem> {
    let mut parts = Vec::new();
    for piece in format.split_inclusive('}') {
        let (text, last) = piece.split_at(piece.rfind('{').unwrap_or(piece.len()));
        let inside =
            last.strip_prefix('{').and_then(|last| last.strip_suffix('}')).unwrap_or_default();
        if inside.is_empty()
            || !inside.chars().all(|c| c.is_ascii_alphanumeric() || ">/_-".contains(c))
        {
            parts.push(LogPart::Text(piece.to_owned()));
            continue;
        }
        let Some((_, field)) =
            LogField::PLACEHOLDERS.iter().find(|(placeholder, _)| *placeholder == last)
        else {
            let hint =
                suggestion(last, &LogField::PLACEHOLDERS.map(|(placeholder, _)| placeholder));
            return Err(node.error(format!("`{last}` is not a placeholder{hint}")));
        };
        parts.extend([LogPart::Text(text.to_owned()), LogPart::Field(*field)]);
    }
    Ok(parts)
}

#[derive(Debug, Clone, PartialEq)]
pub struct Errors {
    pub consolidate: Vec<Consolidate>,
}

#[derive(Debug, Clone)]
pub struct Consolidate {
    pub period: Duration,
    pub pattern: regex_lite::Regex,
    pub level: Level,
}

impl PartialEq for Consolidate {
    fn eq(&self, other: &Self) -> bool {
        (self.period, self.pattern.as_str(), self.level)
            == (other.period, other.pattern.as_str(), other.level)
    }
}

impl Errors {
    pub(super) fn parse(node: &Node, problems: &mut Problems) -> Result<Self, Problem> {
        let mut consolidate = Vec::new();
        node.each_option(problems, |option| {
            let (period, pattern, level) = match (option.name(), &option.arguments()[..]) {
                ("consolidate", &[period, pattern] | &[period, pattern, "error"]) => {
                    (period, pattern, Level::ERROR)
                }
                ("consolidate", &[period, pattern, "warning"]) => (period, pattern, Level::WARN),
                ("consolidate", &[period, pattern, "info"]) => (period, pattern, Level::INFO),
                ("consolidate", &[period, pattern, "debug"]) => (period, pattern, Level::DEBUG),
                ("consolidate", _) => {
                    return Err(option.usage("DURATION REGEXP [error|warning|info|debug]"));
                }
                _ => return Err(node.unknown_option(option, &["consolidate"])),
            };
            let pattern = option.value(pattern, "a regular expression")?;
            consolidate.push(Consolidate {
                period: option.positive_duration(period)?,
                pattern,
                level,
            });
            Ok(())
        });
        node.flag()?;
        Ok(Self { consolidate })
    }
}
