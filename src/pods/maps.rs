//! The server's side of the program's maps.

use std::error::Error;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use aya::maps::{HashMap, LpmTrie, Map, MapData, MapError, RingBuf};

use super::layout::{EntryKey, LARGE_ENTRY, NameKey, OwnQuery, SMALL_ENTRY, ServerKey, Shared};
use crate::sys::bpf;

/// In the order in which their descriptors are handed over.
pub const NAMES: [&str; 7] =
    ["shared", "events", "servers", "names", "own_queries", "small_entries", "large_entries"];

/// aya checks the sizes of keys and values against the program's.
pub type Entries<const SIZE: usize> = HashMap<MapData, [u8; size_of::<EntryKey>()], [u8; SIZE]>;
pub type Servers = HashMap<MapData, [u8; size_of::<ServerKey>()], u8>;
pub type Names = LpmTrie<MapData, [u8; size_of::<NameKey>()], u8>;
pub type OwnQueries = HashMap<MapData, [u8; size_of::<OwnQuery>()], u8>;

pub struct Maps {
    pub shared: &'static Shared,
    pub events: RingBuf<MapData>,
    pub servers: Servers,
    pub names: Names,
    pub own_queries: OwnQueries,
    pub small_entries: Entries<SMALL_ENTRY>,
    pub large_entries: Entries<LARGE_ENTRY>,
}

impl Maps {
    pub fn open(descriptors: Vec<OwnedFd>) -> Result<Self, Box<dyn Error>> {
        let [shared, events, servers, names, own_queries, small_entries, large_entries] =
            descriptors.try_into().map_err(|_| "not all maps were handed over")?;
        let open = |descriptor| MapData::from_fd(descriptor).and_then(Map::from_map_data);
        Ok(Self {
            shared: share(&MapData::from_fd(shared)?)?,
            events: open(events)?.try_into()?,
            servers: open(servers)?.try_into()?,
            names: open(names)?.try_into()?,
            own_queries: open(own_queries)?.try_into()?,
            small_entries: open(small_entries)?.try_into()?,
            large_entries: open(large_entries)?.try_into()?,
        })
    }

    /// Before Linux 5.19, even a map's owner may need CAP_BPF to use it.
    pub fn are_usable(&self) -> bool {
        matches!(self.servers.get(&[0; _], 0), Err(MapError::KeyNotFound))
    }
}

fn share(map: &MapData) -> Result<&'static Shared, Box<dyn Error>> {
    if map.info()?.value_size() as usize != size_of::<Shared>() {
        return Err(io::Error::other("the program's shared memory has another size").into());
    }
    Ok(bpf::map_shared(map.fd().as_fd())?)
}

/// The system's error, which aya keeps at the end of a chain.
pub fn cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}
