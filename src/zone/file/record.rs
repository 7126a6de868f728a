//! The words of one record, to the record.

use hickory_proto::rr::{self, RData};
use hickory_proto::serialize::binary::{
    BinDecoder, BinEncodable, BinEncoder, NameEncoding, Restrict,
};
use hickory_proto::serialize::txt::parse_ttl;

use super::words::Word;
use crate::wire::{Class, Name, NameRef, RecordType, ResourceRecord, unescape};

/// What a record has if nothing says otherwise, as in CoreDNS.
pub const DEFAULT_TTL: u32 = 3600;
/// RFC 2181 section 8.
const MAX_TTL: u32 = i32::MAX as u32;
/// Leaves room in a message for the longest question and owner.
const MAX_DATA: usize = 64_000;

/// What stands between a record's owner and its data.
pub struct Header {
    pub ttl: Option<u32>,
    pub class: Class,
    pub record_type: RecordType,
}

fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(100)]
}

pub fn name(word: &Word, origin: NameRef<'_>) -> Result<Name, String> {
    Name::from_zone_text(&word.text, origin)
        .map_err(|error| format!("`{}` is not a name: {error}", excerpt(&word.text)))
}

pub fn ttl(text: &str) -> Result<u32, String> {
    let ttl = parse_ttl(text).ok().filter(|ttl| *ttl <= MAX_TTL);
    ttl.ok_or_else(|| format!("`{}` is not a TTL such as 300 or 1h30m", excerpt(text)))
}

/// `words` follow the owner. Gives nothing if they end before the type.
pub fn header(words: &[Word]) -> Result<Option<(Header, &[Word])>, String> {
    let (mut seconds, mut class) = (None, None);
    for (index, Word { text, .. }) in words.iter().enumerate() {
        if seconds.is_none() && text.starts_with(|first: char| first.is_ascii_digit()) {
            seconds = Some(ttl(text)?);
        } else if let (None, Ok(found)) = (class, text.parse::<Class>()) {
            class = Some(found);
        } else {
            let record_type =
                text.parse().map_err(|_| format!("`{}` is not a record type", excerpt(text)))?;
            let header = Header { ttl: seconds, class: class.unwrap_or(Class::IN), record_type };
            return Ok(Some((header, &words[index + 1..])));
        }
    }
    Ok(None)
}

/// `words` follow the owner. Also gives the TTL if the record has one of its own.
pub fn parse(
    owner: Name,
    words: &[Word],
    origin: NameRef<'_>,
    default_ttl: u32,
) -> Result<(ResourceRecord, Option<u32>), String> {
    let (Header { ttl, class, record_type }, words) =
        header(words)?.ok_or("this record has no type")?;
    let mut record = ResourceRecord {
        owner,
        record_type,
        class,
        ttl: ttl.unwrap_or(default_ttl),
        data: Vec::new(),
    };
    match words {
        _ if matches!(record_type.0, 0 | 41 | 128..=255) => {
            return Err(format!("{record_type} is not a type of stored record"));
        }
        [] => return Err(format!("this {record_type} record has no data")),
        [Word { text, is_quoted: false }, rest @ ..] if text == "\\#" => {
            record.data =
                generic_data(rest).ok_or("expected `\\# LENGTH HEX`, with that many bytes")?;
        }
        _ if matches!(record_type, RecordType::TXT | RecordType::SPF) => {
            record.data = strings(words)?
        }
        _ => fill_data(&mut record, words, origin)?,
    }
    if record.data.len() > MAX_DATA {
        return Err(format!("this record has more than the limit of {MAX_DATA} bytes"));
    }
    let is_valid = record.has_valid_names() && to_hickory(&record).is_ok();
    is_valid.then_some((record, ttl)).ok_or_else(|| format!("this is not valid {record_type} data"))
}

/// RFC 3597 section 5.
fn generic_data(words: &[Word]) -> Option<Vec<u8>> {
    let (length, words) = words.split_first()?;
    let digits = words.iter().flat_map(|word| word.text.chars()).map(|digit| digit.to_digit(16));
    let digits = digits.collect::<Option<Vec<_>>>()?;
    let (pairs, []) = digits.as_chunks() else { return None };
    let data: Vec<_> = pairs.iter().map(|[high, low]| (high << 4 | low) as u8).collect();
    (length.text.parse() == Ok(data.len())).then_some(data)
}

fn bytes(word: &Word) -> Result<Vec<u8>, String> {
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

/// hickory-proto reads the data with the root for each name, and our own names are then put in.
fn fill_data(
    record: &mut ResourceRecord,
    words: &[Word],
    origin: NameRef<'_>,
) -> Result<(), String> {
    let record_type = record.record_type;
    // It ignores any words after the last field.
    let (fields, names): (_, &[usize]) = match rr::RecordType::from(record_type.0) {
        rr::RecordType::A | rr::RecordType::AAAA => (Some(1), &[]),
        rr::RecordType::NS | rr::RecordType::CNAME | rr::RecordType::PTR => (Some(1), &[0]),
        rr::RecordType::MX => (Some(2), &[1]),
        rr::RecordType::SRV => (Some(4), &[3]),
        rr::RecordType::SOA => (Some(7), &[0, 1]),
        rr::RecordType::NAPTR => (Some(6), &[5]),
        rr::RecordType::HINFO => (Some(2), &[]),
        rr::RecordType::CAA => (Some(3), &[]),
        rr::RecordType::SVCB | rr::RecordType::HTTPS => (None, &[1]),
        rr::RecordType::CERT
        | rr::RecordType::CSYNC
        | rr::RecordType::OPENPGPKEY
        | rr::RecordType::SMIMEA
        | rr::RecordType::SSHFP
        | rr::RecordType::TLSA => (None, &[]),
        _ => return Err(format!("{record_type} data can only be written as `\\# LENGTH HEX`")),
    };
    if let Some(fields) = fields.filter(|fields| *fields != words.len()) {
        return Err(format!("{record_type} data has {fields} words, and this has {}", words.len()));
    }
    let mut text = String::new();
    for (index, word) in words.iter().enumerate() {
        let bytes = if names.contains(&index) { b".".to_vec() } else { bytes(word)? };
        let plain = String::from_utf8(bytes).map_err(|_| "only TXT data can have any bytes")?;
        text += &format!("\"{}\" ", plain.replace('\\', "\\\\").replace('"', "\\\""));
    }
    let data = RData::try_from_str(record_type.0.into(), &text);
    let data = data.map_err(|error| error.to_string()).and_then(|data| encode(&data));
    record.data = data.map_err(|cause| format!("bad {record_type} data: {}", excerpt(&cause)))?;
    for (place, index) in names.iter().enumerate() {
        record.set_name(place, name(&words[*index], origin)?.view());
    }
    Ok(())
}

pub(super) fn encode(data: &RData) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.set_name_encoding(NameEncoding::Uncompressed);
    data.emit(&mut encoder).map_err(|error| error.to_string())?;
    Ok(bytes)
}

pub(super) fn to_hickory(record: &ResourceRecord) -> Result<RData, String> {
    let length = Restrict::new(record.data.len() as u16);
    RData::read(&mut BinDecoder::new(&record.data), record.record_type.0.into(), length)
        .map_err(|error| error.to_string())
}

/// The data as a zone file would have it.
pub fn data_text(record: &ResourceRecord) -> String {
    match to_hickory(record) {
        Ok(RData::Unknown { .. }) | Err(_) => {
            let hex: String = record.data.iter().map(|byte| format!("{byte:02x}")).collect();
            format!("\\# {} {hex}", record.data.len())
        }
        Ok(data) => data.to_string(),
    }
}
