//! The benchmark's names, their addresses, and a check of replies that is quick enough to run on all.

use std::net::Ipv4Addr;

use crate::sys::Buffer;

pub const HEADER: usize = 12;
pub const A: u16 = 1;
pub const AAAA: u16 = 28;
pub const NOERROR: u8 = 0;
pub const SERVFAIL: u8 = 2;
pub const NXDOMAIN: u8 = 3;
pub const DEAD_ZONE: &[u8] = b"\x04dead\x07example\0";

const QUESTION_POINTER: &[u8] = b"\xc0\x0c";
/// What follows an A record's TTL, up to its address.
const BEFORE_IPV4: &[u8] = b"\0\x04";
/// The same for an AAAA record in 64:ff9b::/96.
const BEFORE_TRANSLATED: &[u8] = b"\0\x10\0\x64\xff\x9b\0\0\0\0\0\0\0\0";

/// Every name starts with the label `api-` and eight digits, which give its addresses.
const LABEL: &[u8; 13] = b"\x0capi-00000000";
const DIGITS: std::ops::Range<usize> = 5..13;

#[derive(Clone, Copy, Debug)]
pub enum Domain {
    Local,
    /// In the local zone, but in no hosts file.
    Absent,
    /// As long as a local name, so that the replies are of one size.
    Remote,
    /// A remote name, whose IPv4 addresses `dns64` turns into IPv6 ones.
    Translated,
    /// The upstream never answers it.
    Dead,
    /// A local name with this entry of a pod's search list behind it.
    Searched(usize),
}

impl Domain {
    fn wire(self) -> [&'static [u8]; 2] {
        const LOCAL: &[u8] = b"\x08internal\x04demo\x03k8s\x05local";
        const SEARCH: [&[u8]; 3] = [
            b"\x07default\x03svc\x07cluster\x05local\0",
            b"\x03svc\x07cluster\x05local\0",
            b"\x07cluster\x05local\0",
        ];
        match self {
            Self::Local => [LOCAL, b"\0"],
            Self::Absent => [b"\x08internal\x04none\x03k8s\x05local", b"\0"],
            Self::Remote | Self::Translated => [b"\x08external\x04demo\x01x\x07example", b"\0"],
            Self::Dead => [DEAD_ZONE, b""],
            Self::Searched(entry) => [LOCAL, SEARCH[entry]],
        }
    }
}

pub fn local_name(index: u32) -> String {
    format!("api-{index:08}.internal.demo.k8s.local")
}

/// One of a name's three possible addresses. No packet is ever sent to it.
pub fn address(index: u32, nth: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(10 << 24 | (index * 3 + nth) & 0xff_ffff)
}

/// The index in a name's first label, if it is one of ours.
pub fn index_of(name: &[u8]) -> Option<u32> {
    let digits = name.get(DIGITS).filter(|_| name.starts_with(&LABEL[..DIGITS.start]))?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// What a server's right replies look like.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub addresses_a_name: u32,
    /// The echo server gives every name the addresses of name 0.
    pub constant: bool,
    /// CoreDNS's `hosts` denies a name with SERVFAIL.
    pub local_denial: u8,
}

#[derive(Clone, Copy, Debug)]
pub struct Question {
    pub index: u32,
    pub domain: Domain,
    pub record_type: u16,
}

impl Question {
    pub fn local(index: u32) -> Self {
        Self { index, domain: Domain::Local, record_type: A }
    }

    /// Writes a recursive query without EDNS, as glibc and musl send it, and gives its length.
    pub fn write(&self, id: u16, buffer: &mut Buffer) -> usize {
        let mut label = *LABEL;
        let mut rest = self.index;
        for digit in label[DIGITS].iter_mut().rev() {
            *digit += (rest % 10) as u8;
            rest /= 10;
        }
        let [domain, suffix] = self.domain.wire();
        let (id, record_type) = (id.to_be_bytes(), self.record_type.to_be_bytes());
        let flags_and_counts = b"\x01\0\0\x01\0\0\0\0\0\0";
        append(buffer, 0, &[&id, flags_and_counts, &label, domain, suffix, &record_type, b"\0\x01"])
    }

    /// Checks all but the ID, by which the caller found this question.
    pub fn check(&self, reply: &[u8], expected: Expected) -> Result<(), String> {
        self.fault(reply, expected).map_err(|fault| format!("{fault} for {self:?}: {reply:02x?}"))
    }

