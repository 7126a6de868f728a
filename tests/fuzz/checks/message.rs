//! A second reading of a message, on hickory's decoder.
//!
//! hickory's `Message` will not do for fuzzed replies: it refuses record data that a relay must pass on
//! unread, and does not follow the pointers in types that it lacks.

use hickory_proto::op::{Header, Query};
use hickory_proto::rr::Name;
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder, DecodeError};
use sidecar_dns::internals::RecordType;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    /// 0 for answer, 1 for authority and 2 for additional.
    pub section: usize,
    pub owner: Vec<u8>,
    pub record_type: u16,
    pub class: u16,
    pub ttl: u32,
    /// With its names expanded.
    pub data: Vec<u8>,
}

pub struct Message {
    pub records: Vec<Record>,
    /// The size of each of `records`, as it was sent.
    pub sizes: Vec<usize>,
    pub opt: Option<Record>,
    pub rcode: u16,
    pub trailing: usize,
    /// Whether it ends before all the additional records that it counts.
    pub is_short: bool,
    /// In the data of a type that must not be compressed (RFC 3597 section 4).
    pub has_forbidden_pointer: bool,
}

impl Message {
    pub fn read(packet: &[u8]) -> Result<Self, DecodeError> {
        let decoder = &mut BinDecoder::new(packet);
        let counts = Header::read(decoder)?.counts;
        for _ in 0..counts.queries {
            Query::read(decoder)?;
        }
        let (mut records, mut sizes, mut opt) = (Vec::new(), Vec::new(), None);
        let (mut is_short, mut has_forbidden_pointer) = (false, false);
        let sections = [counts.answers, counts.authorities, counts.additionals];
        for (section, count) in sections.into_iter().enumerate() {
            for _ in 0..count {
                is_short = section == 2 && decoder.is_empty();
                if is_short {
                    break;
                }
                let start = decoder.index();
                let (record, was_compressed) = Record::read(decoder, section)?;
                has_forbidden_pointer |=
                    was_compressed && ![2, 5, 6, 12, 15].contains(&record.record_type);
                if record.record_type != RecordType::OPT.0 {
                    records.push(record);
                    sizes.push(decoder.index() - start);
                } else if section != 2 || opt.replace(record).is_some() {
                    return Err(DecodeError::DuplicateEdns);
                }
            }
        }
        let upper_bits = opt.as_ref().map_or(0, |opt| (opt.ttl >> 24) as u16);
        let rcode = upper_bits << 4 | u16::from(packet[3] & 0xf);
        Ok(Self {
            records,
            sizes,
            opt,
            rcode,
            trailing: decoder.len(),
            is_short,
            has_forbidden_pointer,
        })
    }
}

impl Record {
    /// Also gives whether its data was compressed.
    fn read(decoder: &mut BinDecoder<'_>, section: usize) -> Result<(Self, bool), DecodeError> {
        let owner = canonical(&Name::read(decoder)?);
        let record_type = decoder.read_u16()?.unverified();
        let class = decoder.read_u16()?.unverified();
        let ttl = decoder.read_u32()?.unverified();
        let end = usize::from(decoder.read_u16()?.unverified()) + decoder.index();
        let (mut data, mut was_compressed) = (Vec::new(), false);
        for field in layout(record_type) {
            match *field {
                Field::Bytes(count) => data.extend(decoder.read_slice(count)?.unverified()),
                Field::Text => data.extend(decoder.read_character_data()?.unverified()),
                Field::Name => {
                    let (start, name) = (decoder.index(), canonical(&Name::read(decoder)?));
                    was_compressed |= decoder.index() - start != name.len();
                    data.extend(name);
                }
            }
        }
        let rest = end.checked_sub(decoder.index()).ok_or(DecodeError::InsufficientBytes)?;
        data.extend(decoder.read_slice(rest)?.unverified());
        Ok((Self { section, owner, record_type, class, ttl, data }, was_compressed))
    }
}

enum Field {
    Bytes(usize),
    Text,
    Name,
}

/// The fields up to the last name that may be compressed (RFC 3597 section 4).
fn layout(record_type: u16) -> &'static [Field] {
    use Field::{Bytes, Name, Text};
    match record_type {
        2..=5 | 7..=9 | 12 | 30 | 39 => &[Name],
        6 | 14 | 17 => &[Name, Name],
        15 | 18 | 21 | 36 => &[Bytes(2), Name],
        24 => &[Bytes(18), Name],
        26 => &[Bytes(2), Name, Name],
        33 => &[Bytes(6), Name],
        35 => &[Bytes(4), Text, Text, Text, Name],
        _ => &[],
    }
}

/// Uncompressed and in lower case.
pub fn canonical(name: &Name) -> Vec<u8> {
    let mut wire = Vec::new();
    for label in name.iter() {
        wire.push(label.len() as u8);
        wire.extend(label.to_ascii_lowercase());
    }
    wire.push(0);
    wire
}
