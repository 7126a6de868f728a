//! Parses the words of one record.

use hickory_proto::serialize::txt::parse_ttl;

use super::data;
use super::words::{Word, spelled_name};
use crate::files::excerpt;
use crate::wire::{Class, MAX_TTL, Name, RecordType, ResourceRecord};

/// The TTL of a record if nothing sets one, as in CoreDNS.
pub const DEFAULT_TTL: u32 = 3600;
/// Leaves room in a message for the longest question and owner.
const MAX_DATA: usize = 64_000;

/// What stands between a record's owner and its data.
pub struct Header {
    pub ttl: Option<u32>,
    pub class: Class,
    pub record_type: RecordType,
}

pub fn name(word: &Word, origin: &[u8]) -> Result<Name, String> {
    spelled_name(word, origin).map(|wire| Name::from_wire(&wire))
}

pub(super) fn ttl(text: &str) -> Result<u32, String> {
    // A TTL with its top bit set counts as zero (RFC 2181 section 8).
    let ttl = parse_ttl(text).map(|ttl| if ttl > MAX_TTL { 0 } else { ttl });
    ttl.map_err(|_| format!("`{}` is not a TTL such as 300 or 1h30m", excerpt(text)))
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
    origin: &[u8],
    default_ttl: u32,
) -> Result<(ResourceRecord, Option<u32>), String> {
    let (Header { ttl, class, record_type }, words) =
        header(words)?.ok_or("this record has no type")?;
    if matches!(record_type.0, 0 | 41 | 128..=255) {
        return Err(format!("{record_type} is not a type of stored record"));
    }
    let data = data::parse(record_type, words, origin)?;
    if data.len() > MAX_DATA {
        return Err(format!("this record has more than the limit of {MAX_DATA} bytes"));
    }
    let record =
        ResourceRecord { owner, record_type, class, ttl: ttl.unwrap_or(default_ttl), data };
    let is_valid = data::is_valid(&record);
    is_valid.then_some((record, ttl)).ok_or_else(|| format!("this is not valid {record_type} data"))
}

/// Checks what does not depend on the words' text.
pub fn check_word_count(record_type: RecordType, count: usize) -> Result<(), String> {
    data::form(record_type, count).map(drop)
}
