//! Domain names in their canonical form: uncompressed wire format, in lower case.

use std::borrow::Borrow;
use std::fmt::{self, Write};
use std::net::IpAddr;
use std::str::FromStr;

use idna::uts46::{AsciiDenyList, DnsLength, Hyphens, Uts46};

use super::escapes::{TextByte, is_plain, unescape, write_escaped};

/// RFC 1035 section 2.3.4.
pub const MAX_NAME: usize = 255;
pub const MAX_LABEL: usize = 63;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("it is empty or has an empty label")]
    EmptyLabel,
    #[error("a label has {0} bytes, and the limit is {MAX_LABEL}")]
    LongLabel(usize),
    #[error("it is longer than {MAX_NAME} bytes")]
    TooLong,
    #[error("{0:?} cannot stand in a name")]
    Character(char),
    #[error("`*` can only be the whole first label")]
    Wildcard,
    #[error("it is not a valid international name")]
    International,
    #[error("it has a bad escape")]
    Escape,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(Box<[u8]>);

/// A borrowed [`Name`], which costs no allocation.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NameRef<'a>(&'a [u8]);

impl Name {
    pub fn root() -> Self {
        NameRef::ROOT.to_name()
    }

    /// The name under `in-addr.arpa` or `ip6.arpa` that holds this address's PTR records.
    pub fn reverse(address: IpAddr) -> Self {
        let mut wire = Vec::with_capacity(74);
        match address {
            IpAddr::V4(address) => {
                for octet in address.octets().into_iter().rev() {
                    let digits =
                        [octet / 100, octet / 10 % 10, octet % 10].map(|digit| b'0' + digit);
                    let length = octet.checked_ilog10().unwrap_or(0) as usize + 1;
                    wire.push(length as u8);
                    wire.extend(&digits[3 - length..]);
                }
                wire.extend(NameRef::IN_ADDR_ARPA.0);
            }
            IpAddr::V6(address) => {
                let hex = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
                for octet in address.octets().into_iter().rev() {
                    wire.extend([1, hex(octet & 0xf), 1, hex(octet >> 4)]);
                }
                wire.extend(NameRef::IP6_ARPA.0);
            }
        }
        Self(wire.into())
    }

