//! The words of one record, to the record.

use hickory_proto::rr::{self, RData};
use hickory_proto::serialize::binary::{
    BinDecodable, BinDecoder, BinEncodable, BinEncoder, NameEncoding, Restrict,
};
use hickory_proto::serialize::txt::parse_ttl;

use super::words::{Word, entries};
use crate::files::excerpt;
use crate::wire::{Class, MAX_TTL, Name, NameRef, RecordType, ResourceRecord, escape, unescape};

/// What a record has if nothing says otherwise, as in CoreDNS.
pub const DEFAULT_TTL: u32 = 3600;
/// Leaves room in a message for the longest question and owner.
const MAX_DATA: usize = 64_000;

/// What stands between a record's owner and its data.
pub struct Header {
    pub ttl: Option<u32>,
    pub class: Class,
    pub record_type: RecordType,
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
        [_, rest @ ..] if is_generic(words) => {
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

/// Whether data has the form of RFC 3597 section 5.
pub fn is_generic(data: &[Word]) -> bool {
    matches!(data, [Word { text, is_quoted: false }, ..] if text == "\\#")
}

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

/// How a type's data is written.
#[derive(Default)]
pub struct TextLayout {
    /// The words that are names.
    names: &'static [usize],
    /// From this word on, spaces mean nothing: it is hexadecimal or base64.
    blob: Option<usize>,
}

/// Fails if the type has no text form, or never has this number of words.
pub fn text_layout(record_type: RecordType, words: usize) -> Result<TextLayout, String> {
    use rr::RecordType as Type;
    let named = |names| TextLayout { names, blob: None };
    let blob = |first| TextLayout { names: &[], blob: Some(first) };
    // hickory-proto ignores any words after the last field.
    let (fields, layout) = match Type::from(record_type.0) {
        Type::A | Type::AAAA => (Some(1), TextLayout::default()),
        Type::NS | Type::CNAME | Type::PTR => (Some(1), named(&[0])),
        Type::MX => (Some(2), named(&[1])),
        Type::SRV => (Some(4), named(&[3])),
        Type::SOA => (Some(7), named(&[0, 1])),
        Type::NAPTR => (Some(6), named(&[5])),
        Type::HINFO => (Some(2), TextLayout::default()),
        Type::CAA => (Some(3), TextLayout::default()),
        Type::SVCB | Type::HTTPS => (None, named(&[1])),
        Type::OPENPGPKEY => (None, blob(0)),
        Type::SSHFP => (None, blob(2)),
        Type::CERT | Type::SMIMEA | Type::TLSA => (None, blob(3)),
        Type::CSYNC | Type::TXT => (None, TextLayout::default()),
        _ if record_type == RecordType::SPF => (None, TextLayout::default()),
        _ => return Err(format!("{record_type} data can only be written as `\\# LENGTH HEX`")),
    };
    match fields.filter(|fields| *fields != words) {
        Some(fields) => Err(format!("{record_type} data has {fields} words, and this has {words}")),
        None => Ok(layout),
    }
}

/// hickory-proto reads the data with the root for each name, and our own names are then put in.
fn fill_data(
    record: &mut ResourceRecord,
    words: &[Word],
    origin: NameRef<'_>,
) -> Result<(), String> {
    let record_type = record.record_type;
    let TextLayout { names, blob } = text_layout(record_type, words.len())?;
    let has_parameters = matches!(record_type, RecordType::SVCB | RecordType::HTTPS);
    let mut fields = Vec::<String>::new();
    for (index, word) in words.iter().enumerate() {
        let field = match index {
            _ if names.contains(&index) => ".".into(),
            2.. if has_parameters => service_parameter(word)?,
            _ => String::from_utf8(bytes(word)?).map_err(|_| "only TXT data can have any bytes")?,
        };
        match blob.filter(|first| index > *first) {
            Some(first) => fields[first] += &field,
            None => fields.push(field),
        }
    }
    let quoted =
        |field: &String| format!("\"{}\" ", field.replace('\\', "\\\\").replace('"', "\\\""));
    let data =
        RData::try_from_str(record_type.0.into(), &String::from_iter(fields.iter().map(quoted)));
    let data = data.map_err(|error| error.to_string()).and_then(|mut data| {
        // The text may have them in any order (RFC 9460 section 2.1).
        if let RData::SVCB(service) | RData::HTTPS(rr::rdata::HTTPS(service)) = &mut data {
            service.svc_params.sort_by_key(|(key, _)| u16::from(*key));
        }
        encode(&data)
    });
    record.data = data.map_err(|cause| format!("bad {record_type} data: {}", excerpt(&cause)))?;
    for (place, index) in names.iter().enumerate() {
        record.set_name(place, name(&words[*index], origin)?.view());
    }
    Ok(())
}

/// hickory-proto splits a value again, and would take an odd byte in it for syntax.
fn service_parameter(Word { text, .. }: &Word) -> Result<String, String> {
    if text.contains(|it: char| !it.is_ascii_graphic() || "\\;()".contains(it)) {
        return Err(format!("`{}` has a byte that needs the form `\\# LENGTH HEX`", excerpt(text)));
    }
    // It does not know this key by name (RFC 9461).
    Ok(text.strip_prefix("dohpath=").map_or_else(|| text.clone(), |path| format!("key7={path}")))
}

pub(in crate::zone) fn hickory_name(name: NameRef<'_>) -> rr::Name {
    rr::Name::from_bytes(name.wire()).expect("a checked name")
}

/// Without compression.
pub(in crate::zone) fn encode(data: &RData) -> Result<Vec<u8>, String> {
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
    let text = match to_hickory(record) {
        Ok(RData::TXT(strings)) => {
            Vec::from_iter(strings.txt_data.iter().map(|it| quoted(it))).join(" ")
        }
        // It ends each list with a comma.
        Ok(data @ (RData::SVCB(_) | RData::HTTPS(_))) => {
            format!("{data} ").replace(", ", " ").trim_end().into()
        }
        data => data.map(|data| data.to_string()).unwrap_or_default(),
    };
    // hickory-proto writes some data in forms that mean something else in a zone file.
    let line = format!("{} {text}", record.record_type);
    let words = entries(&line).next().and_then(|entry| entry.words.ok()).unwrap_or_default();
    let read_back = parse(Name::root(), &words, NameRef::ROOT, 0);
    if read_back.is_ok_and(|(it, _)| it.data.eq_ignore_ascii_case(&record.data)) {
        return text;
    }
    let hex: String = record.data.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("\\# {} {hex}", record.data.len())
}

fn quoted(string: &[u8]) -> String {
    let text = |&byte: &u8| match byte {
        b' '..=b'~' if !b"\"\\".contains(&byte) => char::from(byte).into(),
        _ => escape(&[byte]),
    };
    format!("\"{}\"", string.iter().map(text).collect::<String>())
}
