//! What the server and the programs share. `bpf/maps.h` has the same limits and structs.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, TryFromBytes};

use super::time::Time;
use crate::wire::{HEADER_SIZE, NameRef};

pub const MAX_PODS: usize = 1024;
pub const MAX_ENTRIES: usize = 65536;
pub const MAX_GATES: usize = 16384;
pub const MAX_PARENTS: usize = 4096;
pub const MAX_KEY_QUERY: usize = 170;
pub const MAX_NAME: usize = 248;
/// What one IPv4 packet holds at the usual MTU.
pub const MAX_REPLY: usize = 1472;
pub const MAX_RECORDS: usize = 96;
pub const MAX_SOA: usize = 192;
/// The program looks for a cookie among this many EDNS options.
pub const MAX_OPTIONS: usize = 4;
pub const MAX_COOKIE: usize = 40;
pub const SMALL_DATA: usize = 224;
pub const MEDIUM_DATA: usize = 728;
pub const LARGE_DATA: usize = MAX_REPLY + 2 * MAX_RECORDS;
/// The lowest source port of retries and probes. It is above Linux's default range of ephemeral ports.
pub const FIRST_OWN_PORT: u16 = 61000;
/// The top byte of the mark on a server's own packets. The rest tells servers apart.
pub const MARK_FAMILY: u32 = 0xd5;
/// Stands for the pod's serial in the stub's instructions.
pub const POD_PLACEHOLDER: i32 = 0x5eed_5eed;
/// The entry ends when a Service changes.
pub const ON_SERVICES: u8 = 1;
/// The entry ends when a network policy changes.
pub const ON_POLICIES: u8 = 2;
pub const ID_SIZE: usize = 2;
const KINDS: usize = 6;
const WAYS: usize = 5;

/// One pod, for as long as its namespace lives. The low bits are its place in [`Shared::pods`].
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(transparent)]
pub struct PodSerial(pub u32);

impl PodSerial {
    pub fn slot(self) -> usize {
        self.0 as usize % MAX_PODS
    }
}

/// A DNS server as pods see it, at whichever of its addresses. The number is its index in the list of views.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable,
)]
#[repr(transparent)]
pub struct ViewId(pub u8);

/// What the program knows of the server at an address.
#[derive(Debug, Clone, Copy, PartialEq, IntoBytes, Immutable)]
#[repr(C)]
pub struct ServerView {
    pub id: ViewId,
    /// If not, the address is one of this server's own sockets.
    pub is_intercepted: bool,
}

/// Marks the IP header of a packet that the server or the program makes. The stub drops the ICMP errors that quote one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u16)]
pub enum Signature {
    /// A reply to a query that nobody else was asked.
    SoleReply = 0xd5d4,
    /// A reply that may not be the first, so a gate decides whether the pod gets it.
    RacingReply = 0xd5d5,
    /// A retry or a probe, which the server sends from the pod's address.
    Retry = 0xd5d6,
    /// A pod's query that left before an outage was known. The program answers it if it can, and else drops it.
    AskExpired = 0xd5d7,
}

/// Memory that the server shares with pods' stubs.
#[derive(FromBytes)]
#[repr(C)]
pub struct Filter {
    /// The cache program's BPF ID, by which a later server finds this map.
    pub server: AtomicU64,
    /// A bit for each server's port, modulo 64, so that most other UDP goes on without a lookup.
    pub port_mask: AtomicU64,
    /// For each pod, when its last gate ends.
    pub gated_until_ns: [AtomicU64; MAX_PODS],
}