    pub fn view(&self) -> NameRef<'_> {
        NameRef(&self.0)
    }

    /// Like [`FromStr`], but also accepts the escapes that `Display` writes.
    pub fn from_escaped(text: &str) -> Result<Self, NameError> {
        if text.contains(['\\', '*']) {
            Self::from_zone_text(text, NameRef::ROOT)
        } else {
            text.parse()
        }
    }

    /// Reads a name of a zone file: any byte may be escaped, and without a last dot it lies under `origin`.
    pub fn from_zone_text(text: &str, origin: NameRef<'_>) -> Result<Self, NameError> {
        let mut wire = Self::spelled(text, origin.0)?;
        wire.make_ascii_lowercase();
        Ok(Self(wire.into()))
    }

    /// Like [`Self::from_zone_text`], but returns wire format and keeps the letter case. `origin` is in wire format
    /// too.
    pub fn spelled(text: &str, origin: &[u8]) -> Result<Vec<u8>, NameError> {
        let mut wire = Vec::with_capacity(text.len().min(MAX_NAME) + 1 + origin.len());
        let mut origin = origin;
        match text {
            "" => return Err(NameError::EmptyLabel),
            "@" => {}
            "." => origin = NameRef::ROOT.0,
            // With an escape, the bytes are meant as they are, and not as punycode.
            _ if !text.is_ascii() && !text.contains('\\') => {
                wire.extend(text.parse::<Self>()?.0.split_last().map_or(&[][..], |it| it.1));
                origin = if text.ends_with('.') { NameRef::ROOT.0 } else { origin };
            }
            _ if text.len() <= MAX_NAME && !text.contains('\\') => {
                let relative = text.strip_suffix('.').inspect(|_| origin = NameRef::ROOT.0);
                for label in relative.unwrap_or(text).as_bytes().split(|&byte| byte == b'.') {
                    wire.push(label_length(label.len())?);
                    wire.extend_from_slice(label);
                }
            }
            _ => {
                let bytes = unescape(text).take(MAX_NAME + 1).collect::<Option<Vec<_>>>();
                let mut bytes = bytes.ok_or(NameError::Escape)?;
                if bytes.len() > MAX_NAME {
                    return Err(NameError::TooLong);
                }
                let is_dot = |byte: &TextByte| byte.value == b'.' && !byte.was_escaped;
                if bytes.pop_if(|last| is_dot(last)).is_some() {
                    origin = NameRef::ROOT.0;
                }
                for label in bytes.split(is_dot) {
                    wire.push(label_length(label.len())?);
                    wire.extend(label.iter().map(|byte| byte.value));
                }
            }
        }
        wire.extend(origin);
        if wire.len() > MAX_NAME { Err(NameError::TooLong) } else { Ok(wire) }
    }

    /// `wire` must be a well-formed name without pointers, in any letter case.
    pub fn from_wire(wire: &[u8]) -> Self {
        // A length byte is below `A`, so lower-casing leaves it alone.
        Self(wire.to_ascii_lowercase().into())
    }

    /// This name's labels followed by those of `suffix`.
    pub fn under(&self, suffix: NameRef<'_>) -> Result<Self, NameError> {
        Self::checked([&self.0[..self.0.len() - 1], suffix.0].concat())
    }

    fn checked(wire: Vec<u8>) -> Result<Self, NameError> {
        if wire.len() > MAX_NAME { Err(NameError::TooLong) } else { Ok(Self(wire.into())) }
    }

    fn from_ascii(text: &str) -> Result<Self, NameError> {
        if text == "." {
            return Ok(Self::root());
        }
        let text = text.strip_suffix('.').unwrap_or(text);
        let mut wire = Vec::with_capacity(text.len() + 2);
        for label in text.as_bytes().split(|&byte| byte == b'.') {
            let is_wildcard = wire.is_empty() && label == b"*";
            match label.iter().find(|&&byte| !is_plain(byte)) {
                Some(b'*') if is_wildcard => {}
                Some(b'*') => return Err(NameError::Wildcard),
                Some(&byte) => return Err(NameError::Character(byte.into())),
                None => {}
            }
            wire.push(label_length(label.len())?);
            wire.extend(label.iter().map(u8::to_ascii_lowercase));
        }
        wire.push(0);
        Self::checked(wire)
    }
}

fn label_length(length: usize) -> Result<u8, NameError> {
    match length {
        0 => Err(NameError::EmptyLabel),
        1..=MAX_LABEL => Ok(length as u8),
        _ => Err(NameError::LongLabel(length)),
    }
}

impl Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// Reads a name as people write it: any case, an optional trailing dot, Unicode as punycode.
impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        if text.is_ascii() {
            return Self::from_ascii(text);
        }
        let ascii = Uts46::new()
            .to_ascii(text.as_bytes(), AsciiDenyList::EMPTY, Hyphens::Allow, DnsLength::Ignore)
            .map_err(|_| NameError::International)?;
        Self::from_ascii(&ascii)
    }
}

impl<'a> NameRef<'a> {
    pub const ROOT: NameRef<'static> = NameRef(&[0]);
    pub const IN_ADDR_ARPA: NameRef<'static> = NameRef(b"\x07in-addr\x04arpa\0");
    pub const IP6_ARPA: NameRef<'static> = NameRef(b"\x03ip6\x04arpa\0");

    /// `wire` must have come from [`Self::wire`] or from a checked, lower-cased question.
    pub fn from_canonical(wire: &'a [u8]) -> Self {
        Self(wire)
    }

