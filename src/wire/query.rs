//! The fast parser: a view of an ordinary query.

use std::fmt;

use super::name::{MAX_LABEL, MAX_NAME};
use super::{Edns, Flags, HEADER_SIZE, NameRef, RecordType, read_u16};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Udp,
    Tcp,
}

impl Protocol {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.as_str())
    }
}

pub struct Query<'a> {
    pub packet: &'a [u8],
    pub id: u16,
    pub flags: Flags,
    pub record_type: RecordType,
    pub class: u16,
    pub edns: Option<Edns<'a>>,
    name_length: usize,
    /// A lower-case copy of the name, made only if it has capitals, which few clients send.
    lower_name: Option<[u8; MAX_NAME]>,
}

impl<'a> Query<'a> {
    /// Accepts one uncompressed question with at most an OPT record after it, and declines all else.
    /// To decline is not to reject: the general path decides what such a packet gets.
    #[inline]
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let (header, body) = packet.split_first_chunk::<HEADER_SIZE>()?;
        let [_, _, _, _, 0, 1, 0, 0, 0, 0, 0, additional @ (0 | 1)] = *header else { return None };
        let flags = Flags(read_u16(header, 2)?);
        if flags.has(Flags::QR | Flags::OPCODE) {
            return None;
        }
        let name_length = plain_name_length(body)?;
        let rest = body.get(name_length + 4..)?;
        let edns = match additional {
            0 if rest.is_empty() => None,
            0 => return None,
            _ => Some(Edns::parse(rest)?.0),
        };
        let mut query = Self {
            packet,
            id: read_u16(header, 0)?,
            flags,
            record_type: RecordType(read_u16(body, name_length)?),
            class: read_u16(body, name_length + 2)?,
            edns,
            name_length,
            lower_name: None,
        };
        // A length byte is below `A`, so lower-casing leaves it alone.
        let name = &body[..name_length];
        if has_capitals(name) {
            let copy = &mut query.lower_name.insert([0; MAX_NAME])[..name_length];
            copy.copy_from_slice(name);
            copy.make_ascii_lowercase();
        }
        Some(query)
    }

    pub fn name(&self) -> NameRef<'_> {
        let start = self.lower_name.as_ref().map_or(&self.packet[HEADER_SIZE..], |copy| copy);
        NameRef::from_canonical(&start[..self.name_length])
    }

    /// The question section, in the client's letter case.
    pub fn question_bytes(&self) -> &'a [u8] {
        &self.packet[HEADER_SIZE..HEADER_SIZE + self.name_length + 4]
    }

    pub fn dnssec_ok(&self) -> bool {
        self.edns.is_some_and(|edns| edns.dnssec_ok)
    }
}

/// Takes 16 bytes at a time, which compiles to a few vector instructions.
#[inline(always)]
fn has_capitals(name: &[u8]) -> bool {
    let any_in = |bytes: &[u8]| bytes.iter().fold(false, |any, it| any | it.is_ascii_uppercase());
    match name.last_chunk::<16>() {
        Some(last) => name.as_chunks::<16>().0.iter().chain([last]).any(|chunk| any_in(chunk)),
        None => any_in(name),
    }
}

pub(super) fn plain_name_length(bytes: &[u8]) -> Option<usize> {
    let mut at = 0;
    while at < MAX_NAME {
        match usize::from(*bytes.get(at)?) {
            0 => return Some(at + 1),
            length @ 1..=MAX_LABEL => at += length + 1,
            _ => break,
        }
    }
    None
}