    fn fault(&self, reply: &[u8], expected: Expected) -> Result<(), &'static str> {
        let mut query = [0; size_of::<Buffer>()];
        let end = self.write(0, &mut query);
        if reply.get(HEADER..end) != Some(&query[HEADER..end]) {
            return Err("another question");
        }
        let (rcode, count) = match (self.domain, self.record_type) {
            (Domain::Absent, _) => (expected.local_denial, 0),
            (Domain::Searched(_), _) => (NXDOMAIN, 0),
            (Domain::Translated, _) | (_, A) => (NOERROR, expected.addresses_a_name),
            _ => (NOERROR, 0),
        };
        if reply[2] & 0x82 != 0x80 {
            return Err("QR clear or TC set");
        }
        if reply[3] & 0x0f != rcode {
            return Err("a wrong rcode");
        }
        if u32::from(u16::from_be_bytes([reply[6], reply[7]])) != count {
            return Err("a wrong number of answers");
        }
        let index = if expected.constant { 0 } else { self.index };
        let (mut rest, mut seen) = (&reply[end..], 0);
        for _ in 0..count {
            let owner = rest.split_off(..name_length(rest).unwrap_or(0)).unwrap_or_default();
            if owner != QUESTION_POINTER && owner != &query[HEADER..end - 4] {
                return Err("an answer for another name");
            }
            let found = take_address(&mut rest, self.record_type).ok_or("a malformed answer")?;
            seen |= (0..count).find(|&nth| address(index, nth) == found).map_or(0, |nth| 1 << nth);
        }
        if seen == (1 << count) - 1 { Ok(()) } else { Err("wrong addresses") }
    }
}

/// Copies `parts` to the buffer from `start`, and gives where they end.
pub fn append(buffer: &mut Buffer, start: usize, parts: &[&[u8]]) -> usize {
    parts.iter().fold(start, |at, part| {
        buffer[at..at + part.len()].copy_from_slice(part);
        at + part.len()
    })
}

/// The length of the name that `bytes` starts with.
pub fn name_length(bytes: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        match *bytes.get(at)? {
            0 => return Some(at + 1),
            0xc0.. => return Some(at + 2),
            label => at += 1 + usize::from(label),
        }
    }
}

/// Reads a record from its type on, and gives the IPv4 address that it holds.
fn take_address(records: &mut &[u8], record_type: u16) -> Option<Ipv4Addr> {
    let rest = records.strip_prefix(&record_type.to_be_bytes())?.strip_prefix(b"\0\x01")?;
    let before = if record_type == A { BEFORE_IPV4 } else { BEFORE_TRANSLATED };
    let (address, rest) = rest.get(4..)?.strip_prefix(before)?.split_first_chunk::<4>()?;
    *records = rest;
    Some((*address).into())
}

#[cfg(test)]
mod tests {
    use testbed::dns::{self, RData, Record, ResponseCode, rdata};

    use super::*;

    const EXPECTED: Expected =
        Expected { addresses_a_name: 3, constant: false, local_denial: NXDOMAIN };

    fn reply(asked: u32, code: ResponseCode, addresses: &[Ipv4Addr]) -> Vec<u8> {
        let mut query = [0; 512];
        let length = Question::local(asked).write(1, &mut query);
        let mut reply = dns::decode(&query[..length]).into_response();
        reply.metadata.response_code = code;
        for &address in addresses {
            let name = dns::fqdn(&local_name(asked));
            reply.add_answer(Record::from_rdata(name, 30, RData::A(rdata::A(address))));
        }
        dns::encode(&reply)
    }

    #[test]
    fn only_the_right_reply_passes() {
        let [a, b, c] = [0, 1, 2].map(|nth| address(42, nth));
        let fault = |reply: &[u8]| Question::local(42).fault(reply, EXPECTED).err();
        let right = reply(42, ResponseCode::NoError, &[c, a, b]);
        assert_eq!(fault(&right), None);
        for length in 0..right.len() {
            assert!(fault(&right[..length]).is_some(), "cut at {length}");
        }
        let mut renamed = dns::decode(&right);
        renamed.answers[2].name = dns::fqdn(&local_name(43));
        assert_eq!(fault(&dns::encode(&renamed)), Some("an answer for another name"));
        for (asked, code, addresses, expected) in [
            (43, ResponseCode::NoError, &[a, b, c][..], "another question"),
            (42, ResponseCode::Refused, &[a, b, c], "a wrong rcode"),
            (42, ResponseCode::NoError, &[a, b], "a wrong number of answers"),
            (42, ResponseCode::NoError, &[a, b, b], "wrong addresses"),
            (42, ResponseCode::NoError, &[a, b, address(43, 0)], "wrong addresses"),
        ] {
            assert_eq!(fault(&reply(asked, code, addresses)), Some(expected));
        }
    }
}
