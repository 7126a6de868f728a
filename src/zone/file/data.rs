//! A record's data: from text by the form of its type, and back.

use std::net::{Ipv4Addr, Ipv6Addr};

use hickory_proto::rr::rdata::svcb::SvcParamValue;
use hickory_proto::rr::{self, RData};
use hickory_proto::serialize::binary::{
    BinDecoder, BinEncodable, BinEncoder, NameEncoding, Restrict,
};

use super::fields::{self, Field};
use super::words::{ROOT, Word, entries, is_generic, spelled_name};
use crate::files::excerpt;
use crate::wire::{RecordType, ResourceRecord, escape};

/// How a type's data is written.
pub(super) enum DataForm {
    /// hickory-proto parses it. `names` are the indexes of the words that are names. The words from index `blob` on are
    /// joined into one field.
    Library {
        names: &'static [usize],
        blob: Option<usize>,
    },
    Fields(&'static [Field]),
}

/// Fails if the type has no text form, or never has this number of words.
pub(super) fn form(record_type: RecordType, words: usize) -> Result<DataForm, String> {
    use Field::*;
    let library = |count, names, blob| (count, DataForm::Library { names, blob });
    let own = |fields: &'static [Field]| {
        let is_fixed = !fields.last().is_some_and(Field::takes_the_rest);
        (is_fixed.then_some(fields.len()), DataForm::Fields(fields))
    };
    // hickory-proto ignores any words after the last field, so they are counted here.
    let (count, form) = match record_type.mnemonic().unwrap_or_default() {
        "A" | "AAAA" => library(Some(1), &[], None),
        "NS" | "CNAME" | "PTR" => library(Some(1), &[0], None),
        "MX" => library(Some(2), &[1], None),
        "SRV" => library(Some(4), &[3], None),
        "SOA" => library(Some(7), &[0, 1], None),
        "SVCB" | "HTTPS" => library(None, &[1], None),
        "OPENPGPKEY" => library(None, &[], Some(0)),
        "SSHFP" => library(None, &[], Some(2)),
        "SMIMEA" | "TLSA" => library(None, &[], Some(3)),
        "CSYNC" => library(None, &[], None),
        // hickory-proto accepts only UTF-8 in these types, and no mnemonics.
        "TXT" | "SPF" | "AVC" | "NINFO" | "RESINFO" | "WALLET" | "ISDN" => own(&[Strings]),
        "HINFO" => own(&[String, String]),
        "NAPTR" => own(&[U16, U16, String, String, String, Name]),
        "CAA" => own(&[U8, String, Bytes]),
        "CERT" => own(&[CertificateType, U16, Algorithm, Base64]),
        // hickory-proto lacks these types.
        "DNAME" | "MB" | "MD" | "MF" | "MG" | "MR" | "NSAP-PTR" => own(&[Name]),
        "MINFO" | "RP" | "TALINK" => own(&[Name, Name]),
        "AFSDB" | "KX" | "LP" | "RT" => own(&[U16, Name]),
        "PX" => own(&[U16, Name, Name]),
        "X25" => own(&[String]),
        "GPOS" => own(&[String, String, String]),
        "URI" => own(&[U16, U16, Bytes]),
        "DS" | "CDS" | "DLV" | "TA" => own(&[U16, Algorithm, U8, Hex]),
        "DNSKEY" | "CDNSKEY" | "KEY" | "RKEY" => own(&[U16, U8, Algorithm, Base64]),
        "ZONEMD" => own(&[U32, U8, U8, Hex]),
        "DHCID" => own(&[Base64]),
        "NSAP" | "EID" | "NIMLOC" => own(&[Hex]),
        "EUI48" => own(&[Groups { separator: '-', count: 6, bytes: 1 }]),
        "EUI64" => own(&[Groups { separator: '-', count: 8, bytes: 1 }]),
        "NID" | "L64" => own(&[U16, Groups { separator: ':', count: 4, bytes: 2 }]),
        "L32" => own(&[U16, Ipv4]),
        "IPSECKEY" => own(&[U8, U8, U8, Gateway, Base64]),
        "LOC" => own(&[Location]),
        "APL" => own(&[Prefixes]),
        "WKS" => own(&[Ipv4, Protocol, Ports]),
        _ => return Err(format!("{record_type} data can only be written as `\\# LENGTH HEX`")),
    };
    match count.filter(|count| *count != words) {
        Some(count) => Err(format!("{record_type} data has {count} words, and this has {words}")),
        None => Ok(form),
    }
}

pub(super) fn parse(
    record_type: RecordType,
    words: &[Word],
    origin: &[u8],
) -> Result<Vec<u8>, String> {
    if is_generic(words) {
        let (length, digits) = words[1..].split_first().unzip();
        let data = fields::hex(digits.unwrap_or_default());
        let data = data.filter(|data| length.is_some_and(|it| it.text.parse() == Ok(data.len())));
        return data.ok_or("expected `\\# LENGTH HEX`, with that many bytes".into());
    }
    if words.is_empty() && record_type != RecordType::APL {
        return Err(format!("this {record_type} record has no data"));
    }
    if let Some(address) = plain_address(record_type, words) {
        return Ok(address);
    }
    match form(record_type, words.len())? {
        DataForm::Library { names, blob } => by_library(record_type, words, names, blob, origin),
        DataForm::Fields(fields) => fields::parse(fields, words, origin),
    }
    .map_err(|cause| format!("bad {record_type} data: {cause}"))
}

