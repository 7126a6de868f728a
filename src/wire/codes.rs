//! The numbers in a message: flags, response codes and record types.

use std::fmt;
use std::ops::{BitAnd, BitOr};
use std::str::FromStr;

/// The header's second word (RFC 1035 section 4.1.1).
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flags(pub u16);

impl Flags {
    pub const NONE: Self = Self(0);
    pub const QR: Self = Self(0x8000);
    pub const OPCODE: Self = Self(0x7800);
    pub const AA: Self = Self(0x0400);
    pub const TC: Self = Self(0x0200);
    pub const RD: Self = Self(0x0100);
    pub const RA: Self = Self(0x0080);
    pub const AD: Self = Self(0x0020);
    pub const CD: Self = Self(0x0010);

    pub fn has(self, any_of: Self) -> bool {
        self.0 & any_of.0 != 0
    }

    pub fn without(self, flags: Self) -> Self {
        Self(self.0 & !flags.0)
    }
}

impl BitOr for Flags {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Flags {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// As CoreDNS logs them: `qr,aa,rd`.
impl fmt::Display for Flags {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = [Self::QR, Self::AA, Self::TC, Self::RD, Self::RA, Self::AD, Self::CD];
        let names = flags.into_iter().zip(["qr", "aa", "tc", "rd", "ra", "ad", "cd"]);
        let set: Vec<_> = names.filter(|(flag, _)| self.has(*flag)).map(|(_, name)| name).collect();
        out.write_str(&set.join(","))
    }
}

/// A response code of 12 bits: four from the header and eight from EDNS.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rcode(pub u16);

impl Rcode {
    pub const NOERROR: Self = Self(0);
    pub const FORMERR: Self = Self(1);
    pub const SERVFAIL: Self = Self(2);
    pub const NXDOMAIN: Self = Self(3);
    pub const NOTIMP: Self = Self(4);
    pub const REFUSED: Self = Self(5);

    const NAMES: [&str; 11] = [
        "NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED", "YXDOMAIN", "YXRRSET",
        "NXRRSET", "NOTAUTH", "NOTZONE",
    ];
    /// How many values [`Self::bucket`] has.
    pub const BUCKETS: usize = Self::NAMES.len() + 1;

    /// A small index, the same for all unusual codes, so that metric labels stay few.
    pub fn bucket(self) -> usize {
        usize::from(self.0).min(Self::NAMES.len())
    }

    pub fn bucket_name(bucket: usize) -> &'static str {
        Self::NAMES.get(bucket).unwrap_or(&"other")
    }

    /// The name's records, or proof of their absence, as opposed to an error.
    pub fn is_conclusive(self) -> bool {
        matches!(self, Self::NOERROR | Self::NXDOMAIN)
    }
}

impl fmt::Display for Rcode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.get(usize::from(self.0)) {
            Some(name) => out.write_str(name),
            None => write!(out, "RCODE{}", self.0),
        }
    }
}

impl FromStr for Rcode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let code = Self::NAMES.iter().position(|name| name.eq_ignore_ascii_case(text));
        code.map(|code| Self(code as u16)).ok_or("expected a name such as SERVFAIL or NXDOMAIN")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecordType(pub u16);

impl RecordType {
    pub const A: Self = Self(1);
    pub const NS: Self = Self(2);
    pub const SOA: Self = Self(6);
    pub const PTR: Self = Self(12);
    pub const HINFO: Self = Self(13);
    pub const AAAA: Self = Self(28);
    pub const OPT: Self = Self(41);
    pub const DS: Self = Self(43);
    pub const IXFR: Self = Self(251);
    pub const AXFR: Self = Self(252);
    pub const ANY: Self = Self(255);
}

/// The mnemonic, or `TYPE123` (RFC 3597 section 5).
impl fmt::Display for RecordType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match hickory_proto::rr::RecordType::from(self.0) {
            hickory_proto::rr::RecordType::Unknown(code) => write!(out, "TYPE{code}"),
            known => write!(out, "{known}"),
        }
    }
}

impl FromStr for RecordType {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_uppercase();
        // hickory's own parser asserts on odd text and lacks some of the names that it prints.
        let code = match text.strip_prefix("TYPE") {
            Some(number) => number.parse().ok().map(Self),
            None => (1..=257).map(Self).find(|code| code.to_string() == text),
        };
        code.ok_or("expected a type such as A, AAAA or TYPE65")
    }
}
