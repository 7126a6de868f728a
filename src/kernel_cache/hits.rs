//! Shows the kernel's replies to `top` and `tail`. The program notes them in a ring while somebody watches.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use aya::maps::{Array, MapData, RingBuf};
use zerocopy::FromBytes;

use super::entry::monotonic_ns;
use super::program::{Entry, Hit, Key, WATCH_DROPPED, WATCH_FLAG};
use crate::traffic::{self, Event, InlineName, Source};
use crate::wire::{Name, Protocol, Query, Rcode, RecordType};

/// More than the ring holds. It ends a round that the program keeps adding to.
const MAX_ROUND: usize = 8192;

pub struct Hits {
    ring: RingBuf<MapData>,
    watch: Array<MapData, u64>,
    watchers: usize,
    /// The program's count of hits that found the ring full, as last read.
    dropped: u64,
    by_serial: HashMap<u64, Replayed>,
}

struct Replayed {
    name: Name,
    record_type: RecordType,
    rcode: Rcode,
}

impl Hits {
    pub fn new(ring: RingBuf<MapData>, watch: Array<MapData, u64>) -> Self {
        Self { ring, watch, watchers: 0, dropped: 0, by_serial: HashMap::new() }
    }

    pub fn remember(&mut self, key: &Key, entry: &Entry) {
        if let Some(query) = Query::parse(&key.packet()) {
            let (name, record_type) = (query.name().to_name(), query.record_type);
            let rcode = Rcode((entry.reply[3] & 0xf).into());
            self.by_serial.insert(entry.serial, Replayed { name, record_type, rcode });
        }
    }

    pub fn forget(&mut self, serial: u64) {
        if self.watchers > 0 {
            self.publish();
        }
        self.by_serial.remove(&serial);
    }

    pub fn add_watcher(&mut self) {
        // What came before is not for the new watcher.
        self.publish();
        self.set_watchers(self.watchers + 1);
    }

    pub fn remove_watcher(&mut self) {
        self.set_watchers(self.watchers - 1);
    }

    fn set_watchers(&mut self, watchers: usize) {
        self.watchers = watchers;
        self.watch.set(WATCH_FLAG, u64::from(watchers > 0), 0).expect("an array takes any value");
    }

    pub fn publish(&mut self) {
        let now = Instant::now();
        let (now_ns, mut unknown) = (monotonic_ns(now), 0);
        for _ in 0..MAX_ROUND {
            let Some(bytes) = self.ring.next() else { break };
            let hit = Hit::read_from_bytes(&bytes).expect("the struct of replay.c");
            let Some(replayed) = self.by_serial.get(&hit.serial) else {
                unknown += 1;
                continue;
            };
            let client = Ipv6Addr::from(hit.address).to_canonical();
            traffic::publish(&Event {
                arrived: now - Duration::from_nanos(now_ns.saturating_sub(hit.time_ns)),
                client: SocketAddr::new(client, u16::from_be_bytes(hit.port)),
                protocol: Protocol::Udp,
                name: InlineName::new(replayed.name.view()),
                record_type: replayed.record_type,
                rcode: Some(replayed.rcode),
                source: Source::Kernel,
                upstream: None,
                took: Duration::ZERO,
            });
        }
        let dropped = self.watch.get(&WATCH_DROPPED, 0).unwrap_or(self.dropped);
        traffic::note_dropped(unknown + dropped - std::mem::replace(&mut self.dropped, dropped));
    }
}
