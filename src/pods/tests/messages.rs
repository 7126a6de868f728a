//! DNS messages for the model's tests.

use std::net::Ipv4Addr;

use crate::wire::{
    Answer, Form, HEADER_SIZE, Lookup, Name, OptionCode, Protocol, Query, Question, Rcode,
    RecordType, StoredAnswer, Style, Ttl, append_address, parse_reply, write_reply,
};

pub const DOMAIN: &str = "cluster.local";
/// The names below it are handed to our server.
pub const OWN_ZONE: &str = "own.test";

/// How a client writes a query.
#[derive(Debug, Default, Clone, Copy)]
pub struct Spelling {
    /// A bit for each letter, which is set for a capital.
    pub capitals: u32,
    /// The length and the bytes' value of a cookie.
    pub cookie: Option<(usize, u8)>,
}

pub fn query(name: &Name, record_type: RecordType, id: u16, spelling: Spelling) -> Vec<u8> {
    let form = Form { edns_size: spelling.cookie.map(|_| 1232), asks_ad: false };
    let mut packet = Question::probe(name.clone(), record_type, true).encode(id, form);
    for (index, byte) in packet[HEADER_SIZE..][..name.view().wire().len()].iter_mut().enumerate() {
        if spelling.capitals >> (index % 32) & 1 == 1 {
            byte.make_ascii_uppercase();
        }
    }
    if let Some((length, value)) = spelling.cookie {
        *packet.last_mut().unwrap() = 4 + length as u8;
        OptionCode::COOKIE.append(&vec![value; length], &mut packet);
    }
    packet
}

/// What a reply says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Content {
    pub rcode: Rcode,
    pub address: Option<Ipv4Addr>,
}

impl Content {
    pub const fn empty(rcode: Rcode) -> Self {
        Self { rcode, address: None }
    }

    pub const fn of(address: Ipv4Addr) -> Self {
        Self { rcode: Rcode::NOERROR, address: Some(address) }
    }

    /// With the TTL. The reply is from [`reply`].
    pub fn read(reply: &[u8]) -> (Self, u32) {
        let Some(record) =
            crate::wire::Layout::first_record(reply).filter(|_| reply[7] + reply[9] > 0)
        else {
            return (Self::empty(Rcode((reply[3] & 0xf).into())), 0);
        };
        let (has_address, record) = (reply[7] > 0, &reply[record]);
        let address = has_address.then(|| Ipv4Addr::from(*record.last_chunk().unwrap()));
        let after_ttl = if has_address { 2 + 4 } else { 2 + SOA_DATA.len() };
        let ttl = u32::from_be_bytes(*record[..record.len() - after_ttl].last_chunk().unwrap());
        (Self { rcode: Rcode((reply[3] & 0xf).into()), address }, ttl)
    }
}

/// Two root names, and then numbers that leave the record's own TTL to decide.
const SOA_DATA: [u8; 22] = *b"\0\0\0\0\0\x01\0\0\0\x01\0\0\0\x01\0\0\0\x01\0\0\x10\0";

/// As CoreDNS does, it echoes a cookie. An address comes `copies` times.
pub fn reply(query: &Query<'_>, content: Content, ttl: u32, copies: u16) -> Vec<u8> {
    let mut records = Vec::new();
    let mut answer = match content.address {
        Some(address) => {
            (0..copies).for_each(|_| append_address(&mut records, ttl, address.into()));
            Answer::authoritative(copies, &records)
        }
        None if content.rcode.is_conclusive() => {
            records.extend(
                [&b"\0\0\x06\0\x01"[..], &ttl.to_be_bytes(), b"\0\x16", &SOA_DATA].concat(),
            );
            Answer::denial(content.rcode, &records)
        }
        None => Answer::empty(content.rcode),
    };
    answer.options = query.edns.map_or(&[], |it| it.options);
    let style = Style {
        protocol: Protocol::Tcp,
        bufsize: None,
        allows_partial: false,
        ttl: Ttl::Keep,
        shuffle: None,
    };
    let mut reply = Vec::new();
    write_reply(query, answer, style, &mut reply);
    reply
}

pub fn parse(query: &Query<'_>, reply: &[u8]) -> StoredAnswer {
    parse_reply(reply, &Question::of(&Lookup::of(query)), query.edns.is_some()).unwrap()
}
