//! The escapes of zone-file text, such as `\DDD` (RFC 1035 section 5.1).

use std::fmt;

/// Host-name characters, plus `_` for service labels and `/` for classless reverse zones (RFC 2317).
pub(super) fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'/')
}

/// Writes odd bytes as `\DDD`, so that the text is safe anywhere.
pub(super) fn write_escaped(bytes: &[u8], out: &mut impl fmt::Write) -> fmt::Result {
    if bytes.iter().all(|&byte| is_plain(byte)) {
        return out.write_str(str::from_utf8(bytes).expect("plain bytes are ASCII"));
    }
    bytes.iter().try_for_each(|&byte| match is_plain(byte) || byte == b'*' {
        true => out.write_char(byte.into()),
        false => write!(out, "\\{byte:03}"),
    })
}

pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    // Writing to a string cannot fail.
    let _ = write_escaped(bytes, &mut text);
    text
}

pub struct TextByte {
    pub value: u8,
    pub was_escaped: bool,
}

/// The bytes that `text` stands for. `None` is an escape that is cut short, or above 255.
pub fn unescape(text: &str) -> impl Iterator<Item = Option<TextByte>> {
    let mut rest = text.as_bytes();
    std::iter::from_fn(move || {
        let (value, length) = match *rest {
            [] => return None,
            [b'\\', b'0'..=b'9', ..] => {
                let digits = rest.get(1..4).and_then(|digits| str::from_utf8(digits).ok());
                (digits.and_then(|digits| digits.parse().ok()), 4)
            }
            [b'\\', ..] => (rest.get(1).copied(), 2),
            [byte, ..] => (Some(byte), 1),
        };
        rest = rest.get(length..).unwrap_or_default();
        Some(value.map(|value| TextByte { value, was_escaped: length > 1 }))
    })
}

/// Whether every escape in `text` is whole.
pub fn is_escaped_text(text: &str) -> bool {
    !text.contains('\\') || unescape(text).all(|byte| byte.is_some())
}
