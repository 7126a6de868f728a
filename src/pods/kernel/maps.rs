//! Opens the maps that the attaching process hands over.

use std::error::Error;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use aya::maps::{HashMap, LpmTrie, Map, MapData, MapError, RingBuf};
use zerocopy::FromBytes;

use super::layout::{
    Denial, EntryHeader, EntryKey, Filter, Flow, LARGE_DATA, MEDIUM_DATA, NameKey, SMALL_DATA,
    ServerKey, ServerView, Shared,
};
use crate::sys::bpf;

/// The maps' names, in the order in which their descriptors are handed over.
pub const NAMES: [&str; 10] = [
    "shared",
    "sidecar_filter",
    "events",
    "servers",
    "names",
    "gates",
    "denied_parents",
    "small_entries",
    "medium_entries",
    "large_entries",
];

const HEADER: usize = size_of::<EntryHeader>();
/// A [`NameKey`] after its count of bits.
pub type TrieKey = [u8; size_of::<NameKey>() - size_of::<u32>()];
/// aya checks the sizes of keys and values against the program's.
pub type Entries<const SIZE: usize> = HashMap<MapData, [u8; size_of::<EntryKey>()], [u8; SIZE]>;

pub struct Maps {
    pub shared: &'static Shared,
    pub filter: &'static Filter,
    pub events: RingBuf<MapData>,
    pub servers: HashMap<MapData, [u8; size_of::<ServerKey>()], [u8; size_of::<ServerView>()]>,
    pub names: LpmTrie<MapData, TrieKey, u8>,
    pub gates: HashMap<MapData, [u8; size_of::<Flow>()], u64>,
    pub denied_parents: LpmTrie<MapData, TrieKey, [u8; size_of::<Denial>()]>,
    pub small_entries: Entries<{ HEADER + SMALL_DATA }>,
    pub medium_entries: Entries<{ HEADER + MEDIUM_DATA }>,
    pub large_entries: Entries<{ HEADER + LARGE_DATA }>,
}

impl Maps {
    pub fn open(descriptors: Vec<OwnedFd>) -> Result<Self, Box<dyn Error>> {
        let [shared, filter, events, servers, names, gates, parents, small, medium, large] =
            descriptors.try_into().map_err(|_| "not all maps were handed over")?;
        let open = |descriptor| MapData::from_fd(descriptor).and_then(Map::from_map_data);
        Ok(Self {
            shared: share(&MapData::from_fd(shared)?)?,
            filter: share(&MapData::from_fd(filter)?)?,
            events: open(events)?.try_into()?,
            servers: open(servers)?.try_into()?,
            names: open(names)?.try_into()?,
            gates: open(gates)?.try_into()?,
            denied_parents: open(parents)?.try_into()?,
            small_entries: open(small)?.try_into()?,
            medium_entries: open(medium)?.try_into()?,
            large_entries: open(large)?.try_into()?,
        })
    }

    /// Before Linux 5.19, even a map's owner may need CAP_BPF to use it.
    pub fn are_usable(&self) -> bool {
        matches!(self.servers.get(&[0; _], 0), Err(MapError::KeyNotFound))
    }
}

fn share<T: FromBytes + Sync>(map: &MapData) -> Result<&'static T, Box<dyn Error>> {
    if map.info()?.value_size() as usize != size_of::<T>() {
        return Err(io::Error::other("the program's shared memory has another size").into());
    }
    Ok(bpf::map_shared(map.fd().as_fd())?)
}

/// The system's error, which aya keeps at the end of a chain.
pub fn cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}
