//! Replays repeated replies in the kernel, before any thread of ours wakes.
//!
//! UDP workers offer the queries that repeat. A thread records the reply to each, and stores it for
//! `replay.c`. Any change of the data behind them starts a new generation, which ends all entries at once.

mod entry;
mod hits;
mod interfaces;
mod program;
mod repeats;
mod table;

use std::hash::BuildHasher;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use aya::maps::{Array, MapData};
use foldhash::fast::RandomState;
use glob::Pattern;
use hits::Hits;
use interfaces::{Attached, Interfaces};
use parking_lot::Mutex;
use program::{ID_SIZE, Key};
pub use program::{LoadError, LoadedProgram, load};
use repeats::Repeats;
use serde::{Deserialize, Serialize};
use table::Table;

use crate::chain::{Arrival, NoReplay};
use crate::changes;
use crate::pipeline::Router;
use crate::wire::Query;

/// An offer that finds the queue full is made again when its query next comes.
const MAX_OFFERS: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct KernelCacheOptions {
    pub interfaces: Vec<Pattern>,
    pub program: Result<LoadedProgram, LoadError>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct KernelCacheStatus {
    pub interfaces: Vec<String>,
    pub entries: usize,
    pub replies: u64,
    /// Why it is off, or is not on every interface that matches.
    pub trouble: Option<String>,
}

pub struct KernelCache {
    hasher: RandomState,
    repeats: Repeats,
    offers: SyncSender<Offer>,
    routers: ArcSwap<Vec<Arc<Router>>>,
    generation: Mutex<Generation>,
    table: Mutex<Table>,
    attached: Arc<Mutex<Attached>>,
}

struct Offer {
    key: Key,
    listener: SocketAddr,
    arrival: Arrival,
}

struct Generation {
    number: u64,
    map: Array<MapData, u64>,
}

/// The program reports its replies for as long as one of these exists.
pub struct KernelWatch<'a>(&'a KernelCache);

impl KernelWatch<'_> {
    /// Gives the replies since the last call to all watchers.
    pub fn publish(&self) {
        self.0.table.lock().hits.publish();
    }
}

impl Drop for KernelWatch<'_> {
    fn drop(&mut self) {
        self.0.table.lock().hits.remove_watcher();
    }
}

impl KernelCache {
    /// Follows the interfaces on the current runtime. Nothing is replayed before [`Self::serve`].
    pub fn start(loaded: LoadedProgram, patterns: Vec<Pattern>) -> io::Result<Arc<Self>> {
        let (offers, queue) = sync_channel(MAX_OFFERS);
        let cache = Arc::new(Self {
            hasher: RandomState::default(),
            repeats: Repeats::new(Instant::now()),
            offers,
            routers: ArcSwap::default(),
            generation: Mutex::new(Generation { number: 0, map: loaded.generation }),
            table: Mutex::new(Table::new(loaded.entries, Hits::new(loaded.hits, loaded.watch))),
            attached: Arc::default(),
        });
        let (listener, recorder) = (cache.clone(), cache.clone());
        changes::subscribe(move || listener.end_entries());
        std::thread::Builder::new()
            .name("kernel-cache".into())
            .spawn(move || recorder.run(&queue))?;
        tokio::spawn(Interfaces::new(patterns, loaded.program, cache.attached.clone()).follow());
        Ok(cache)
    }

    /// From now on, only what these routers answer is replayed.
    pub fn serve(&self, routers: Vec<Arc<Router>>) {
        self.routers.store(Arc::new(routers));
        self.end_entries();
    }

    /// Takes note of a query that was answered without a wait. It never blocks.
    pub fn offer(&self, packet: &[u8], listener: SocketAddr, arrival: &Arrival) {
        let Some(after_id) = packet.get(ID_SIZE..).filter(|_| can_be_from_pod(arrival)) else {
            return;
        };
        let server = SocketAddr::new(arrival.local, listener.port());
        if self.repeats.is_due(self.hasher.hash_one((server, after_id)), arrival.time)
            && let Some(key) = Key::new(server, packet)
        {
            let _ = self.offers.try_send(Offer { key, listener, arrival: *arrival });
        }
    }

    pub fn watch(&self) -> KernelWatch<'_> {
        self.table.lock().hits.add_watcher();
        KernelWatch(self)
    }

    /// Adds the kernel's replies to the counters that they would have touched.
    pub fn count_hits(&self) {
        self.table.lock().count_hits();
    }

    /// Also brings the `coredns_*` counters up to date.
    pub fn status(&self) -> KernelCacheStatus {
        let Attached { names, trouble } = self.attached.lock().clone();
        let (generation, mut table) = (self.generation(), self.table.lock());
        table.count_hits();
        let entries = table.live_entries(generation).count();
        KernelCacheStatus { interfaces: names, entries, replies: table.replies, trouble }
    }

    pub fn explain(&self, router: &Router, query: &Query<'_>, arrival: &Arrival) -> String {
        if self.table.lock().holds(query, self.generation()) {
            return "the kernel cache holds it, and answers pods that repeat their query".into();
        }
        let recording = router.record(query, arrival);
        let prepared = recording.and_then(|recording| entry::prepare(&recording, arrival.time));
        match prepared.and(Key::new(router.address, query.packet).ok_or(NoReplay::TooLarge)) {
            Ok(_) => "the kernel cache takes it once a pod repeats its query".into(),
            Err(reason) => format!("the kernel cache does not take it: {reason}"),
        }
    }

    fn generation(&self) -> u64 {
        self.generation.lock().number
    }

    fn end_entries(&self) {
        let Generation { number, map } = &mut *self.generation.lock();
        *number += 1;
        map.set(0, *number, 0).expect("an array takes any value");
    }

    fn run(&self, queue: &Receiver<Offer>) {
        let mut next_sweep = Instant::now();
        loop {
            let is_idle = self.table.lock().is_empty();
            let timeout = if is_idle { Duration::MAX } else { next_sweep - Instant::now() };
            match queue.recv_timeout(timeout) {
                Ok(offer) => drop(self.record(&offer)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if Instant::now() >= next_sweep {
                let generation = self.generation();
                self.table.lock().remove_ended(generation);
                next_sweep = Instant::now() + SWEEP_INTERVAL;
            }
        }
    }

    fn record(&self, offer: &Offer) -> Option<()> {
        // Before the data is read, so that a change meanwhile ends this entry too.
        let generation = self.generation();
        let arrival = Arrival { time: Instant::now(), ..offer.arrival };
        self.table.lock().wants(&offer.key, generation, arrival.time).then_some(())?;
        let (routers, packet) = (self.routers.load(), offer.key.packet());
        let router = routers.iter().find(|router| router.address == offer.listener)?;
        let recording = router.record(&Query::parse(&packet)?, &arrival).ok()?;
        let (mut entry, ends) = entry::prepare(&recording, arrival.time).ok()?;
        entry.generation = generation;
        self.table.lock().insert(offer.key, entry, ends, recording.counters);
        Some(())
    }
}

/// A link-local IPv6 address is ours on one interface only, and an entry holds for all.
fn can_be_from_pod(arrival: &Arrival) -> bool {
    let is_routable = |address: IpAddr| match address.to_canonical() {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    };
    is_routable(arrival.local) && is_routable(arrival.client.ip())
}
