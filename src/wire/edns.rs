//! The OPT record (RFC 6891).

use super::{MIN_DATAGRAM, Rcode, RecordType, read_u16};

/// The size of an OPT record without options.
pub(super) const OPT_SIZE: usize = 11;
const VERSION_AT: usize = 6;
const DNSSEC_OK: u16 = 0x8000;
/// Cookie, TCP keepalive and padding describe one hop. A forwarder neither passes them on nor caches them.
const HOP_BY_HOP: [u16; 3] = [10, 11, 12];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OptionCode(pub u16);

impl OptionCode {
    /// RFC 5001.
    pub const NSID: Self = Self(3);
    /// RFC 7871.
    pub const CLIENT_SUBNET: Self = Self(8);
    /// RFC 7873.
    pub const COOKIE: Self = Self(10);
    /// RFC 8914.
    pub const EXTENDED_ERROR: Self = Self(15);

    /// Whether the encoded `option` has this code.
    pub fn starts(self, option: &[u8]) -> bool {
        read_u16(option, 0) == Some(self.0)
    }

    pub fn is_hop_by_hop(self) -> bool {
        HOP_BY_HOP.contains(&self.0)
    }

    /// Appends an option with this code.
    pub fn append(self, data: &[u8], out: &mut Vec<u8>) {
        out.extend(self.0.to_be_bytes());
        out.extend((data.len() as u16).to_be_bytes());
        out.extend(data);
    }

    /// Splits encoded options, as far as their lengths add up.
    pub fn split(mut options: &[u8]) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let option;
            (option, options) = options.split_at_checked(4 + usize::from(read_u16(options, 2)?))?;
            Some(option)
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Edns<'a> {
    pub udp_size: u16,
    pub dnssec_ok: bool,
    /// The encoded options, whose lengths have been checked.
    pub options: &'a [u8],
}

impl<'a> Edns<'a> {
    /// Reads `record` if it is exactly one well-formed OPT of version 0. Also gives the rcode's upper bits.
    #[inline(always)]
    pub(super) fn parse(record: &'a [u8]) -> Option<(Self, u8)> {
        Self::parse_any_version(record).filter(|_| record[VERSION_AT] == 0)
    }

    /// A reply may state a higher version than it was asked in (section 6.1.3).
    #[inline(always)]
    pub(super) fn parse_any_version(record: &'a [u8]) -> Option<(Self, u8)> {
        let (fixed, options) = record.split_first_chunk::<OPT_SIZE>()?;
        let [0, 0, 41, _, _, rcode_high, ..] = *fixed else { return None };
        let edns = Self {
            // Smaller sizes mean 512 (section 6.2.3).
            udp_size: read_u16(fixed, 3)?.max(MIN_DATAGRAM),
            dnssec_ok: read_u16(fixed, 7)? & DNSSEC_OK != 0,
            options,
        };
        let adds_up = usize::from(read_u16(fixed, 9)?) == options.len()
            && OptionCode::split(options).map(<[u8]>::len).sum::<usize>() == options.len();
        adds_up.then_some((edns, rcode_high))
    }

    pub fn has_option(self, code: OptionCode) -> bool {
        OptionCode::split(self.options).any(|option| code.starts(option))
    }

    /// The encoded options that are meant for the far end, such as a client subnet.
    pub(super) fn end_to_end_options(self) -> impl Iterator<Item = &'a [u8]> {
        OptionCode::split(self.options)
            .filter(|option| read_u16(option, 0).is_some_and(|code| !HOP_BY_HOP.contains(&code)))
    }

    pub(super) fn append(self, rcode: Rcode, out: &mut Vec<u8>) {
        let mut fixed = [0; OPT_SIZE];
        fixed[1..3].copy_from_slice(&RecordType::OPT.0.to_be_bytes());
        fixed[3..5].copy_from_slice(&self.udp_size.to_be_bytes());
        fixed[5] = (rcode.0 >> 4) as u8;
        fixed[7..9].copy_from_slice(&if self.dnssec_ok { DNSSEC_OK } else { 0 }.to_be_bytes());
        fixed[9..].copy_from_slice(&(self.options.len() as u16).to_be_bytes());
        out.extend_from_slice(&fixed);
        out.extend_from_slice(self.options);
    }
}
