//! The servers whose stubs are in pods. A stub outlives its server to keep its gates working, so a later server removes
//! it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use aya::maps::{Array, Map, MapData, loaded_maps};
use zerocopy::FromBytes;

use crate::pods::kernel::Time;
use crate::pods::kernel::layout::Filter;
use crate::sys::bpf;

pub const FILTER_MAP: &str = "sidecar_filter";
const STUB_PREFIX: &str = "sdns_";

/// Identifies a server by the BPF program ID of its cache program.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServerId(pub u32);

impl ServerId {
    pub fn stub_name(self) -> String {
        format!("{STUB_PREFIX}{}", self.0)
    }

    pub fn of_stub(name: &str) -> Option<Self> {
        name.strip_prefix(STUB_PREFIX)?.parse().ok().map(Self)
    }
}

/// Tells which servers are done. It caches its verdicts, so make a new one for each pass over the pods.
#[derive(Default)]
pub struct Servers(BTreeMap<ServerId, bool>);

impl Servers {
    /// Whether the server has ended, and so have all its gates.
    pub fn is_done(&mut self, server: ServerId) -> bool {
        *self.0.entry(server).or_insert_with(|| !bpf::is_loaded(server.0) && !has_gates(server))
    }
}

fn has_gates(server: ServerId) -> bool {
    let filters = loaded_maps().flatten().filter(|it| it.name_as_str() == Some(FILTER_MAP));
    let read = |id| {
        let map = Map::from_map_data(MapData::from_id(id).ok()?).ok()?;
        let bytes = Array::<_, [u8; size_of::<Filter>()]>::try_from(map).ok()?.get(&0, 0).ok()?;
        Filter::read_from_bytes(&bytes).ok()
    };
    let now = Time::now();
    filters.filter_map(|it| read(it.id())).any(|filter| {
        filter.server.load(Relaxed) == u64::from(server.0)
            && filter.gated_until_ns.iter().any(|until| Time(until.load(Relaxed)) > now)
    })
}
