//! Loads `replay.c`, and lays out the data of its maps.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};

use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya::programs::tc::{SchedClassifierLink, TcAttachOptions};
use aya::programs::{LinkOrder, ProgramError, SchedClassifier, TcAttachType};
use aya::{Ebpf, EbpfLoader};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub const MAX_ENTRIES: usize = 4096;
pub const MAX_QUERY: usize = 172;
pub const MAX_REPLY: usize = 512;
pub const MAX_RECORDS: usize = 32;
/// The places in the map `watch`.
pub const WATCH_FLAG: u32 = 0;
pub const WATCH_DROPPED: u32 = 1;
pub const ID_SIZE: usize = 2;

#[cfg(feature = "kernel-cache")]
const OBJECT: Option<&[u8]> =
    Some(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/replay.o")));
#[cfg(not(feature = "kernel-cache"))]
const OBJECT: Option<&[u8]> = None;

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Key {
    address: [u8; 16],
    port: [u8; 2],
    size: u16,
    query: [u8; MAX_QUERY],
}

impl Key {
    /// `None` if the query is too long.
    pub fn new(server: SocketAddr, packet: &[u8]) -> Option<Self> {
        let (after_id, mut key) = (packet.get(ID_SIZE..)?, Self::new_zeroed());
        key.query.get_mut(..after_id.len())?.copy_from_slice(after_id);
        key.size = after_id.len() as u16;
        key.port = server.port().to_be_bytes();
        key.address = match server.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        Some(key)
    }

    /// The query, with an ID of zero.
    pub fn packet(&self) -> Vec<u8> {
        [&[0; ID_SIZE], &self.query[..self.size.into()]].concat()
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Entry {
    /// Never used twice.
    pub serial: u64,
    /// The entry is ignored once the map of that name has another.
    pub generation: u64,
    /// On the monotonic clock. TTLs count down from here.
    pub starts_ns: u64,
    pub lasts_ns: u64,
    pub hits: u64,
    pub ttl: u32,
    pub size: u16,
    pub ttl_count: u16,
    pub first_address: u16,
    pub address_size: u16,
    pub address_stride: u16,
    pub address_count: u16,
    pub reply: [u8; MAX_REPLY],
    pub ttl_offsets: [u16; MAX_RECORDS],
}

/// One reply, as the ring has it.
#[derive(FromBytes)]
#[repr(C)]
pub struct Hit {
    pub serial: u64,
    /// On the monotonic clock.
    pub time_ns: u64,
    /// The client's.
    pub address: [u8; 16],
    pub port: [u8; 2],
    _padding: [u8; 6],
}

/// aya checks these sizes against the program's.
pub type Entries = HashMap<MapData, [u8; size_of::<Key>()], [u8; size_of::<Entry>()]>;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("this binary was built without the feature kernel-cache")]
    NotBuilt,
    #[error("it needs Linux 6.6, and root or the capabilities BPF and NET_ADMIN ({0})")]
    Refused(String),
}

/// The program in the kernel, on no interface yet.
pub struct LoadedProgram {
    pub(super) program: Program,
    pub(super) entries: Entries,
    pub(super) generation: Array<MapData, u64>,
    pub(super) watch: Array<MapData, u64>,
    pub(super) hits: RingBuf<MapData>,
}

/// Only this step takes privilege.
pub fn load() -> Result<LoadedProgram, LoadError> {
    let object = OBJECT.ok_or(LoadError::NotBuilt)?;
    let load = || -> Result<LoadedProgram, Box<dyn Error>> {
        let mut ebpf = EbpfLoader::new().btf(None).load(object)?;
        classifier(&mut ebpf).load()?;
        let mut map = |name| ebpf.take_map(name).expect("a map of replay.c");
        let (entries, generation) = (map("entries").try_into()?, map("generation").try_into()?);
        let (watch, hits) = (map("watch").try_into()?, map("hits").try_into()?);
        Ok(LoadedProgram { program: Program(ebpf), entries, generation, watch, hits })
    };
    load().map_err(|error| LoadError::Refused(cause(&*error)))
}

/// The system's error, which aya keeps at the end of a chain.
pub fn cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

fn classifier(ebpf: &mut Ebpf) -> &mut SchedClassifier {
    ebpf.program_mut("replay").and_then(|it| it.try_into().ok()).expect("the program of replay.c")
}

pub struct Program(Ebpf);

impl Program {
    /// The program stays for as long as the link. It goes first, since a CNI's may end the chain.
    pub fn attach(&mut self, interface: &str) -> Result<SchedClassifierLink, ProgramError> {
        let (program, first) =
            (classifier(&mut self.0), TcAttachOptions::TcxOrder(LinkOrder::first()));
        let link = program.attach_with_options(interface, TcAttachType::Ingress, first)?;
        program.take_link(link)
    }
}
