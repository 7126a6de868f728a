//! The numbers in a message: flags, response codes, classes and record types.

use std::collections::HashMap;
use std::fmt;
use std::ops::{BitAnd, BitOr};
use std::str::FromStr;
use std::sync::LazyLock;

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
        let mut set = names.filter(|(flag, _)| self.has(*flag)).map(|(_, name)| name);
        out.write_str(set.next().unwrap_or_default())?;
        set.try_for_each(|name| out.write_str(",").and_then(|()| out.write_str(name)))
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
    pub const YXDOMAIN: Self = Self(6);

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

    /// Whether it is NOERROR or NXDOMAIN, which answer the question, as opposed to an error.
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
        let extended = [
            "BADSIG",
            "BADKEY",
            "BADTIME",
            "BADMODE",
            "BADNAME",
            "BADALG",
            "BADTRUNC",
            "BADCOOKIE",
        ];
        let others = [(4, "NOTIMPL"), (11, "DSOTYPENI"), (16, "BADVERS")];
        let mut names = (0..).zip(Self::NAMES).chain((16..).zip(extended)).chain(others);
        let found = names.find(|(_, name)| name.eq_ignore_ascii_case(text));
        found.map(|(code, _)| Self(code)).ok_or("expected a name such as SERVFAIL or NXDOMAIN")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class(pub u16);

impl Class {
    pub const IN: Self = Self(1);
    pub const CH: Self = Self(3);
    pub const ANY: Self = Self(255);

    const NAMES: [(&str, u16); 6] =
        [("IN", 1), ("CS", 2), ("CH", 3), ("HS", 4), ("NONE", 254), ("ANY", 255)];

    pub fn is_named(self) -> bool {
        Self::NAMES.iter().any(|(_, code)| *code == self.0)
    }
}

/// The mnemonic, or `CLASS123` (RFC 3597 section 5).
impl fmt::Display for Class {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.iter().find(|(_, code)| *code == self.0) {
            Some((name, _)) => out.write_str(name),
            None => write!(out, "CLASS{}", self.0),
        }
    }
}

impl FromStr for Class {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        let numbered = || {
            text.get(..5)
                .filter(|it| it.eq_ignore_ascii_case("CLASS"))
                .and_then(|_| text[5..].parse().ok())
        };
        found.map(|(_, code)| *code).or_else(numbered).map(Self).ok_or("expected IN, CH or ANY")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecordType(pub u16);

impl RecordType {
    pub const A: Self = Self(1);
    pub const NS: Self = Self(2);
    pub const CNAME: Self = Self(5);
    pub const SOA: Self = Self(6);
    pub const PTR: Self = Self(12);
    pub const HINFO: Self = Self(13);
    pub const MX: Self = Self(15);
    pub const TXT: Self = Self(16);
    pub const AAAA: Self = Self(28);
    pub const SRV: Self = Self(33);
    pub const NAPTR: Self = Self(35);
    pub const DNAME: Self = Self(39);
    pub const OPT: Self = Self(41);
    pub const APL: Self = Self(42);
    pub const DS: Self = Self(43);
    pub const RRSIG: Self = Self(46);
    pub const NSEC: Self = Self(47);
    pub const NSEC3: Self = Self(50);
    pub const NSEC3PARAM: Self = Self(51);
    pub const SVCB: Self = Self(64);
    pub const HTTPS: Self = Self(65);
    pub const IXFR: Self = Self(251);
    pub const AXFR: Self = Self(252);
    pub const ANY: Self = Self(255);

    /// The mnemonics that hickory-proto lacks.
    #[rustfmt::skip]
    const MORE_NAMES: [(&str, u16); 53] = [
        ("WKS", 11), ("NSAP", 22), ("WALLET", 262),
        ("MD", 3), ("MF", 4), ("MB", 7), ("MG", 8), ("MR", 9), ("MINFO", 14), ("RP", 17),
        ("AFSDB", 18), ("X25", 19), ("ISDN", 20), ("RT", 21), ("NSAP-PTR", 23), ("PX", 26),
        ("GPOS", 27), ("LOC", 29), ("NXT", 30), ("EID", 31), ("NIMLOC", 32), ("ATMA", 34),
        ("KX", 36), ("APL", 42), ("IPSECKEY", 45), ("DHCID", 49), ("HIP", 55), ("NINFO", 56),
        ("RKEY", 57), ("TALINK", 58), ("ZONEMD", 63), ("SPF", 99), ("UINFO", 100), ("UID", 101),
        ("GID", 102), ("UNSPEC", 103), ("NID", 104), ("L32", 105), ("L64", 106), ("LP", 107),
        ("EUI48", 108), ("EUI64", 109), ("NXNAME", 128), ("TKEY", 249), ("IXFR", 251),
        ("MAILB", 253), ("MAILA", 254), ("URI", 256), ("AVC", 258), ("AMTRELAY", 260),
        ("RESINFO", 261), ("TA", 32768), ("DLV", 32769),
    ];

    pub fn mnemonic(self) -> Option<&'static str> {
        match hickory_proto::rr::RecordType::from(self.0) {
            hickory_proto::rr::RecordType::Unknown(code) => {
                Self::MORE_NAMES.iter().find(|(_, known)| *known == code).map(|(name, _)| *name)
            }
            known => Some(known.into()),
        }
    }

    pub fn is_from_signing(self) -> bool {
        matches!(self, Self::RRSIG | Self::NSEC | Self::NSEC3 | Self::NSEC3PARAM)
    }

    /// Whether a record of this type may stand in the answer to a question for `asked`.
    pub fn answers(self, asked: Self) -> bool {
        self == asked || asked == Self::ANY || matches!(self, Self::CNAME | Self::DNAME)
    }
}

/// The mnemonic, or `TYPE123` (RFC 3597 section 5).
impl fmt::Display for RecordType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mnemonic() {
            Some(name) => out.write_str(name),
            None => write!(out, "TYPE{}", self.0),
        }
    }
}

impl FromStr for RecordType {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_uppercase();
        // hickory's own parser asserts on odd text and lacks some of the names that it prints.
        static NAMES: LazyLock<HashMap<String, RecordType>> = LazyLock::new(|| {
            let codes = (1..=262).chain([32768, 32769]).map(RecordType);
            codes.map(|code| (code.to_string(), code)).collect()
        });
        let code = match text.strip_prefix("TYPE") {
            Some(number) => number.parse().ok().map(Self),
            None => NAMES.get(&text).copied(),
        };
        code.ok_or("expected a type such as A, AAAA or TYPE65")
    }
}