/// Memory that the server shares with the cache program.
#[derive(FromBytes)]
#[repr(C)]
pub struct Shared {
    /// The heartbeat. After this time nothing is handed over or reported.
    pub alive_until_ns: AtomicU64,
    /// Until then the server's watches are catching up, so what depends on them is not given.
    pub watched_from_ns: AtomicU64,
    /// Older entries that are about Services have expired, since a change may have been missed.
    pub services_since_ns: AtomicU64,
    pub mark: AtomicU32,
    /// Grows when the local names change. It is never zero.
    pub generation: AtomicU32,
    /// Whether a reply must wake the server, since it has stopped polling.
    pub is_asleep: AtomicU32,
    pub reports_hits: AtomicU32,
    /// If set, every query leaves. One that would have been answered or handed over is reported as that kind.
    pub only_observes: AtomicU32,
    /// Events that found their pod's share of the ring used up.
    pub unreported: AtomicU32,
    /// The sum of all pods' [`SharedPod::missed_replies`].
    pub missed_replies: AtomicU32,
    /// Replies that the program made from the denial of a parent name.
    pub denials: AtomicU32,
    pub given_up_without_heartbeat: AtomicU32,
    pub given_up_with_full_ring: AtomicU32,
    /// The latest of all pods' [`SharedPod::answered_ns`].
    pub answered_ns: AtomicU64,
    pub pods: [SharedPod; MAX_PODS],
    /// For each entry's slot, the replies that were not reported one by one.
    pub hits: [AtomicU32; MAX_ENTRIES],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct SharedPod {
    /// The pod's entries from before this time have ended.
    pub entries_since_ns: AtomicU64,
    /// The pod gets its expired entries, unless some pod has been answered since this time.
    pub outage_since_ns: AtomicU64,
    /// When the cluster's DNS last gave the pod NOERROR or NXDOMAIN.
    pub answered_ns: AtomicU64,
    /// When the pod last asked another name server than the cluster's.
    pub asked_elsewhere_ns: AtomicU64,
    /// The pod that has this slot. The program ignores packets from a stub with any other serial.
    pub serial: AtomicU32,
    /// Replies that reached the pod and were not reported.
    pub missed_replies: AtomicU32,
    /// Counts of queries since the server last reset them, in the order of `enum way`.
    pub queries: [AtomicU32; WAYS],
    /// The bytes that the pod has put in the ring, for each [`ReportKind`].
    bytes_sent: [AtomicU32; KINDS],
    pub bytes_read: [AtomicU32; KINDS],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
#[allow(dead_code, reason = "the program makes them")]
pub enum ReportKind {
    /// A query that was taken from the pod, for the server to answer or send on.
    HandedOver,
    /// A query that went on its way.
    Passed,
    /// A reply that the program did not make.
    Arrived,
    /// A reply from an entry.
    Replayed,
    /// A reply from the denial of a parent name.
    Denied,
    /// A sample of the queries to port 53 of an address that the program does not know.
    AskedElsewhere,
}

/// What the program says of a packet. The frame follows it in the ring.
#[derive(Debug, Clone, Copy, PartialEq, TryFromBytes)]
#[repr(C)]
pub struct Report {
    pub time: Time,
    pub pod: PodSerial,
    pub interface: u32,
    pub generation: u32,
    pub missed_replies: u32,
    /// For a replayed reply: the entry's slot.
    pub slot: u16,
    pub kind: ReportKind,
    pub view: ViewId,
    /// For a query: another sidecar-dns server waits for its reply too.
    pub is_claimed: bool,
    /// For a reply: no sidecar-dns server on this node made it.
    pub is_from_network: bool,
    /// For a replayed reply: its entry has expired.
    pub is_stale: bool,
    /// For a replayed reply: it is to [`Signature::AskExpired`], so its query has been reported before.
    pub is_asked_by_server: bool,
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ServerKey {
    address: [u8; 16],
    port: u32,
}

impl From<SocketAddr> for ServerKey {
    fn from(server: SocketAddr) -> Self {
        Self { address: octets(server.ip()), port: server.port().into() }
    }
}

/// What a reply has in common with its query. It is also the key of a gate, and of that gate's ticket.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, IntoBytes, Immutable)]
#[repr(C)]
pub struct Flow {
    pub pod: PodSerial,
    question: u32,
    client: [u8; 16],
    server: [u8; 16],
    client_port: u16,
    server_port: u16,
    id: [u8; ID_SIZE],
    is_ticket: u16,
}

impl Flow {
    /// `message` is the query or the reply.
    pub fn new(pod: PodSerial, client: SocketAddr, server: SocketAddr, message: &[u8]) -> Self {
        Self {
            pod,
            question: hash_question(message.get(HEADER_SIZE..).unwrap_or_default()).unwrap_or(0),
            client: octets(client.ip()),
            server: octets(server.ip()),
            client_port: client.port(),
            server_port: server.port(),
            id: message.first_chunk().copied().unwrap_or_default(),
            is_ticket: 0,
        }
    }

    pub fn ticket(self) -> Self {
        Self { is_ticket: 1, ..self }
    }

    /// The key of a gate that stops a reply from any address.
    pub fn without_server(self) -> Self {
        Self { server: [0; 16], server_port: 0, ..self }
    }

    /// What is left to match a reply by, if it does not repeat the question.
    pub fn without_question(self) -> Self {
        Self { question: 0, ..self }
    }
}

/// As `hash_question` in `bpf/stub.h`.
fn hash_question(question: &[u8]) -> Option<u32> {
    let step = |hash: u32, value: u32| (hash ^ value).wrapping_mul(0x0100_0193);
    let (name, rest) = question.split_at(question.iter().position(|&byte| byte == 0)?);
    let hash = name.iter().fold(0x811c_9dc5, |hash, byte| step(hash, (byte | 0x20).into()));
    Some(step(hash, crate::wire::read_u16(rest, 1)?.into()))
}

/// A key of the tries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, IntoBytes, Immutable)]
#[repr(C)]
pub struct NameKey {
    /// The prefix length in bits, over the fields that follow.
    pub bits: u32,
    view: ViewId,
    is_prefix: bool,
    padding: [u8; 2],
    /// The labels, each with a zero in place of its length. A zone's bytes are reversed.
    name: [u8; MAX_NAME],
}

impl NameKey {
    /// Matches the names at and below `zone`.
    pub fn zone(view: ViewId, zone: NameRef<'_>) -> Self {
        Self::new(view, false, zone)
    }

    /// Matches the names that begin with `prefix`.
    pub fn prefix(view: ViewId, prefix: NameRef<'_>) -> Self {
        Self::new(view, true, prefix)
    }

    fn new(view: ViewId, is_prefix: bool, name: NameRef<'_>) -> Self {
        let mut bytes = Vec::from_iter(name.labels().flat_map(|it| [&[0], it]).flatten().copied());
        if !is_prefix {
            bytes.reverse();
        }
        bytes.truncate(MAX_NAME);
        let bits = 8 * (size_of::<Self>() - size_of::<u32>() - MAX_NAME + bytes.len()) as u32;
        let mut key = Self { bits, view, is_prefix, padding: [0; _], name: [0; _] };
        key.name[..bytes.len()].copy_from_slice(&bytes);
        key
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EntryKey {
    pod: PodSerial,
    client: [u8; 16],
    view: ViewId,
    size: u8,
    /// What follows the ID.
    query: [u8; MAX_KEY_QUERY],
}

impl EntryKey {
    /// `None` if the query is too long. It must be from [`super::entry::normalize`].
    pub fn new(pod: PodSerial, client: IpAddr, view: ViewId, query: &[u8]) -> Option<Self> {
        let after_id = query.get(ID_SIZE..)?;
        let size = after_id.len() as u8;
        let mut key = Self { pod, client: octets(client), view, size, ..Self::new_zeroed() };
        key.query.get_mut(..after_id.len())?.copy_from_slice(after_id);
        Some(key)
    }
}

/// The start of an entry. The reply follows, padded to a multiple of four, and then the offset of each TTL that counts
/// down.
#[derive(Default, Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EntryHeader {
    /// Never zero, and never used twice.
    pub serial: u64,
    /// TTLs count down from here.
    pub starts: Time,
    pub lasts_ms: u32,
    /// The entry ends when [`Shared::generation`] moves past this. Zero if no local data bears on it.
    pub generation: u32,
    pub slot: u16,
    pub size: u16,
    /// Where the client's cookie goes. Zero if the reply has none.
    pub cookie_offset: u16,
    pub first_address: u16,
    pub address_stride: u16,
    pub address_size: u8,
    pub address_count: u8,
    pub ttl_count: u8,
    /// Whether each hit is reported, for `log`.
    pub is_reported: bool,
    /// [`ON_SERVICES`] and [`ON_POLICIES`]. With either, the entry is given only while the server watches.
    pub dependencies: u8,
    pub may_be_stale: bool,
}

/// The cluster DNS's NXDOMAIN for a parent name, from which the program makes one for any name below it.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Denial {
    /// The TTL counts down from here.
    pub starts: Time,
    pub ttl: u32,
    /// The denial ends when [`Shared::generation`] moves past this.
    pub generation: u32,
    /// The header's flags, without those that a reply copies from its query.
    pub flags: [u8; 2],
    pub soa_size: u16,
    /// The offset of the TTL within `soa`.
    pub ttl_offset: u32,
    /// The whole record, without compression.
    pub soa: [u8; MAX_SOA],
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use testbed::process::{command, run};
    use testbed::scratch::Scratch;

    use super::*;

    /// For each struct: its size, and the offset of each field, whose name in C may follow `as`.
    macro_rules! layouts {
        ($($rust:ident = $c:ident { $($field:ident $(as $c_field:ident)?),* })*) => {
            [$((concat!("sizeof(struct ", stringify!($c), ")").to_owned(), size_of::<$rust>()), $({
                let field = [$(stringify!($c_field),)? stringify!($field)][0];
                (format!("__builtin_offsetof(struct {}, {field})", stringify!($c)), offset_of!($rust, $field))
            },)*)*]
        };
    }

    macro_rules! constants {
        ($($rust:expr $(=> $c:ident)?),*) => {
            [$(([$(stringify!($c),)? stringify!($rust)][0].to_owned(), $rust as usize)),*]
        };
    }

    #[test]
    #[ignore = "needs clang"]
    fn every_offset_and_limit_is_the_same_in_c() {
        let layouts = layouts! {
            ServerView = view { id, is_intercepted }
            Filter = filter { server, port_mask, gated_until_ns }
            Shared = shared {
                alive_until_ns, watched_from_ns, services_since_ns, mark, generation, is_asleep, reports_hits,
                only_observes, unreported, missed_replies, denials, given_up_without_heartbeat,
                given_up_with_full_ring, answered_ns, pods, hits
            }
            SharedPod = pod {
                entries_since_ns, outage_since_ns, answered_ns, asked_elsewhere_ns, serial, missed_replies, queries, bytes_sent,
                bytes_read
            }
            Report = event {
                time as time_ns, pod, interface, generation, missed_replies, slot, kind, view, is_claimed,
                is_from_network, is_stale, is_asked_by_server
            }
            ServerKey = server { address, port }
            Flow = gate_key { pod, question, client, server, client_port, server_port, id, is_ticket }
            NameKey = name_key { bits, view, is_prefix, name }
            EntryKey = key { pod, client, view, size, query }
            EntryHeader = entry_header {
                serial, starts as starts_ns, lasts_ms, generation, slot, size, cookie_offset, first_address,
                address_stride, address_size, address_count, ttl_count, is_reported, dependencies, may_be_stale
            }
            Denial = denial { starts as starts_ns, ttl, generation, flags, soa_size, ttl_offset, soa }
        };
        let constants = constants! {
            MAX_PODS, MAX_ENTRIES, MAX_GATES, MAX_PARENTS, MAX_KEY_QUERY, MAX_NAME, MAX_REPLY, MAX_RECORDS, MAX_SOA,
            MAX_OPTIONS, MAX_COOKIE, SMALL_DATA, MEDIUM_DATA, LARGE_DATA, FIRST_OWN_PORT, MARK_FAMILY,
            POD_PLACEHOLDER, ON_SERVICES, ON_POLICIES, KINDS, WAYS, Signature::SoleReply => SOLE_REPLY,
            Signature::RacingReply => RACING_REPLY, Signature::Retry => RETRY, Signature::AskExpired => ASK_EXPIRED, ReportKind::HandedOver => HANDED_OVER,
            ReportKind::Passed => PASSED, ReportKind::Arrived => ARRIVED, ReportKind::Replayed => REPLAYED,
            ReportKind::Denied => DENIED, ReportKind::AskedElsewhere => ASKED_ELSEWHERE
        };
        let assertions = layouts.into_iter().chain(constants);
        let assertions =
            assertions.map(|(c, value)| format!("_Static_assert({c} == {value}, \"\");\n"));
        let files = Scratch::default();
        let source = include_str!("../bpf/maps.h").to_owned() + &String::from_iter(assertions);
        run(command("clang").arg("-fsyntax-only").arg(files.write("layout.c", source)));
    }
}
