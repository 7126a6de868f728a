//! Turns a query and its reply into what the program needs to repeat the reply.

use std::time::Duration;

use zerocopy::{IntoBytes, TryFromBytes};

use super::layout::{COOKIE_SIZE, EntryHeader, ID_SIZE, MAX_RECORDS, MAX_REPLY};
use crate::cache::Subjects;
use crate::wire::{Layout, OptionCode, Query};

/// How a reply may be repeated.
#[derive(Clone, Copy)]
pub struct Life {
    pub starts_ns: u64,
    pub lasts: Duration,
    /// What all TTLs count down from. Without it they stay as they are.
    pub ttl: Option<u32>,
    /// Set if a change of our own data must end it.
    pub generation: Option<u32>,
    pub rotates: bool,
    pub subjects: Subjects,
    /// Whether it outlasts its end, for an outage.
    pub may_be_stale: bool,
}

pub struct KernelEntry {
    /// With the ID and any client cookie zeroed, as the program looks it up.
    pub query: Box<[u8]>,
    /// Its serial and slot are yet to be set.
    pub header: EntryHeader,
    pub data: Vec<u8>,
    pub subjects: Subjects,
}

impl KernelEntry {
    /// `None` if the reply is too large, or holds something that is meant for one query only. It must have
    /// been checked, or be our own.
    pub fn new(query: &Query<'_>, reply: &[u8], life: Life) -> Option<Self> {
        let layout = Layout::of(reply)?;
        let options = || OptionCode::split(&reply[layout.options.clone()]);
        if reply.len() > MAX_REPLY
            || layout.ttl_offsets.len() > MAX_RECORDS
            || options().any(|it| OptionCode::EXTENDED_ERROR.starts(it))
        {
            return None;
        }
        let mut header = EntryHeader {
            starts_ns: life.starts_ns,
            lasts_ms: life.lasts.as_millis().try_into().unwrap_or(u32::MAX),
            generation: life.generation.unwrap_or(0),
            size: reply.len() as u16,
            is_about_services: life.subjects != Subjects::None,
            may_be_stale: life.may_be_stale,
            ..EntryHeader::default()
        };
        if let Some(cookie) = trailing_cookie(query.packet) {
            (OptionCode::split(query.edns?.options).last()? == cookie).then_some(())?;
            let mut end = layout.options.start;
            for option in options() {
                end += option.len();
                if OptionCode::COOKIE.starts(option) {
                    // A server's cookie fits only the client cookie that it was made for.
                    (option == cookie).then_some(())?;
                    header.cookie_offset = (end - COOKIE_SIZE) as u16;
                }
            }
        }
        match &layout.address_runs[..] {
            [run] if life.rotates => {
                (header.first_address, header.address_size) =
                    (run.first.start as u16, run.first.len() as u8);
                (header.address_stride, header.address_count) =
                    (run.stride as u16, run.count as u8);
            }
            [_, _, ..] if life.rotates => return None,
            _ => {}
        }
        let mut data = reply.to_vec();
        data.resize(reply.len().next_multiple_of(4), 0);
        if let Some(ttl) = life.ttl {
            header.ttl_count = layout.ttl_offsets.len() as u8;
            for offset in layout.ttl_offsets {
                data[offset..offset + 4].copy_from_slice(&ttl.to_be_bytes());
                data.extend((offset as u16).as_bytes());
            }
        }
        Some(Self { query: key_of(query.packet), header, data, subjects: life.subjects })
    }
}

pub fn key_of(query: &[u8]) -> Box<[u8]> {
    let mut key: Box<[u8]> = query.into();
    key[..ID_SIZE].fill(0);
    if trailing_cookie(query).is_some() {
        key[query.len() - COOKIE_SIZE..].fill(0);
    }
    key
}

/// What the program would make of a map's value for `query`, once it has expired.
pub fn stale_reply(value: &[u8], query: &[u8]) -> Option<Vec<u8>> {
    let (header, data) = EntryHeader::try_read_from_prefix(value).ok()?;
    let mut reply = data.get(..header.size.into())?.to_vec();
    reply[..ID_SIZE].copy_from_slice(&query[..ID_SIZE]);
    for offset in Layout::of(&reply)?.ttl_offsets {
        reply[offset..offset + 4].fill(0);
    }
    if let (offset @ 1.., Some(cookie)) =
        (usize::from(header.cookie_offset), query.last_chunk::<COOKIE_SIZE>())
    {
        reply[offset..offset + COOKIE_SIZE].copy_from_slice(cookie);
    }
    Some(reply)
}

/// The last bytes of a query, if the program takes them for an option with a client cookie.
fn trailing_cookie(query: &[u8]) -> Option<&[u8]> {
    let option = query.last_chunk::<{ 4 + COOKIE_SIZE }>()?;
    (OptionCode::COOKIE.starts(option) && option[2..4] == [0, COOKIE_SIZE as u8]).then_some(option)
}
