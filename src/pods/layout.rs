//! What the server and the program share. `bpf/maps.h` has the same limits and structs.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, TryFromBytes};

pub const MAX_PODS: usize = 1024;
pub const MAX_ENTRIES: usize = 65536;
pub const MAX_KEY_QUERY: usize = 170;
pub const MAX_NAME: usize = 248;
pub const MAX_REPLY: usize = 512;
pub const MAX_RECORDS: usize = 32;
pub const SMALL_ENTRY: usize = size_of::<EntryHeader>() + 224;
pub const LARGE_ENTRY: usize = size_of::<EntryHeader>() + MAX_REPLY + 2 * MAX_RECORDS;
/// Above the ports that Linux gives to clients by default.
pub const FIRST_OWN_PORT: u16 = 61000;
/// The top byte of the mark on a server's own packets. The rest tells servers apart.
pub const MARK_FAMILY: u32 = 0xd5 << 24;
/// The pod gets its expired entries.
pub const GIVES_STALE: u32 = 1;
/// All queries that the pod has no entry for are handed over.
pub const STEERS: u32 = 2;
pub const ID_SIZE: usize = 2;
pub const COOKIE_SIZE: usize = 8;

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

/// A server as pods see it, at whichever of its addresses. Its place in the list of views.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable,
)]
#[repr(transparent)]
pub struct ViewId(pub u8);

/// Memory that both sides have mapped.
#[derive(FromBytes)]
#[repr(C)]
pub struct Shared {
    /// The heartbeat, on the monotonic clock. After this time nothing is handed over or reported.
    pub alive_until_ns: AtomicU64,
    /// Older entries that are about Services have expired, since a change may have been missed.
    pub services_since_ns: AtomicU64,
    /// A bit for each server's port, modulo 64, so that most other UDP passes without a lookup.
    pub port_mask: AtomicU64,
    pub mark: AtomicU32,
    /// Grows when our own data changes. It is never zero.
    pub generation: AtomicU32,
    /// Whether a reply must wake the server, since it has stopped polling.
    pub is_asleep: AtomicU32,
    pub reports_hits: AtomicU32,
    /// Queries to port 53 of an address that is no server's.
    pub queries_elsewhere: AtomicU32,
    /// Events that found their pod's share of the ring used up.
    pub unreported: AtomicU32,
    pub pods: [SharedPod; MAX_PODS],
    /// For each entry's slot, the replies that were not reported one by one.
    pub hits: [AtomicU32; MAX_ENTRIES],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct SharedPod {
    /// The program passes all packets of a pod that has another.
    pub serial: AtomicU32,
    /// [`GIVES_STALE`] and [`STEERS`].
    pub help: AtomicU32,
    pub missed_replies: AtomicU32,
    /// For each [`EventKind`].
    bytes_sent: [AtomicU32; 4],
    pub bytes_read: [AtomicU32; 4],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
#[allow(dead_code, reason = "the program makes them")]
pub enum EventKind {
    /// A query that was taken from the pod, for the server to answer or send on.
    HandedOver,
    /// A query that went on its way.
    Passed,
    /// A reply from the network.
    Arrived,
    /// A reply from an entry.
    Replayed,
}

/// The frame follows it in the ring.
#[derive(Clone, Copy, TryFromBytes)]
#[repr(C)]
pub struct Event {
    pub time_ns: u64,
    pub pod: PodSerial,
    pub interface: u32,
    pub generation: u32,
    pub missed_replies: u32,
    /// The entry's, for a replayed reply.
    pub slot: u32,
    pub kind: EventKind,
    pub view: ViewId,
    padding: [u8; 2],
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

/// A query that we send in a pod's name, and whose reply is kept from the pod.
#[derive(Clone, Copy, PartialEq, Eq, Hash, IntoBytes, Immutable)]
#[repr(C)]
pub struct OwnQuery {
    pub pod: PodSerial,
    pub port: u16,
    pub id: [u8; ID_SIZE],
}

/// A key of the trie, after its length.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct NameKey {
    pub view: ViewId,
    pub is_prefix: bool,
    pub padding: [u8; 2],
    /// In wire form without the root. A zone's bytes are reversed.
    pub name: [u8; MAX_NAME],
}

#[derive(Clone, Copy, Hash, FromBytes, IntoBytes, Immutable)]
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
    /// `None` if the query is too long. A client cookie must have been zeroed.
    pub fn new(pod: PodSerial, client: IpAddr, view: ViewId, query: &[u8]) -> Option<Self> {
        let after_id = query.get(ID_SIZE..)?;
        let size = after_id.len() as u8;
        let mut key = Self { pod, client: octets(client), view, size, ..Self::new_zeroed() };
        key.query.get_mut(..after_id.len())?.copy_from_slice(after_id);
        Some(key)
    }
}

/// The reply follows, padded to a multiple of four, and then the offset of each TTL that counts down.
#[derive(Default, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EntryHeader {
    /// Never used twice.
    pub serial: u64,
    /// On the monotonic clock. TTLs count down from here.
    pub starts_ns: u64,
    pub lasts_ms: u32,
    /// The entry ends with this generation. Zero if none of our own data bears on it.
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
    pub is_about_services: bool,
    pub may_be_stale: bool,
}

/// Now, on the program's clock.
pub fn monotonic_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
