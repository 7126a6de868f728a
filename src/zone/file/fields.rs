//! The fields of the record types that hickory-proto cannot read.

use std::net::{Ipv4Addr, Ipv6Addr};

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;

use super::words::{Word, spelled_name};
use crate::files::excerpt;
use crate::wire::unescape;

#[rustfmt::skip]
const ALGORITHMS: &[(&str, u16)] = &[
    ("RSAMD5", 1), ("DH", 2), ("DSA", 3), ("RSASHA1", 5), ("DSA-NSEC3-SHA1", 6),
    ("RSASHA1-NSEC3-SHA1", 7), ("RSASHA256", 8), ("RSASHA512", 10), ("ECC-GOST", 12),
    ("ECDSAP256SHA256", 13), ("ECDSAP384SHA384", 14), ("ED25519", 15), ("ED448", 16),
    ("INDIRECT", 252), ("PRIVATEDNS", 253), ("PRIVATEOID", 254),
];
#[rustfmt::skip]
const CERTIFICATE_TYPES: &[(&str, u16)] = &[
    ("PKIX", 1), ("SPKI", 2), ("PGP", 3), ("IPKIX", 4), ("ISPKI", 5), ("IPGP", 6), ("ACPKIX", 7),
    ("IACPKIX", 8), ("URI", 253), ("OID", 254),
];
const PROTOCOLS: &[(&str, u16)] = &[("tcp", 6), ("udp", 17)];
#[rustfmt::skip]
const SERVICES: &[(&str, u16)] = &[
    ("ftp", 21), ("ssh", 22), ("telnet", 23), ("smtp", 25), ("domain", 53), ("http", 80),
    ("ntp", 123), ("https", 443),
];

#[derive(Clone, Copy)]
pub(super) enum Field {
    U8,
    U16,
    U32,
    Algorithm,
    CertificateType,
    Protocol,
    Ipv4,
    Name,
    /// A character-string, with a length byte before it.
    String,
    /// A string without a length byte.
    Bytes,
    /// Hexadecimal numbers of so many bytes each.
    Groups {
        separator: char,
        count: usize,
        bytes: usize,
    },
    /// An IPSECKEY gateway, whose kind is in the second byte of the data (RFC 4025).
    Gateway,
    Strings,
    Hex,
    Base64,
    Location,
    Prefixes,
    Ports,
}

impl Field {
    pub fn takes_the_rest(&self) -> bool {
        use Field::*;
        matches!(self, Strings | Hex | Base64 | Location | Prefixes | Ports)
    }

    /// `data` is what the earlier fields have made.
    fn read_word(self, word: &Word, data: &[u8], origin: &[u8]) -> Result<Vec<u8>, String> {
        let text = &*word.text;
        let byte = |names| Some(vec![number(text, names)?.try_into().ok()?]);
        let (read, expected) = match (self, data.get(1)) {
            (Self::U8, _) => (byte(&[]), "a number up to 255"),
            (Self::U16, _) => {
                (number(text, &[]).map(|it| it.to_be_bytes().into()), "a number up to 65535")
            }
            (Self::U32, _) => {
                (text.parse().ok().map(|it: u32| it.to_be_bytes().into()), "a number")
            }
            (Self::Algorithm, _) => (byte(ALGORITHMS), "an algorithm"),
            (Self::Protocol, _) => (byte(PROTOCOLS), "tcp, udp or a number"),
            (Self::CertificateType, _) => (
                number(text, CERTIFICATE_TYPES).map(|it| it.to_be_bytes().into()),
                "a type of certificate",
            ),
            (Self::Ipv4, _) | (Self::Gateway, Some(1)) => {
                (text.parse().ok().map(|ip: Ipv4Addr| ip.octets().into()), "an IPv4 address")
            }
            (Self::Gateway, Some(2)) => {
                (text.parse().ok().map(|ip: Ipv6Addr| ip.octets().into()), "an IPv6 address")
            }
            (Self::Name, _) | (Self::Gateway, Some(3)) => return spelled_name(word, origin),
            (Self::Gateway, _) => ((text == ".").then(Vec::new), "`.`"),
            (Self::String, _) => {
                let bytes = bytes(word)?;
                let length = u8::try_from(bytes.len()).ok();
                (length.map(|it| [&[it][..], &bytes].concat()), "a string of up to 255 bytes")
            }
            (Self::Groups { separator, count, bytes }, _) => {
                let padded = text.split(separator).map(|it| format!("{it:0>0$}", 2 * bytes));
                let read =
                    hex_digits(&padded.collect::<String>()).filter(|it| it.len() == count * bytes);
                (
                    read.filter(|_| text.split(separator).count() == count),
                    "an identifier of this type",
                )
            }
            _ => return bytes(word),
        };
        read.ok_or_else(|| format!("`{}` is not {expected}", excerpt(text)))
    }

    fn read_rest(self, words: &[Word]) -> Result<Vec<u8>, String> {
        let texts = || words.iter().map(|word| &*word.text);
        let (read, expected) = match self {
            Self::Hex => (hex(words).filter(|it| !it.is_empty()), "pairs of hexadecimal digits"),
            Self::Base64 => (BASE64_STANDARD.decode(texts().collect::<String>()).ok(), "base64"),
            Self::Location => (location(texts()), "a place such as 52 22 23 N 4 53 32 E 2m"),
            Self::Prefixes => (
                texts().map(prefix).collect::<Option<Vec<_>>>().map(|it| it.concat()),
                "prefixes such as !1:192.0.2.0/24",
            ),
            Self::Ports => (ports(texts()), "the numbers of ports"),
            _ => return strings(words),
        };
        read.ok_or_else(|| format!("expected {expected}"))
    }
}