    pub fn wire(self) -> &'a [u8] {
        self.0
    }

    pub fn to_name(self) -> Name {
        Name(self.0.into())
    }

    pub fn is_root(self) -> bool {
        self.0.len() == 1
    }

    pub fn is_wildcard(self) -> bool {
        self.0.starts_with(b"\x01*")
    }

    /// `*` below this name, unless that is too long.
    pub fn wildcard(self, buffer: &mut [u8; MAX_NAME]) -> Option<NameRef<'_>> {
        let wire = buffer.get_mut(..2 + self.0.len())?;
        wire[..2].copy_from_slice(b"\x01*");
        wire[2..].copy_from_slice(self.0);
        Some(NameRef(wire))
    }

    pub fn is_reverse(self) -> bool {
        self.is_within(Self::IN_ADDR_ARPA) || self.is_within(Self::IP6_ARPA)
    }

    pub fn parent(self) -> Option<Self> {
        (!self.is_root()).then(|| Self(&self.0[usize::from(self.0[0]) + 1..]))
    }

    /// This name, its parent, and so on up to the root.
    pub fn ancestry(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |name| name.parent())
    }

    pub fn labels(self) -> impl Iterator<Item = &'a [u8]> {
        let named = self.ancestry().filter(|name| !name.is_root());
        named.map(|name| &name.0[1..=usize::from(name.0[0])])
    }

    /// Whether this is `zone` or lies below it.
    pub fn is_within(self, zone: NameRef<'_>) -> bool {
        zone.is_root()
            || self
                .ancestry()
                .find(|name| name.0.len() <= zone.0.len())
                .is_some_and(|name| name.0 == zone.0)
    }

    /// What follows the labels of `prefix`, if this name begins with them and goes on.
    pub fn strip_prefix(self, prefix: NameRef<'_>) -> Option<Self> {
        let rest = self.0.strip_prefix(&prefix.0[..prefix.0.len() - 1])?;
        Some(Self(rest)).filter(|rest| !rest.is_root())
    }

    /// The name with its trailing dot, as CoreDNS writes it in logs and labels.
    pub fn fqdn(self) -> String {
        let mut text = String::with_capacity(self.0.len());
        for label in self.labels() {
            // Writing to a string cannot fail.
            let _ = write_escaped(label, &mut text);
            text.push('.');
        }
        if text.is_empty() { ".".into() } else { text }
    }
}

/// No trailing dot. Odd bytes are escaped as `\DDD` (RFC 1035 section 5.1), so the text is safe anywhere.
impl fmt::Display for NameRef<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_root() {
            return out.write_char('.');
        }
        for (index, label) in self.labels().enumerate() {
            if index > 0 {
                out.write_char('.')?;
            }
            write_escaped(label, out)?;
        }
        Ok(())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(out)
    }
}

impl fmt::Debug for NameRef<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{self}")
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{self}")
    }
}

impl serde::Serialize for Name {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Name {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Self::from_escaped(&text)
            .map_err(|error| serde::de::Error::custom(format!("{text:?} is not a name: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Name {
        text.parse().unwrap()
    }

    #[test]
    fn spellings_of_one_name_are_equal() {
        assert_eq!(name("API.Internal."), name("api.internal"));
        assert_eq!(name("Bücher.k8s.local"), name("xn--bcher-kva.k8s.local"));
    }

    #[test]
    fn bad_names_give_their_cause() {
        for (text, error) in [
            ("", NameError::EmptyLabel),
            ("a..b", NameError::EmptyLabel),
            (&"a".repeat(64), NameError::LongLabel(64)),
            (&"a.".repeat(128), NameError::TooLong),
            ("a,b", NameError::Character(',')),
            ("a.*.b", NameError::Wildcard),
            ("b\u{fffd}cher", NameError::International),
        ] {
            assert_eq!(text.parse::<Name>(), Err(error), "{text}");
        }
    }

    #[test]
    fn zones_and_prefixes_match_whole_labels() {
        let zone = name("k8s.local");
        assert!(name("a.k8s.local").view().is_within(zone.view()));
        assert!(!name("notk8s.local").view().is_within(zone.view()));
        // The label's bytes spell the zone's wire form.
        assert!(!NameRef(b"\x05a\x03k8s\x05local\0").is_within(zone.view()));
        let prefix = name("api.internal");
        assert_eq!(
            name("api.internal.k8s.local").view().strip_prefix(prefix.view()),
            Some(zone.view())
        );
        assert_eq!(name("api.internals.x").view().strip_prefix(prefix.view()), None);
        assert_eq!(prefix.view().strip_prefix(prefix.view()), None);
    }

    #[test]
    fn reverse_names_agree_with_hickory() {
        for address in ["192.0.2.10", "0.9.99.255", "2001:db8::1f"] {
            let address: IpAddr = address.parse().unwrap();
            assert_eq!(
                Name::reverse(address).view().fqdn(),
                hickory_proto::rr::Name::from(address).to_ascii()
            );
        }
    }

    #[test]
    fn odd_bytes_are_escaped() {
        assert_eq!(NameRef(b"\x04a\n\".\x01b\0").to_string(), "a\\010\\034\\046.b");
    }
}