/// A fast path that skips hickory-proto: most records are addresses, and `template` parses one for each query.
fn plain_address(record_type: RecordType, words: &[Word]) -> Option<Vec<u8>> {
    match (record_type, words) {
        (RecordType::A, [word]) => word.text.parse().ok().map(|it: Ipv4Addr| it.octets().into()),
        (RecordType::AAAA, [word]) => word.text.parse().ok().map(|it: Ipv6Addr| it.octets().into()),
        _ => None,
    }
}

/// Parses the data with hickory-proto, using `.` for each name, and then puts the real names in.
fn by_library(
    record_type: RecordType,
    words: &[Word],
    names: &[usize],
    blob: Option<usize>,
    origin: &[u8],
) -> Result<Vec<u8>, String> {
    let has_parameters = matches!(record_type, RecordType::SVCB | RecordType::HTTPS);
    let mut fields = Vec::<String>::new();
    for (index, word) in words.iter().enumerate() {
        let field = match index {
            _ if names.contains(&index) => ".".into(),
            2.. if has_parameters => service_parameter(word)?,
            _ => String::from_utf8_lossy(&fields::bytes(word)?).into(),
        };
        match blob.filter(|first| index > *first) {
            Some(first) => fields[first] += &field,
            None => fields.push(field),
        }
    }
    let quoted =
        |field: &String| format!("\"{}\" ", field.replace('\\', "\\\\").replace('"', "\\\""));
    let text = String::from_iter(fields.iter().map(quoted));
    let brief = |error: &dyn ToString| excerpt(&error.to_string()).to_owned();
    let mut data = RData::try_from_str(record_type.0.into(), &text).map_err(|it| brief(&it))?;
    // The text may have them in any order (RFC 9460 section 2.1).
    if let RData::SVCB(service) | RData::HTTPS(rr::rdata::HTTPS(service)) = &mut data {
        service.svc_params.sort_by_key(|(key, _)| u16::from(*key));
        if let Some((_, SvcParamValue::Mandatory(keys))) = service.svc_params.first_mut() {
            keys.0.sort_by_key(|key| u16::from(*key));
        }
    }
    let mut bytes = Vec::new();
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.set_name_encoding(NameEncoding::Uncompressed);
    data.emit(&mut encoder).map_err(|it| brief(&it))?;
    for (place, index) in names.iter().enumerate() {
        crate::wire::set_name(
            record_type,
            &mut bytes,
            place,
            &spelled_name(&words[*index], origin)?,
        );
    }
    Ok(bytes)
}

/// hickory-proto splits a value again, and would take an odd byte in it for syntax.
fn service_parameter(Word { text, .. }: &Word) -> Result<String, String> {
    if text.contains(|it: char| !it.is_ascii_graphic() || "\\;()".contains(it)) {
        return Err(format!("`{}` has a byte that needs the form `\\# LENGTH HEX`", excerpt(text)));
    }
    // hickory-proto does not know these keys by name (RFC 9461, RFC 9540).
    Ok(match text.strip_prefix("dohpath=") {
        Some(path) => format!("key7={path}"),
        None if text == "ohttp" => "key8".into(),
        None => text.clone(),
    })
}

fn decode(record: &ResourceRecord) -> Option<RData> {
    let length = Restrict::new(record.data.len() as u16);
    RData::read(&mut BinDecoder::new(&record.data), record.record_type.0.into(), length).ok()
}

pub(super) fn is_valid(record: &ResourceRecord) -> bool {
    let is_unread = || matches!(record.record_type.0.into(), rr::RecordType::Unknown(_));
    // Clients refuse a whole reply for a digest of the wrong length.
    let has_whole_digest =
        match (record.record_type.mnemonic(), &record.data[..]) {
            (Some("DS" | "CDS"), [_, _, _, 1, digest @ ..])
            | (Some("SSHFP"), [_, 1, digest @ ..]) => digest.len() == 20,
            (Some("DS" | "CDS"), [_, _, _, 2, digest @ ..])
            | (Some("SSHFP"), [_, 2, digest @ ..]) => digest.len() == 32,
            (Some("DS" | "CDS"), [_, _, _, 4, digest @ ..]) => digest.len() == 48,
            _ => true,
        };
    has_whole_digest && record.has_valid_names() && (is_unread() || decode(record).is_some())
}

/// The whole record as a zone file would have it.
pub fn record_text(record: &ResourceRecord) -> String {
    let ResourceRecord { owner, ttl, class, record_type, .. } = record;
    format!("{} {ttl} {class} {record_type} {}", owner.view().fqdn(), data_text(record))
}

/// The data as a zone file would have it.
pub fn data_text(record: &ResourceRecord) -> String {
    let text = match decode(record) {
        Some(RData::TXT(strings)) => {
            Vec::from_iter(strings.txt_data.iter().map(|it| quoted(it))).join(" ")
        }
        // hickory-proto ends each list with a comma.
        Some(data @ (RData::SVCB(_) | RData::HTTPS(_))) => {
            format!("{data} ").replace(", ", " ").trim_end().into()
        }
        data => data.map(|data| data.to_string()).unwrap_or_default(),
    };
    // hickory-proto writes some data in forms that mean something else in a zone file.
    let words = entries(&text).next().and_then(|entry| entry.words.ok()).unwrap_or_default();
    if parse(record.record_type, &words, ROOT).is_ok_and(|it| it.eq_ignore_ascii_case(&record.data))
    {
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