pub(super) fn parse(
    fields: &[Field],
    mut words: &[Word],
    origin: &[u8],
) -> Result<Vec<u8>, String> {
    let mut data = Vec::new();
    for field in fields {
        let read = match field.takes_the_rest() {
            true => field.read_rest(words),
            false => {
                field.read_word(words.split_off_first().ok_or("it ends early")?, &data, origin)
            }
        };
        data.extend(read?);
    }
    Ok(data)
}

fn number(text: &str, names: &[(&str, u16)]) -> Option<u16> {
    let named = names.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    named.map(|(_, number)| *number).or(text.parse().ok())
}

pub(super) fn bytes(word: &Word) -> Result<Vec<u8>, String> {
    if word.text.contains(char::REPLACEMENT_CHARACTER) {
        return Err("a byte is not UTF-8; write it as an escape such as `\\233`".into());
    }
    let bytes = unescape(&word.text).map(|byte| Some(byte?.value)).collect::<Option<_>>();
    bytes.ok_or_else(|| format!("`{}` has a bad escape", excerpt(&word.text)))
}

/// A string that is too long is split, as in CoreDNS.
fn strings(words: &[Word]) -> Result<Vec<u8>, String> {
    let mut data = Vec::new();
    for word in words {
        let bytes = bytes(word)?;
        data.extend(bytes.is_empty().then_some(0));
        for string in bytes.chunks(u8::MAX.into()) {
            data.push(string.len() as u8);
            data.extend(string);
        }
    }
    Ok(data)
}

/// NSAP has `0x` before the digits, and dots among them.
pub(super) fn hex(words: &[Word]) -> Option<Vec<u8>> {
    let text: String = words.iter().map(|word| &*word.text).collect();
    hex_digits(&text.strip_prefix("0x").map_or(text.clone(), |digits| digits.replace('.', "")))
}

fn hex_digits(text: &str) -> Option<Vec<u8>> {
    data_encoding::HEXLOWER_PERMISSIVE.decode(text.as_bytes()).ok()
}

/// RFC 1876 sections 2 and 3.
fn location<'a>(mut words: impl Iterator<Item = &'a str>) -> Option<Vec<u8>> {
    let mut angle = |sides: [&str; 2], most_degrees: f64| {
        let mut thousandths = 0.0;
        for unit in [Some(3.6e6), Some(6e4), Some(1e3), None] {
            let word = words.next()?;
            if let Some(side) = sides.iter().position(|side| side.eq_ignore_ascii_case(word)) {
                let angle = f64::round(thousandths) * [1.0, -1.0][side] + 2f64.powi(31);
                return (thousandths <= most_degrees * 3.6e6).then_some(angle as u32);
            }
            thousandths += unit? * word.parse::<f64>().ok().filter(|part| *part >= 0.0)?;
        }
        None
    };
    let [latitude, longitude] = [angle(["N", "S"], 90.0)?, angle(["E", "W"], 180.0)?];
    let centimetres = |word: &str| {
        let metres: f64 = word.trim_end_matches(['m', 'M']).parse().ok()?;
        metres.is_finite().then_some((metres * 100.0).round() as i64)
    };
    let altitude = u32::try_from(centimetres(words.next()?)?.checked_add(10_000_000)?).ok()?;
    let mut data = vec![0];
    // The size and the two precisions, each as one digit and a power of ten.
    for default in ["1", "10000", "10"] {
        let value = centimetres(words.next().unwrap_or(default));
        let value = value.filter(|value| (0..=9_000_000_000).contains(value))?;
        let power = value.checked_ilog10().unwrap_or(0);
        data.push((((value / 10_i64.pow(power)) as u8) << 4) | power as u8);
    }
    data.extend([latitude, longitude, altitude].map(u32::to_be_bytes).as_flattened());
    words.next().is_none().then_some(data)
}

/// RFC 3123 sections 4 and 5.
fn prefix(text: &str) -> Option<Vec<u8>> {
    let negation = if text.starts_with('!') { 0x80 } else { 0 };
    let (family, network) = text.strip_prefix('!').unwrap_or(text).split_once(':')?;
    let (family, length, mut address) = match (family, network.parse().ok()?) {
        ("1", IpNet::V4(network)) => (1, network.prefix_len(), network.addr().octets().to_vec()),
        ("2", IpNet::V6(network)) => (2, network.prefix_len(), network.addr().octets().to_vec()),
        _ => return None,
    };
    while address.pop_if(|last| *last == 0).is_some() {}
    Some([&[0, family, length, negation | address.len() as u8][..], &address].concat())
}

/// RFC 1035 section 3.4.2.
fn ports<'a>(words: impl Iterator<Item = &'a str>) -> Option<Vec<u8>> {
    let mut bits = Vec::new();
    for word in words {
        let port = usize::from(number(word, SERVICES)?);
        bits.resize(bits.len().max(port / 8 + 1), 0);
        bits[port / 8] |= 0x80 >> (port % 8);
    }
    Some(bits)
}
