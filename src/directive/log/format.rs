//! The format of a query's line.

use crate::corefile::{Node, Problems, suggestion};

pub(super) const COMMON: &str = r#"{remote}:{port} - {>id} "{type} {class} {name} {proto} {size} {>do} {>bufsize}" {rcode} {>rflags} {rsize} {duration}"#;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum LogPart {
    Text(String),
    Field(LogField),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum LogField {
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
    Upstream,
}

impl LogField {
    pub const PLACEHOLDERS: [(&str, Self); 17] = [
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
        ("{/forward/upstream}", Self::Upstream),
    ];
}

/// Braces around anything but a placeholder's kind of word are text, so that a format can be JSON.
pub(super) fn parse(node: &Node, format: &str, problems: &mut Problems) -> Vec<LogPart> {
    let format =
        format.replace("{combined}", r#"{common} "{>opcode}""#).replace("{common}", COMMON);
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
            problems.add(
                node.at
                    .warning(format!("`{last}` prints `-`, since it is not a placeholder{hint}")),
            );
            parts.push(LogPart::Text(format!("{text}-")));
            continue;
        };
        parts.extend([LogPart::Text(text.to_owned()), LogPart::Field(*field)]);
    }
    parts
}
