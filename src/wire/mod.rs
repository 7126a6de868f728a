//! The DNS wire format: a view of a query, answers encoded ahead of time, and the one reply writer.

mod answer;
mod codes;
mod compress;
mod edns;
mod escapes;
mod layout;
mod lookup;
mod name;
mod query;
mod question;
mod record;
mod sections;
mod upstream_reply;
mod writer;
mod zone_writer;

pub use answer::{Answer, Counts, StoredAnswer};
pub use codes::{Class, Flags, Rcode, RecordType};
pub use compress::with_compression;
pub use edns::{Edns, OptionCode};
pub use escapes::{escape, is_escaped_text, unescape};
pub use layout::Layout;
pub use lookup::Lookup;
pub use name::{MAX_NAME, Name, NameError, NameRef};
pub use query::{Protocol, Query};
pub use question::{Form, Question};
pub use record::{append_address, append_record};
pub use sections::{ResourceRecord, Sections, comparable_data, first_name, set_name};
pub use upstream_reply::{ReplyError, parse_reply};
pub use writer::{Style, Ttl, Written, write_reply};
pub use zone_writer::{Section, ZoneWriter};

pub const HEADER_SIZE: usize = 12;
/// The largest query that the server reads, and the largest reply that it sends over UDP.
pub const MAX_DATAGRAM: usize = 4096;
/// What every client can take (RFC 1035 section 2.3.4).
pub const MIN_DATAGRAM: u16 = 512;
/// The EDNS size that avoids fragmentation on nearly every path.
pub const DEFAULT_DATAGRAM: u16 = 1232;
/// RFC 2181 section 8.
pub const MAX_TTL: u32 = i32::MAX as u32;

pub fn read_u16(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn read_u32(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn header(id: u16, flags: u16, counts: Counts) -> [u8; HEADER_SIZE] {
    let mut header = [0; HEADER_SIZE];
    let fields = [id, flags, 1, counts.answer, counts.authority, counts.additional];
    for (bytes, field) in header.chunks_exact_mut(2).zip(fields) {
        bytes.copy_from_slice(&field.to_be_bytes());
    }
    header
}
